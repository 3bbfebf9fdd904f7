"""What all op sets of the Triton back end share: the device, transfers, graph capture and host callbacks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.kernels.offload import SupportsHostExperts
from longstride.kernels.ops.branch import Branch, Result
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.hyper_connections import HostTable
from longstride.kernels.triton.branches import MAX_FORKED_TOKENS, SideStreams
from longstride.kernels.triton.graphs import GraphRecorder
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.offload.host_callback import HostCallbacks
from longstride.kernels.triton.offload.host_embedding import host_embedding
from longstride.kernels.triton.offload.host_experts import HostExperts
from longstride.kernels.triton.primitives import INTERPRETED
from longstride.kernels.triton.rms_norm import add_rms_norm, rms_norm
from longstride.kernels.triton.soft_cap import soft_cap
from longstride.kernels.triton.transfers import AsyncTransfers
from longstride.kernels.weights import RMSNorm
from longstride.platform.gpus import GPU_PLATFORMS, GpuPlatform
from longstride.platform.memory import Memory


class TritonBase(Kernels, SupportsHostExperts):
    """The base class of the Triton op sets. In Triton's interpreter it has no `platform`, and captures no graphs."""

    def __init__(self, dtype: torch.dtype, device: torch.device, gpu: Gpu | None = None) -> None:
        """`gpu` stands in for the device's own GPU, to compile the kernels for one that is not present."""
        platform = GPU_PLATFORMS.get(device.type)
        is_on_gpu = platform is not None
        if gpu is None and is_on_gpu == bool(INTERPRETED):
            raise LongstrideError("the Triton back end runs on a GPU, or on the CPU if TRITON_INTERPRET=1 is set")
        if platform is not None:
            platform.prepare_triton()
            device = _make_current(platform, device)

        self.platform = platform
        self.device = device
        self.gpu = gpu or Gpu.of(device)
        self.target = self.gpu.name
        self.name = f"triton ({self.gpu.name})"
        self.dtype = dtype
        self.activation_dtype = dtype
        # Float16 could overflow where the float32 residual stream of one rank does not.
        self.partial_dtype = torch.float32 if dtype == torch.float32 else torch.bfloat16
        self.gdn_chunk_size = 16 if dtype == torch.float32 else 64  # IEEE float32 GEMMs do not run on tensor cores

        self.graphs = GraphRecorder(platform, device) if platform else None
        self.host_callbacks = HostCallbacks(self.gpu, device, platform, self.graphs)
        self.host_experts = HostExperts(self.gpu, self.host_callbacks)
        self._transfers = AsyncTransfers(platform, device) if platform else None
        self._last_lap_event: torch.Event | None = None

    def memory(self, ranks: int = 1) -> Memory:
        if self.platform is None:
            return super().memory(ranks)
        self.platform.api.empty_cache()
        return self.platform.memory(self.device)

    def release_memory(self) -> None:
        if self.platform:
            self.platform.api.empty_cache()

    def upload(self, target: Tensor, values: NDArray[np.generic]) -> None:
        if self._transfers is None:
            super().upload(target, values)
        else:
            self._transfers.upload(target, values)

    def start_upload(self, target: Tensor, values: NDArray[np.generic]) -> Callable[[], None]:
        if self._transfers is None:
            return super().start_upload(target, values)
        return self._transfers.start_upload(target, values)

    def download(self, source: Tensor) -> Callable[[], NDArray[np.int32]]:
        if self._transfers is None:
            return super().download(source)
        return self._transfers.download(source)

    def lap(self) -> Callable[[], float]:
        if self._transfers is None:
            return super().lap()
        end = torch.Event(self.device, enable_timing=True)
        end.record(torch.accelerator.current_stream(self.device.index))
        start = self._last_lap_event or end
        self._last_lap_event = end

        def seconds() -> float:
            end.synchronize()
            return start.elapsed_time(end) / 1e3

        return seconds

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        if self.graphs is None:
            return step
        with self.gpu.compile_only():
            step()
        step()  # loads the kernels, which must not happen while recording
        replay = self.graphs.record(step)
        return partial(self.host_callbacks.run_guarded, replay)

    def fork(self, max_tokens: int, run: Callable[[], Result]) -> Branch[Result]:
        side_streams = self.recording_side_streams()
        if side_streams and max_tokens <= MAX_FORKED_TOKENS:
            return side_streams.fork(run)
        return super().fork(max_tokens, run)

    def recording_side_streams(self) -> SideStreams | None:
        """Returns the streams for branches, if a graph that can have some is being recorded."""
        is_nvidia = self.gpu.capability > 0  # a SYCL graph records one queue
        if is_nvidia and self.graphs and self.graphs.is_recording:
            return self.graphs.side_streams
        return None

    def trace_range(self, name: str) -> AbstractContextManager[None]:
        if self.device.type != "cuda":
            return super().trace_range(name)
        nvtx_range: AbstractContextManager[None] = torch.cuda.nvtx.range("{}", name)
        return nvtx_range

    def rms_norm(self, x: Tensor, norm: RMSNorm, num_tokens: Tensor, out: Tensor) -> None:
        rms_norm(self.gpu, x, norm, out)

    def add_rms_norm(
        self, x: Tensor, norm: RMSNorm, num_tokens: Tensor, residual: Tensor, scale: Tensor | None = None
    ) -> None:
        add_rms_norm(self.gpu, x, norm, residual, scale)

    def soft_cap(self, logits: Tensor, cap: float, num_rows: Tensor) -> None:
        soft_cap(self.gpu, logits, cap, num_rows)

    def host_embedding(self, table: HostTable, indices: Tensor, num_tokens: Tensor) -> Tensor:
        return host_embedding(self.gpu, self.host_callbacks, table, indices, num_tokens, self.dtype)


def _make_current(platform: GpuPlatform, device: torch.device) -> torch.device:
    """Makes `device` the current one, and returns it with its index."""
    index = platform.api.current_device() if device.index is None else device.index
    device = torch.device(platform.device_type, index)
    platform.api.set_device(device)
    return device
