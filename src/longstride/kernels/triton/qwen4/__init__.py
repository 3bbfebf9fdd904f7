"""Kernels for Qwen4: gated residual streams, the PLE convolution and sparse attention."""
