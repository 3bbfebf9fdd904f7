"""The GPU back end, in Triton. docs/gpu.md describes it."""

from longstride.kernels.triton.backend import TritonKernels

__all__ = ["TritonKernels"]
