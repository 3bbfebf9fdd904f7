"""Every op in plain PyTorch. It is slow, and written to be read. Tests use it; serving never does."""

from longstride.kernels.reference.backend import ReferenceKernels

__all__ = ["ReferenceKernels"]
