"""Drafters, which guess the next tokens, and the budget that decides how many guesses to verify."""

MAX_WIDTH = 64  # of a verify row: the anchor and its drafts
