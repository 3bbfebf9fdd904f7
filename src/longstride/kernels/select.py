"""Chooses the back end for a device. Each is imported only when chosen, since neither need be installed."""

import logging
from typing import TYPE_CHECKING

import torch

from longstride.errors import LongstrideError
from longstride.kernels.ops.core import Kernels
from longstride.platform.gpus import find_gpu_platform

if TYPE_CHECKING:
    from longstride.kernels.cpu import CpuKernels

log = logging.getLogger("longstride")


def select_kernels(device: str, dtype: torch.dtype, threads: int | None, isa: str | None = None) -> Kernels:
    """Creates the Triton back end if `device` means a GPU, and otherwise the CPU back end."""
    gpu_platform = find_gpu_platform(device)
    if not gpu_platform:
        return create_cpu_kernels(dtype, threads, isa)

    try:
        from longstride.kernels.triton import TritonKernels
    except ImportError as error:
        raise LongstrideError(f"the GPU kernels need Triton ({error}); install it, or use --device cpu") from None
    kernels = TritonKernels(dtype, torch.device(gpu_platform.device_type))
    if not kernels.gpu.fits_hopper_tiles:
        return kernels

    try:
        from longstride.kernels.hopper.backend import HopperKernels
        from longstride.kernels.hopper.compiler import check_nvrtc

        check_nvrtc(str(torch.version.cuda))
    except ImportError as error:
        log.warning(
            "Prefill is slower without the kernels for Hopper GPUs (%s); install the cuda-bindings and NVRTC packages "
            "that PyTorch's CUDA build requires",
            error,
        )
        return kernels
    return HopperKernels(dtype, kernels.device)


def create_cpu_kernels(dtype: torch.dtype, threads: int | None, isa: str | None, purpose: str = "") -> "CpuKernels":
    """Creates the CPU back end. If it is not built, the error says what it was needed for."""
    try:
        from longstride.kernels.cpu import CpuKernels
    except ImportError as error:
        raise LongstrideError(f"the CPU kernels{purpose} are not built ({error}); run `pip install .`") from None
    return CpuKernels(dtype, threads, isa)
