"""The host cache: equal blocks of host memory, of which a page takes one and a state snapshot several."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from longstride.cache.offload.commands import Item
from longstride.cache.offload.copier import Bytes, Copier, Copy, HostBuffer, StepMarker

SLAB_BYTES = 128 * 2**20  # memory is taken in pieces of this size, as the cache fills
NUM_SLABS_AHEAD = 4  # that are pinned before their first use, which is slower than a copy


class HostLayout(NamedTuple):
    """The host cache's size. Every rank has the same blocks, with its own shard in them."""

    num_blocks: int
    blocks_per_snapshot: int
    block_bytes: int  # on this rank

    @property
    def blocks_per_slab(self) -> int:
        return max(1, SLAB_BYTES // self.block_bytes)


class HostIndex:
    """Says which blocks hold which key, and evicts the least recently used. Only rank 0 has one.

    It grows a slab at a time, and only while `has_free_memory` says so: other programs may have taken memory since the
    cache was sized.
    """

    def __init__(self, layout: HostLayout, has_free_memory: Callable[[], bool]) -> None:
        self.entries: OrderedDict[bytes, list[int]] = OrderedDict()
        self.removed_keys: list[bytes] = []  # until the next save takes them
        self._layout = layout
        self._has_free_memory = has_free_memory
        self._size = 0
        self._free: list[int] = []

    @property
    def num_used_bytes(self) -> int:
        return (self._size - len(self._free)) * self._layout.block_bytes

    def grow(self, num_wanted_blocks: int) -> None:
        """Tries to have that many blocks free without evicting."""
        layout = self._layout
        while len(self._free) < num_wanted_blocks and self._size < layout.num_blocks and self._has_free_memory():
            new_size = min(self._size + layout.blocks_per_slab, layout.num_blocks)
            self._free[:0] = reversed(range(self._size, new_size))
            self._size = new_size

    def add(self, key: bytes, num_blocks: int) -> list[int] | None:
        """Returns the blocks for a new key, or None if the whole cache has too few."""
        if num_blocks > self._size:
            return None
        while len(self._free) < num_blocks:
            self.remove(next(iter(self.entries)))
        blocks = [self._free.pop() for _ in range(num_blocks)]
        self.entries[key] = blocks
        return blocks

    def remove(self, key: bytes) -> None:
        if key in self.entries:
            self._free += self.entries.pop(key)
            self.removed_keys.append(key)

    def clear(self) -> None:
        for key in list(self.entries):
            self.remove(key)


class HostCache:
    """One rank's blocks. One thread saves and loads, in order, so a block may be reused while a copy is queued."""

    def __init__(self, layout: HostLayout, copier: Copier) -> None:
        self._layout = layout
        self._copier = copier
        self._slabs: list[Future[HostBuffer]] = []
        self._allocator = ThreadPoolExecutor(2, thread_name_prefix="longstride-pin")

    def save(self, items: Sequence[Item], after: StepMarker) -> None:
        self._copier.copy_out(self._copies(items), after)

    def load(self, items: Sequence[Item], after: StepMarker) -> None:
        self._copier.copy_in(self._copies(items), after)

    def read(self, item: Item, buffer: Bytes) -> None:
        """Fills a buffer from a saved item. Any thread may call it, and must then check that no save overlapped."""
        unfilled = buffer
        for block in item.blocks:
            data = self._block(block)[: len(unfilled)]
            unfilled[: len(data)] = data
            unfilled = unfilled[len(data) :]

    def close(self) -> None:
        self._allocator.shutdown(cancel_futures=True)
        self._slabs.clear()

    def _copies(self, items: Sequence[Item]) -> list[Copy]:
        return [Copy(item, [self._block(block) for block in item.blocks]) for item in items]

    def _block(self, block: int) -> Bytes:
        layout = self._layout
        slab_index, offset = divmod(block, layout.blocks_per_slab)
        if slab_index + NUM_SLABS_AHEAD >= len(self._slabs):
            self._allocate_slabs(slab_index + NUM_SLABS_AHEAD + 1)
        start = offset * layout.block_bytes
        return self._slabs[slab_index].result().data[start : start + layout.block_bytes]

    def _allocate_slabs(self, num_slabs: int) -> None:
        layout = self._layout
        max_slabs = math.ceil(layout.num_blocks / layout.blocks_per_slab)
        for index in range(len(self._slabs), min(num_slabs, max_slabs)):
            num_blocks = min(layout.blocks_per_slab, layout.num_blocks - index * layout.blocks_per_slab)
            self._slabs.append(self._allocator.submit(self._copier.new_buffer, num_blocks * layout.block_bytes))
