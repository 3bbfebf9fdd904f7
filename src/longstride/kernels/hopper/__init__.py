"""The back end for Hopper GPUs: the Triton one, with CUDA C++ kernels for GEMMs, MoE, attention, GDN and Mamba-2.

NVRTC, which comes with PyTorch, compiles them on first use, so users need no nvcc.
"""
