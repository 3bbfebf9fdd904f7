"""Measures speed, memory and accuracy. Run a benchmark from the checkout, as `python -m benchmarks.FOLDER.NAME`."""
