"""The back end for Hopper GPUs: the Triton one, with CUDA C++ kernels for GEMMs, attention and GDN.

NVRTC, which comes with PyTorch, compiles them on first use, so users need no nvcc.
"""
