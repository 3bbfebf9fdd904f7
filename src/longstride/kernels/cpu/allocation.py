"""Allocates the memory for weights, caches and the activations of captured steps."""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

HUGE_PAGE_BYTES = 2 << 20
CHUNK_BYTES = 64 << 20
CACHE_LINE_BYTES = 64
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS


class Arena:
    """A bump allocator of zeroed buffers in huge pages, which are read faster than small ones and take fewer faults.

    A page costs nothing until it is written. A chunk returns to the system when all of its buffers have been freed.
    """

    def __init__(self) -> None:
        self._unused = np.empty(0, np.uint8)  # the rest of the current chunk
        self._lock = threading.Lock()

    def allocate(self, num_bytes: int) -> NDArray[np.uint8]:
        if num_bytes > CHUNK_BYTES // 2:
            return _map_huge_pages(num_bytes)

        aligned_bytes = math.ceil(num_bytes / CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        with self._lock:
            if num_bytes > len(self._unused):
                # Buffers of one size, such as a KV cache's, then leave no remainder, which ulimit would count.
                chunk_bytes = CHUNK_BYTES // aligned_bytes * aligned_bytes
                self._unused = _map_huge_pages(chunk_bytes)
            buffer = self._unused[:num_bytes]
            self._unused = self._unused[aligned_bytes:]
        return buffer

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        buffer = self.allocate(math.prod(shape) * dtype.itemsize)
        return torch.from_numpy(buffer).view(dtype).view(*shape)


def _map_huge_pages(num_bytes: int) -> NDArray[np.uint8]:
    region = mmap.mmap(-1, num_bytes + HUGE_PAGE_BYTES, flags=_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # the system may have no huge pages
        region.madvise(mmap.MADV_HUGEPAGE)

    memory = np.frombuffer(region, np.uint8)
    aligned_start = -memory.ctypes.data % HUGE_PAGE_BYTES
    return memory[aligned_start : aligned_start + num_bytes]


def temporary_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocates a tensor whose pages return to the system when it is freed.

    On the heap, the long-lived objects around it would keep the hole that it leaves from being returned.
    """
    num_bytes = math.prod(shape) * dtype.itemsize
    populate = getattr(mmap, "MAP_POPULATE", 0)  # only Linux has it
    region = mmap.mmap(-1, max(1, num_bytes), flags=_ANONYMOUS | populate)

    buffer = torch.frombuffer(region, dtype=torch.uint8)[:num_bytes]
    return buffer.view(dtype).view(*shape)


class ActivationPool:
    """A caching allocator for the float32 activations of captured steps.

    A buffer is reused once its tensor and every view of that tensor have been freed. So a step of any depth cycles
    through a few buffers, which stay in the CPU's caches, and all captures share them.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._free_buffers: list[NDArray[np.uint8]] = []
        self._buffers_by_address: dict[int, NDArray[np.uint8]] = {}

    def tensor(self, shape: Sequence[int]) -> Tensor:
        num_bytes = math.prod(shape) * torch.float32.itemsize
        buffer = self._allocate(num_bytes)
        array = buffer[:num_bytes].view(np.float32).reshape(shape)

        # The tensor and its views keep `array` alive.
        finalizer = weakref.finalize(array, self._free_buffers.append, buffer)
        finalizer.atexit = False

        tensor = torch.from_numpy(array)
        self._buffers_by_address[tensor.data_ptr()] = buffer
        return tensor

    def owns(self, storage_address: int) -> bool:
        return storage_address in self._buffers_by_address

    def weak_alias(self, tensor: Tensor) -> Tensor:
        """Returns a tensor of the same memory. If that is the pool's, the alias does not keep it from being reused."""
        buffer = self._buffers_by_address.get(tensor.untyped_storage().data_ptr())
        if buffer is None:
            return tensor

        elements = torch.from_numpy(buffer).view(tensor.dtype)
        return elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _allocate(self, num_bytes: int) -> NDArray[np.uint8]:
        """Takes the smallest free buffer that fits, and of equal ones the last to be freed, or else a new one."""
        sizes = [len(buffer) for buffer in self._free_buffers]
        fitting = [index for index, size in enumerate(sizes) if size >= num_bytes]
        if not fitting:
            return self._arena.allocate(num_bytes)

        best = min(reversed(fitting), key=lambda index: sizes[index])
        return self._free_buffers.pop(best)
