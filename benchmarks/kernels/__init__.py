"""Times single kernels."""
