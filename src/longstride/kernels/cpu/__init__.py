"""The CPU back end: the C++ kernels in csrc/, run by one persistent thread pool."""

from longstride.kernels.cpu.backend import CpuKernels
from longstride.kernels.cpu.base import available_isas

__all__ = ["CpuKernels", "available_isas"]
