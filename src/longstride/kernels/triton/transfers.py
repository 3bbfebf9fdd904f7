"""Copies arrays between the host and the GPU, in stream order and without blocking the host."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.platform.gpus import GpuPlatform

_MAX_POOLED_SHAPES = 64
_NUM_COPY_THREADS = 3  # for `start_upload`; with fewer, the tower waits for a screenshot's copy to pinned memory


class _StagingBuffer(NamedTuple):
    """Pinned memory that a download passes through."""

    tensor: Tensor
    array: NDArray[np.int32]  # the same memory
    copied: torch.Event


class AsyncTransfers:
    """Implements `upload`, `start_upload` and `download` on a GPU."""

    def __init__(self, platform: GpuPlatform, device: torch.device) -> None:
        self._platform = platform
        self._device = device
        # Making a staging buffer takes longer than using it, most of all once experts have emptied the host's caches.
        # So free ones are pooled, for the shapes that were downloaded most recently.
        self._pool_for: Callable[[torch.Size], list[_StagingBuffer]] = lru_cache(_MAX_POOLED_SHAPES)(lambda shape: [])
        self._copy_threads = ThreadPoolExecutor(_NUM_COPY_THREADS, thread_name_prefix="longstride-upload")

    def upload(self, target: Tensor, values: NDArray[np.generic]) -> None:
        if values.nbytes <= self._platform.max_async_copy_bytes:
            staged = torch.from_numpy(values.copy())
        else:  # torch does not reuse pinned memory until the copy from it is done
            staged = torch.empty(target.shape, dtype=target.dtype, pin_memory=True)
            staged.numpy()[...] = values
        target.copy_(staged, non_blocking=True)

    def start_upload(self, target: Tensor, values: NDArray[np.generic]) -> Callable[[], None]:
        staged = torch.empty(target.shape, dtype=target.dtype, pin_memory=True)
        staged_parts = np.array_split(staged.numpy(), _NUM_COPY_THREADS)
        copies = self._copy_threads.map(np.copyto, staged_parts, np.array_split(values, _NUM_COPY_THREADS))

        def finish() -> None:
            list(copies)  # waits for the threads
            target.copy_(staged, non_blocking=True)

        return finish

    def download(self, source: Tensor) -> Callable[[], NDArray[np.int32]]:
        pool = self._pool_for(source.shape)
        buffer = pool.pop() if pool else self._new_staging_buffer(source)
        buffer.tensor.copy_(source, non_blocking=True)
        buffer.copied.record(torch.accelerator.current_stream(self._device.index))

        def wait() -> NDArray[np.int32]:
            buffer.copied.synchronize()
            values = buffer.array.copy()
            pool.append(buffer)
            return values

        return wait

    def _new_staging_buffer(self, source: Tensor) -> _StagingBuffer:
        tensor = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
        return _StagingBuffer(tensor, tensor.numpy(), torch.Event(self._device))
