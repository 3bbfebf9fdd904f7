"""Copies pages and state snapshots between the device and host buffers, on other threads than the steps'."""

import contextlib
import mmap
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.cache.offload.commands import Item
from longstride.cache.storage import Cache
from longstride.platform.gpus import GPU_PLATFORMS, GpuPlatform

GPU_BATCH_BYTES = 32 * 2**20  # of the pages that are gathered or scattered at once, in scratch memory of that size

Bytes = NDArray[np.uint8]
StepMarker = torch.Event | None  # a point among the device's launches; a CPU has ended a step once it is launched
_Part = TypeVar("_Part", Tensor, Bytes)


class Copy(NamedTuple):
    """An item, and the host memory for its bytes."""

    item: Item
    buffers: Sequence[Bytes]  # they are filled in order, and may have room to spare


class HostBuffer:
    """Host memory that is committed as it is written, or at once if it is pinned. It must outlive the use of `data`."""

    def __init__(self, num_bytes: int) -> None:
        self._region = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):  # the system may have no huge pages
            self._region.madvise(mmap.MADV_HUGEPAGE)
        self.data: Bytes = np.frombuffer(self._region, np.uint8)

    def commit(self) -> None:
        self.data[:: mmap.PAGESIZE] = 0

    def pin(self, platform: GpuPlatform, device: torch.device) -> None:
        self.commit()  # or the driver would take these faults, while it keeps launches waiting
        unpin = platform.pin(self.data.ctypes.data, len(self.data), device)
        weakref.finalize(self, _unpin_before_unmapping, unpin, self._region).atexit = False


def _unpin_before_unmapping(unpin: Callable[[], object], _region: mmap.mmap) -> None:
    unpin()


class Copier(ABC):
    """Copies items as plain bytes: each tensor's part, in the order in which `Cache` lists them.

    Any number of threads may copy at once. A copy starts after the steps before its marker, and has ended on return.
    """

    staging_bytes: int  # of the pages that pass between their files and the device at once

    def __init__(self, cache: Cache) -> None:
        self._pages = [_as_byte_rows(tensor) for tensor in cache.page_tensors()]
        self._snapshots = [_as_byte_rows(tensor) for tensor in cache.snapshot_tensors() if tensor.numel()]
        self.page_bytes = sum(tensor.shape[1] for tensor in self._pages)
        self.snapshot_bytes = sum(tensor.shape[1] for tensor in self._snapshots)

    def item_bytes(self, item: Item) -> int:
        return self.snapshot_bytes if item.is_snapshot else self.page_bytes

    @abstractmethod
    def new_buffer(self, num_bytes: int) -> HostBuffer:
        """Returns the kind of host memory that is copied fastest."""

    @abstractmethod
    def mark_steps(self) -> StepMarker:
        """Returns a marker after the steps launched so far. Only the thread that launches them may call it."""

    @abstractmethod
    def copy_out(self, copies: Sequence[Copy], after: StepMarker) -> None: ...

    @abstractmethod
    def copy_in(self, copies: Sequence[Copy], after: StepMarker) -> None: ...


def new_copier(cache: Cache, device: torch.device) -> Copier:
    platform = GPU_PLATFORMS.get(device.type)
    return GpuCopier(cache, platform, device) if platform else CpuCopier(cache)


class CpuCopier(Copier):
    """Copies with numpy, since torch would wake threads that compete with the step's."""

    staging_bytes = 2**20  # so that they stay in the core's cache from the read to the copy

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache)
        self._page_arrays = [tensor.numpy() for tensor in self._pages]
        self._snapshot_arrays = [tensor.numpy() for tensor in self._snapshots]

    def new_buffer(self, num_bytes: int) -> HostBuffer:
        return HostBuffer(num_bytes)

    def mark_steps(self) -> StepMarker:
        return None

    def copy_out(self, copies: Sequence[Copy], after: StepMarker) -> None:
        for copy in copies:
            for part, buffer in self._pairs(copy):
                buffer[...] = part

    def copy_in(self, copies: Sequence[Copy], after: StepMarker) -> None:
        for copy in copies:
            for part, buffer in self._pairs(copy):
                part[...] = buffer

    def _pairs(self, copy: Copy) -> Iterator[tuple[Bytes, Bytes]]:
        arrays = self._snapshot_arrays if copy.item.is_snapshot else self._page_arrays
        return _pair_up([array[copy.item.index] for array in arrays], copy.buffers)


