"""Decides when the draft model runs, and how many draft tokens are verified. `policy.py` is the entry point."""
