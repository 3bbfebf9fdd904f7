"""`longstride check` tests the engine on a user's own weights: against itself, transformers and the format's package.

Start with findings.py, which runs the checks in order.
"""
