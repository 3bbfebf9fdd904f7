"""GEMMs and embedding look-ups in every weight format.

The names follow Triton's usage: M counts tokens, N output features and K input features.
"""
