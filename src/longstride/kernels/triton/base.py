"""The part of the GPU back end that is not kernels: the device, transfers, captured steps and the host's work."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.kernels.offload import Offloading
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.hyper_connections import HostTable
from longstride.kernels.triton.graphs import Graphs
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.offload.host_callback import Crossings
from longstride.kernels.triton.offload.host_embedding import look_up
from longstride.kernels.triton.offload.host_experts import HostExperts
from longstride.kernels.triton.primitives import INTERPRETED
from longstride.kernels.triton.rms_norm import rms_norm
from longstride.kernels.triton.tensors import empty_aligned
from longstride.kernels.weights import RMSNorm
from longstride.platform.gpus import GPUS
from longstride.platform.memory import Memory

_Stage = tuple[Tensor, NDArray[np.int32], torch.Event]  # pinned memory, its values, and the end of a copy to it


class TritonBase(Kernels, Offloading):
    def __init__(self, dtype: torch.dtype, device: torch.device, gpu: Gpu | None = None) -> None:
        """`card` stands in for the device's own, to compile for another."""
        self.platform = gpus = GPUS.get(device.type)
        if gpu is None and bool(gpus) == bool(INTERPRETED):
            raise LongstrideError("the Triton back end runs on a GPU, or on the CPU if TRITON_INTERPRET=1 is set")
        if gpus:
            gpus.prepare_triton()
            device = torch.device(gpus.kind, gpus.api.current_device() if device.index is None else device.index)
            gpus.api.set_device(device)
        self.gpu = gpu or Gpu.of(device)
        self._graphs = Graphs(gpus, device) if gpus else None
        self._crossings = Crossings(self.gpu, device, gpus, self._graphs)
        self._host_experts = HostExperts(self.gpu, self._crossings)
        # Making a stage takes longer than using it, most of all once experts have emptied the host's caches.
        self._stages: Callable[[torch.Size], list[_Stage]] = lru_cache(64)(lambda _: [])
        self.target = self.gpu.name
        self.name = f"triton ({self.gpu.name})"
        self.device = device
        self.dtype = self.activation_dtype = dtype
        self.gdn_chunk_size = 16 if dtype == torch.float32 else 64  # exact products do not run on tensor cores

    def memory(self, ranks: int = 1) -> Memory:
        if not self.platform:
            return super().memory(ranks)
        self.platform.api.empty_cache()
        return self.platform.memory(self.device)

    def upload(self, target: Tensor, values: NDArray[np.int32]) -> None:
        if not self.platform:
            return super().upload(target, values)
        if values.nbytes <= self.platform.queued_bytes:
            staged = torch.from_numpy(values.copy())
        else:
            staged = torch.empty(target.shape, dtype=target.dtype, pin_memory=True)  # not reused until the copy is done
            staged.numpy()[...] = values
        target.copy_(staged, non_blocking=True)

    def download(self, source: Tensor) -> Callable[[], NDArray[np.int32]]:
        if not self.platform:
            return super().download(source)
        free = self._stages(source.shape)
        staged, values, copied = stage = free.pop() if free else self._new_stage(source)
        staged.copy_(source, non_blocking=True)
        copied.record(torch.accelerator.current_stream(self.device.index))

        def wait() -> NDArray[np.int32]:
            copied.synchronize()
            result = values.copy()
            free.append(stage)
            return result

        return wait

    def _new_stage(self, source: Tensor) -> _Stage:
        staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
        return staged, staged.numpy(), torch.Event(self.device)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        if not self._graphs:
            return step
        with self.gpu.compile_only():
            step()
        step()  # loads the kernels, which must not happen while recording
        return partial(self._crossings.guarded, self._graphs.record(step))

    def host_embedding(self, table: HostTable, rows: Tensor, live: Tensor) -> Tensor:
        out = empty_aligned(len(rows), rows.shape[1] * table.values.shape[1], self.dtype, self.device)
        return look_up(self.gpu, self._crossings, table, rows, live, out)

    def _input(self, x: Tensor, norm: RMSNorm | None) -> Tensor:
        return rms_norm(self.gpu, x, norm, empty_aligned(len(x), x.shape[1], self.dtype, self.device)) if norm else x
