"""Chooses the back end for a device."""

from typing import TYPE_CHECKING

import torch

from longstride.errors import LongstrideError
from longstride.kernels.ops.core import Kernels
from longstride.platform.gpus import find_gpu_platform

if TYPE_CHECKING:
    from longstride.kernels.cpu import CpuKernels


def select_kernels(device: str, dtype: torch.dtype, threads: int | None, isa: str | None = None) -> Kernels:
    if not (gpus := find_gpu_platform(device)):
        return cpu_kernels(dtype, threads, isa)

    try:
        from longstride.kernels.triton import TritonKernels
    except ImportError as error:
        raise LongstrideError(f"the GPU kernels need Triton ({error}); install it, or use --device cpu") from None
    return TritonKernels(dtype, torch.device(gpus.kind))


def cpu_kernels(dtype: torch.dtype, threads: int | None, isa: str | None, use: str = "") -> "CpuKernels":
    try:
        from longstride.kernels.cpu import CpuKernels
    except ImportError as error:
        raise LongstrideError(f"the CPU kernels{use} are not built ({error}); run `pip install .`") from None
    return CpuKernels(dtype, threads, isa)
