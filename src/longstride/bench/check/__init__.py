"""Checks the engine on a user's own weights: against transformers, and against itself."""
