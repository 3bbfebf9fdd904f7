"""Speculative decoding: drafters propose draft tokens, and the policy decides how many of them to verify."""
