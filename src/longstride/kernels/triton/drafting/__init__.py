"""The kernels of drafters."""
