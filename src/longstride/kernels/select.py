"""Chooses the back end for a device."""

import torch

from longstride.errors import LongstrideError
from longstride.kernels.interface import Kernels


def select_kernels(device: str, dtype: torch.dtype, threads: int | None) -> Kernels:
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        try:
            from longstride.kernels.cpu import CpuKernels
        except ImportError as error:
            raise LongstrideError(f"the CPU kernels are not built ({error}); run `pip install .`") from None
        return CpuKernels(dtype, threads)

    if not torch.cuda.is_available():
        cause = "it finds no GPU; check the driver" if torch.version.cuda else "it has no CUDA; install a CUDA build"
        raise LongstrideError(f"torch {torch.__version__} cannot use --device cuda: {cause}, or use --device cpu")
    try:
        from longstride.kernels.triton import TritonKernels
    except ImportError as error:
        raise LongstrideError(f"the GPU kernels need Triton ({error}); install it, or use --device cpu") from None
    return TritonKernels(dtype, torch.device("cuda", torch.cuda.current_device()))
