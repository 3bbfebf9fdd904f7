"""Measures what speculative decoding gains and costs."""
