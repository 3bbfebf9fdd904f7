"""The GPU back end, written in Triton. docs/gpu.md describes it."""

from longstride.kernels.triton.backend import TritonKernels

__all__ = ["TritonKernels"]
