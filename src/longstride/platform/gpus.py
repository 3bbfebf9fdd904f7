"""What differs between makers of GPUs, on the host. `triton.launch` and `triton.primitives` have the rest."""

import os
from abc import ABC, abstractmethod
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

from longstride.errors import LongstrideError
from longstride.platform.memory import Memory, host_memory


class GpuPlatform(ABC):
    """One maker's cards. Callers use `api` for what torch spells alike for all: devices, streams and events."""

    kind: str  # torch's device type
    collectives: str  # the name of its back end in torch.distributed
    side_stream = True  # whether collectives run on a stream of their own
    captures_all_gather = captures_all_to_all = True
    queued_bytes = 0  # the most that the driver takes from unpinned memory at once, without waiting for the card
    waits_for_host = False  # whether a kernel may spin until the thread that launched it writes to pinned memory

    @property
    def api(self) -> Any:
        return getattr(torch, self.kind)

    def memory(self, device: torch.device) -> Memory:
        return Memory(*self.api.mem_get_info(device))

    def prepare_triton(self) -> None:  # noqa: B027
        """Comes before the first kernel is compiled."""

    @abstractmethod
    def begin_graph(self, pool: Any) -> Any:
        """A graph that records the current stream until its `capture_end`."""

    @abstractmethod
    def process_group(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any: ...


class _Cuda(GpuPlatform):
    kind, collectives = "cuda", "nccl"
    queued_bytes = 0 if torch.version.hip else 2**14
    waits_for_host = not torch.version.hip and os.environ.get("CUDA_LAUNCH_BLOCKING", "0") == "0"

    def begin_graph(self, pool: Any) -> Any:
        graph = self.api.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        return graph

    def process_group(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return dist.ProcessGroupNCCL(store, rank, size, options)


class _Xpu(GpuPlatform):
    kind, collectives = "xpu", "xccl"
    side_stream = False  # a SYCL graph records one queue
    captures_all_gather = torch.__version__ >= "2.13"  # before that, XCCL polls its events even while recording
    captures_all_to_all = False  # torch's own tests record only all-gathers and sums

    def memory(self, device: torch.device) -> Memory:
        """Some drivers report all memory as free, and an integrated GPU, which shares the host's, reports nothing."""
        total = self.api.get_device_properties(device).total_memory
        free = host_memory().free
        with suppress(RuntimeError):
            free = super().memory(device).free
        return Memory(min(free, total - self.api.memory_reserved(device)), total)

    def prepare_triton(self) -> None:
        import triton.backends

        # Before 3.7.1 its barrier orders only shared memory, and our kernels rely on it for global memory too.
        if "intel" not in triton.backends.backends or TorchVersion(triton.__version__) < "3.7.1":
            raise LongstrideError(
                f"Intel GPUs need triton-xpu 3.7.1 or newer, and this is Triton {triton.__version__} for "
                f"{', '.join(triton.backends.backends)}; uninstall it and install torch's XPU build, 2.12 or newer, "
                "or use --device cpu"
            )
        # Intel's Triton 3.7 ignores a launch's `enable_fp_fusion`, and tiles that fuse differently differ in bits.
        os.environ["TRITON_DEFAULT_FP_FUSION"] = "0"

    def begin_graph(self, pool: Any) -> Any:
        graph = self.api.XPUGraph()
        graph.capture_begin(pool)
        return graph

    def process_group(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        if not dist.is_xccl_available():
            raise LongstrideError(f"torch {torch.__version__} has no XCCL, which joins Intel GPUs; use --tp-size 1")
        options = dist.ProcessGroupXCCL.Options()
        options._timeout = timeout
        return dist.ProcessGroupXCCL(store, rank, size, options)


GPUS = {gpus.kind: gpus for gpus in (_Cuda(), _Xpu())}


def find_gpu_platform(device: str) -> GpuPlatform | None:
    """The cards that a value of --device means, or None for the CPU."""
    if device not in GPUS:
        return next((gpus for gpus in GPUS.values() if device == "auto" and gpus.api.is_available()), None)
    if not GPUS[device].api.is_available():
        build = device.upper()
        built = getattr(torch.version, device)
        cause = "it finds no GPU; check the driver" if built else f"it has no {build}; install torch's {build} build"
        raise LongstrideError(f"torch {torch.__version__} cannot use --device {device}: {cause}, or use --device cpu")
    return GPUS[device]
