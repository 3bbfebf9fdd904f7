"""`longstride check` tests the engine on a user's own weights: against itself, and against transformers.

Start with findings.py, which runs the checks in order.
"""