class GpuCopier(Copier):
    """Copies on one stream for each thread, and no step ever waits for those streams.

    A page has a small part in each layer, so pages are gathered on the GPU and cross the bus whole. A snapshot's parts
    are large enough to cross as they are.
    """

    staging_bytes = GPU_BATCH_BYTES

    def __init__(self, cache: Cache, platform: GpuPlatform, device: torch.device) -> None:
        super().__init__(cache)
        self._platform = platform
        self._device = device
        self._thread_state = threading.local()
        self._batch_size = max(1, GPU_BATCH_BYTES // max(1, self.page_bytes))

        # torch's indexing kernels move one element a thread.
        has_whole_words = all(tensor.shape[1] % torch.int64.itemsize == 0 for tensor in self._pages)
        self._word = torch.int64 if has_whole_words else torch.uint8
        self._page_words = [tensor.view(self._word) for tensor in self._pages]
        self._part_words = [tensor.shape[1] for tensor in self._page_words]

    def new_buffer(self, num_bytes: int) -> HostBuffer:
        buffer = HostBuffer(num_bytes)
        buffer.pin(self._platform, self._device)
        return buffer

    def mark_steps(self) -> StepMarker:
        marker = torch.Event(self._device)
        marker.record(torch.accelerator.current_stream(self._device.index))
        return marker

    def copy_out(self, copies: Sequence[Copy], after: StepMarker) -> None:
        with self._own_stream(after):
            for batch, indices in self._page_batches(copies):
                gathered = torch.cat([tensor[indices] for tensor in self._page_words], dim=1)
                for page, copy in zip(gathered.view(torch.uint8), batch, strict=True):
                    self._page_buffer(copy).copy_(page, non_blocking=True)
            for part, buffer in self._snapshot_pairs(copies):
                torch.from_numpy(buffer).copy_(part, non_blocking=True)

    def copy_in(self, copies: Sequence[Copy], after: StepMarker) -> None:
        with self._own_stream(after):
            for batch, indices in self._page_batches(copies):
                gathered = torch.empty(len(batch), self.page_bytes, dtype=torch.uint8, device=self._device)
                for page, copy in zip(gathered, batch, strict=True):
                    page.copy_(self._page_buffer(copy), non_blocking=True)
                parts = gathered.view(self._word).split_with_sizes(self._part_words, dim=1)
                for tensor, part in zip(self._page_words, parts, strict=True):
                    tensor.index_copy_(0, indices, part)
            for part, buffer in self._snapshot_pairs(copies):
                part.copy_(torch.from_numpy(buffer), non_blocking=True)

    @contextlib.contextmanager
    def _own_stream(self, after: StepMarker) -> Iterator[None]:
        api = self._platform.api
        state = self._thread_state
        if not hasattr(state, "stream"):
            api.set_device(self._device)  # each thread has its own current device
            state.stream = api.Stream(self._device)

        assert after
        after.synchronize()
        try:
            with api.stream(state.stream):
                yield
        finally:
            state.stream.synchronize()

    def _page_batches(self, copies: Sequence[Copy]) -> Iterator[tuple[list[Copy], Tensor]]:
        pages = [copy for copy in copies if not copy.item.is_snapshot]
        indices = torch.tensor([copy.item.index for copy in pages], dtype=torch.int64, device=self._device)
        for start in range(0, len(pages), self._batch_size):
            end = start + self._batch_size
            yield pages[start:end], indices[start:end]

    def _page_buffer(self, copy: Copy) -> Tensor:
        [buffer] = copy.buffers
        return torch.from_numpy(buffer[: self.page_bytes])

    def _snapshot_pairs(self, copies: Sequence[Copy]) -> Iterator[tuple[Tensor, Bytes]]:
        for item, buffers in copies:
            if item.is_snapshot:
                yield from _pair_up([tensor[item.index] for tensor in self._snapshots], buffers)


def _as_byte_rows(tensor: Tensor) -> Tensor:
    return tensor.view(len(tensor), -1).view(torch.uint8)


def _pair_up(parts: Sequence[_Part], buffers: Sequence[Bytes]) -> Iterator[tuple[_Part, Bytes]]:
    """Lays the parts end to end in the buffers, and yields each stretch of a part with its stretch of a buffer."""
    unused_buffers = iter(buffers)
    buffer = next(unused_buffers)
    for part in parts:
        rest = part
        while len(rest):
            if len(buffer) == 0:
                buffer = next(unused_buffers)
            length = min(len(rest), len(buffer))
            yield rest[:length], buffer[:length]
            rest = rest[length:]
            buffer = buffer[length:]
