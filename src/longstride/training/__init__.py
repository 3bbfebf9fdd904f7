"""Trains a DSpark or DFlash drafter on a model's own answers. `run.train` is the whole of it, in order."""
