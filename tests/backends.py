"""The back ends under test: the reference, this machine's best and plainest instruction sets, and Triton."""

import functools
import os

import pytest
import torch

from longstride.kernels.reference import ReferenceKernels
from longstride.kernels.select import select_kernels
from longstride.platform.gpus import find_gpu_platform

try:
    from longstride.kernels.cpu import CpuKernels, available_isas

    ISAS = available_isas()  # the best first
except ImportError:  # the GPU tests run from a checkout that was never built
    ISAS = []
if not os.environ.get("EVERY_ISA"):
    del ISAS[1:-1]

GPU = find_gpu_platform("auto")
TRITON = pytest.param("triton", marks=pytest.mark.gpu)  # in Triton's interpreter where there is no GPU
TRITON_ON_GPU = pytest.param("triton", marks=[pytest.mark.gpu, pytest.mark.needs_gpu])
NATIVE = [*ISAS, TRITON]
ALL = ["reference", *NATIVE]


def new_kernels(backend, dtype=torch.float32, threads=2):
    """Creates a back end by name. "cpu" means the best instruction set, and "triton" includes Hopper's kernels."""
    if backend == "reference":
        return ReferenceKernels(dtype)

    if backend == "triton" and GPU:
        return select_kernels(GPU.device_type, dtype, threads)

    if backend == "triton":
        from longstride.kernels.triton import TritonKernels

        return TritonKernels(dtype, torch.device("cpu"))

    isa = None if backend == "cpu" else backend
    return CpuKernels(dtype, threads, isa)


shared_kernels = functools.cache(new_kernels)
