"""Memory for weights, caches and the scratch of captured steps."""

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

HUGE_PAGE = 2 << 20
CHUNK = 64 << 20
LINE = 64


class Arena:
    """Zeroed buffers side by side in huge pages, which stream faster than small ones and take fewer faults to fill.

    A page costs nothing until it is written. A chunk returns to the system when all of its buffers have died.
    """

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> NDArray[np.uint8]:
        if nbytes > CHUNK // 2:
            return _map(nbytes)
        span = -(-nbytes // LINE) * LINE
        with self._lock:
            if nbytes > len(self._rest):
                # Buffers of one size, such as a KV cache's, then leave no rest, which ulimit would count.
                self._rest = _map(CHUNK // span * span)
            buffer, self._rest = self._rest[:nbytes], self._rest[span:]
        return buffer

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(self.take(math.prod(shape) * dtype.itemsize)).view(dtype).view(*shape)


def transient(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Pages that return to the system with the tensor. On the heap, lasting objects would pin the hole it leaves."""
    nbytes = math.prod(shape) * dtype.itemsize
    region = mmap.mmap(
        -1, max(1, nbytes), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_POPULATE", 0)
    )
    return torch.frombuffer(region, dtype=torch.uint8)[:nbytes].view(dtype).view(*shape)


def _map(nbytes: int) -> NDArray[np.uint8]:
    region = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # the system may have no huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(region, np.uint8)
    return whole[-whole.ctypes.data % HUGE_PAGE :][:nbytes]


class Pool:
    """Float32 scratch for captures. A buffer is lent again once its tensor and every view of that have died.

    So a step of any depth cycles through a few buffers, which stay in the cache, and all captures share them.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._free: list[NDArray[np.uint8]] = []
        self.buffers: dict[int, NDArray[np.uint8]] = {}  # by address

    def tensor(self, shape: Sequence[int]) -> Tensor:
        nbytes = 4 * math.prod(shape)
        fits = [(len(buffer), -index) for index, buffer in enumerate(self._free) if len(buffer) >= nbytes]
        buffer = self._free.pop(-min(fits)[1]) if fits else self._arena.take(nbytes)  # the smallest, then the latest
        array = buffer[:nbytes].view(np.float32).reshape(shape)
        weakref.finalize(array, self._free.append, buffer).atexit = False
        tensor = torch.from_numpy(array)
        self.buffers[tensor.data_ptr()] = buffer
        return tensor

    def alias(self, tensor: Tensor) -> Tensor:
        """The same memory, but if it is the pool's, without keeping it from being lent again."""
        buffer = self.buffers.get(tensor.untyped_storage().data_ptr())
        if buffer is None:
            return tensor
        return (
            torch.from_numpy(buffer)
            .view(tensor.dtype)
            .as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        )
