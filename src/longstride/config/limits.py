"""Limits that both the options and the code below them must respect."""

# The most tokens in a verify row: the anchor and its draft tokens.
MAX_VERIFY_WIDTH = 64

# The most logprobs that a request may ask for at one position. csrc/ has a constant of the same name and value.
MAX_TOP_LOGPROBS = 20

# The largest size of a request's priority, of either sign. It leaves room for a timestamp in nanoseconds.
MAX_PRIORITY = 2**62
