"""Drafters, which guess the next tokens, and the budget that decides how many guesses to verify."""
