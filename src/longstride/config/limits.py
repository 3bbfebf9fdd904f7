"""Limits that both the options and the code below them must respect."""

MAX_VERIFY_WIDTH = 64  # the most tokens in a verify row: the anchor and its draft tokens
