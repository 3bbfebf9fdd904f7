"""What differs on the host between GPU vendors. `kernels.triton.launch` and `primitives` cover the device side."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

from longstride.errors import LongstrideError
from longstride.platform.memory import Memory, host_memory


class GpuPlatform(ABC):
    """Describes one vendor's GPUs."""

    device_type: str  # torch's device type
    dist_backend: str  # the name of its back end in torch.distributed
    has_collective_stream = True  # whether collectives run on a stream of their own
    captures_all_gather = True  # whether a graph can record an all-gather
    captures_all_to_all = True
    max_async_copy_bytes = 0  # the largest copy from pageable memory that the driver makes without waiting for the GPU
    can_wait_for_host = False  # whether a kernel may spin until the thread that launched it writes to pinned memory

    @property
    def api(self) -> Any:
        """`torch.cuda` or its equivalent, for what all vendors spell alike: devices, streams and events."""
        return getattr(torch, self.device_type)

    def memory(self, device: torch.device) -> Memory:
        free, total = self.api.mem_get_info(device)
        return Memory(free, total)

    def prepare_triton(self) -> None:  # noqa: B027
        """Checks and configures Triton. It must be called before the first kernel is compiled."""

    def pin(self, address: int, num_bytes: int, device: torch.device) -> Callable[[], object]:
        """Pins host memory that is already allocated, if this vendor's torch can. Returns what unpins it."""
        return lambda: None

    @abstractmethod
    def begin_graph(self, pool: Any) -> Any:
        """Returns a graph that captures the current stream until its `capture_end` is called."""

    @abstractmethod
    def new_process_group(self, store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> Any:
        """Creates a process group of the vendor's collective library."""


class _CudaPlatform(GpuPlatform):
    """NVIDIA's GPUs, and AMD's, which torch also calls "cuda"."""

    device_type = "cuda"
    dist_backend = "nccl"
    max_async_copy_bytes = 0 if torch.version.hip else 2**14
    can_wait_for_host = not torch.version.hip and os.environ.get("CUDA_LAUNCH_BLOCKING", "0") == "0"

    def pin(self, address: int, num_bytes: int, device: torch.device) -> Callable[[], object]:
        runtime = self.api.cudart()

        def unpin() -> None:
            with self.api.device(device):
                runtime.cudaHostUnregister(address)

        with self.api.device(device):
            self.api.check_error(runtime.cudaHostRegister(address, num_bytes, 0))
        return unpin

    def begin_graph(self, pool: Any) -> Any:
        graph = self.api.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        return graph

    def new_process_group(self, store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return dist.ProcessGroupNCCL(store, rank, world_size, options)


class _XpuPlatform(GpuPlatform):
    """Intel's GPUs."""

    device_type = "xpu"
    dist_backend = "xccl"
    has_collective_stream = False  # a SYCL graph records one queue
    captures_all_gather = torch.__version__ >= "2.13"  # before that, XCCL polls its events even during a capture
    captures_all_to_all = False  # torch's own tests capture only all-gather and all-reduce

    def memory(self, device: torch.device) -> Memory:
        total = self.api.get_device_properties(device).total_memory
        try:
            reported_free = super().memory(device).free
        except RuntimeError:  # an integrated GPU shares the host's memory, and reports nothing
            reported_free = host_memory().free

        # Some drivers report all memory as free.
        unreserved = total - self.api.memory_reserved(device)
        return Memory(min(reported_free, unreserved), total)

    def prepare_triton(self) -> None:
        import triton.backends

        # Before 3.7.1 its barrier orders only shared memory, and our kernels rely on it for global memory too.
        if "intel" not in triton.backends.backends or TorchVersion(triton.__version__) < "3.7.1":
            raise LongstrideError(
                f"Intel GPUs need triton-xpu 3.7.1 or newer, and this is Triton {triton.__version__} for "
                f"{', '.join(triton.backends.backends)}; uninstall it and install torch's XPU build, 2.12 or newer, "
                "or use --device cpu"
            )
        # Intel's Triton 3.7 ignores a launch's `enable_fp_fusion`, and tiles that fuse differently give different bits.
        os.environ["TRITON_DEFAULT_FP_FUSION"] = "0"

    def begin_graph(self, pool: Any) -> Any:
        graph = self.api.XPUGraph()
        graph.capture_begin(pool)
        return graph

    def new_process_group(self, store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> Any:
        if not dist.is_xccl_available():
            raise LongstrideError(f"torch {torch.__version__} has no XCCL, which joins Intel GPUs; use --tp-size 1")
        options = dist.ProcessGroupXCCL.Options()
        options._timeout = timeout
        return dist.ProcessGroupXCCL(store, rank, world_size, options)


# By torch's device type, in the order in which `--device auto` tries them.
GPU_PLATFORMS: dict[str, GpuPlatform] = {"cuda": _CudaPlatform(), "xpu": _XpuPlatform()}


def find_gpu_platform(device: str) -> GpuPlatform | None:
    """Returns the platform that a value of `--device` selects, or None for the CPU."""
    if device == "auto":
        available = (platform for platform in GPU_PLATFORMS.values() if platform.api.is_available())
        return next(available, None)

    platform = GPU_PLATFORMS.get(device)
    if platform is None or platform.api.is_available():
        return platform

    is_built_for_device = getattr(torch.version, device)
    if is_built_for_device:
        cause = "it finds no GPU; check the driver"
    else:
        cause = f"it has no {device.upper()}; install torch's {device.upper()} build"
    raise LongstrideError(f"torch {torch.__version__} cannot use --device {device}: {cause}, or use --device cpu")
