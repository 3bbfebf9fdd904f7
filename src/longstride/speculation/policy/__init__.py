"""Decides when to draft, and how many draft tokens to verify."""
