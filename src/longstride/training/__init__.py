"""Trains a DSpark or DFlash drafter on a model's own completions. Start reading at `run.train`."""
