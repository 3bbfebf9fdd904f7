"""Sampling: logit biases and token bitmasks, and a sampler of two kernels that sorts nothing."""
