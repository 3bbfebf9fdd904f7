"""A GPU that need not be present: it compiles every kernel that is launched on it, and runs none."""

import os
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from longstride.kernels.triton import TritonKernels
from longstride.kernels.triton.gemm import packing
from longstride.kernels.triton.launch import Gpu
from longstride.platform.memory import Memory

# The kilobytes of shared memory that one program may use.
SHARED_MEMORY_KB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}


class Variant(NamedTuple):
    """One compilation of a kernel, and the workload that first launched it."""

    workload: str
    compiled: Any


class AbsentGpu(Gpu):
    """Compiles what is launched. If it is `quick`, it skips variants that differ only in the kernel's arguments."""

    def __init__(self, name, quick=False):
        arch = int(name.removeprefix("sm_"))
        super().__init__(name, num_sms=84, shared_memory_bytes=SHARED_MEMORY_KB[name] * 1024, capability=arch / 10)
        self.target = GPUTarget("cuda", arch, 32)
        self.quick = quick
        self.workload = ""  # describes what is being launched, for the report
        self.launched_kernels = set()
        self.variants = {}  # by Triton's hash
        self._seen = set()

    def launch(self, kernel, grid, *args, **kwargs):
        self.launched_kernels.add(kernel)
        options = {name: value for name, value in kwargs.items() if name not in kernel.arg_names}
        key = (kernel, self.workload, str(options))
        if self.quick and key in self._seen:
            return
        self._seen.add(key)

        def compile_only(*args, warmup, **kwargs):
            compiled = kernel.run(*args, warmup=True, **kwargs)
            self.variants.setdefault(compiled.hash, Variant(self.workload, compiled))

        super().launch(SimpleNamespace(run=compile_only), grid, *args, **kwargs)

    @contextmanager
    def activated(self):
        """Makes this Triton's current GPU, and keeps what engines measure on it out of the user's cache."""
        driver = SimpleNamespace(
            get_current_target=lambda: self.target,
            get_current_device=lambda: self.name,  # Triton caches kernels by device
            get_current_stream=lambda device: 0,
        )
        triton.runtime.driver.set_active(driver)
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, LONGSTRIDE_CACHE=cache):
            yield


class AbsentKernels(TritonKernels):
    """The Triton back end on an `AbsentGpu`. Its weights are never written, and so take no memory."""

    def __init__(self, dtype, gpu):
        super().__init__(dtype, torch.device("cpu"), gpu)

    def memory(self, ranks=1):
        return Memory(2**36, 2**36)

    def new_weight(self, out_features, in_features, format, gated=False, group_size=32, num_experts=1):
        """A group size of 0 stands for the whole row."""
        weight = packing.new_weight(
            out_features,
            in_features,
            format,
            gated=gated,
            group_size=group_size or in_features,
            num_experts=num_experts,
            device=torch.device("meta"),
        )
        tensors = {name: value for name, value in vars(weight).items() if torch.is_tensor(value)}
        untouched = {name: torch.empty_like(tensor, device="cpu") for name, tensor in tensors.items()}
        return replace(weight, **untouched)
