"""The KV cache of sliding-window layers, whose memory does not grow with the context.

Layers with the same window share a pool of pages and a page table, apart from those of the full-attention layers. A
page returns to the pool once it has left its request's window.

Between steps a request holds no more of these pages than it has full-attention pages, and at most one window's. The
scheduler counts on that to keep the running requests within the pool. The pool has more pages for the tokens of a step.

To the prefix cache a window is like a recurrent state: a state snapshot holds a copy of its pages.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.cache.pool import Pool
from longstride.kernels.layout import Row
from longstride.kernels.ops.attention import KVCache


class WindowSpec(NamedTuple):
    """One size of sliding window, and the pages that it takes."""

    size: int
    page_size: int  # in positions, of which each rank of a DCP group holds its share

    def lookahead(self, max_drafts: int) -> int:
        """Returns how far past the end of a row a step may write.

        The host may not yet know of the draft tokens that were last accepted, and a draft model writes after the row.
        """
        return 2 * (max_drafts + 1) if max_drafts else 0

    def slot_pages(self, max_drafts: int) -> int:
        """Returns the most pages that one slot holds between steps. Either end of its tokens may lie inside a page."""
        num_positions = self.size + max_drafts + self.lookahead(max_drafts)
        return math.ceil((num_positions + 2 * (self.page_size - 1)) / self.page_size)

    def step_pages(self, max_batch_tokens: int) -> int:
        """Returns the pages that are reserved for the tokens of a step's prefill rows."""
        return math.ceil(max_batch_tokens / self.page_size)

    def snapshot_pages(self) -> int:
        """Returns the pages that a token at the start of a page sees before its own."""
        return math.ceil((self.size - 1) / self.page_size)

    def first_visible_page(self, position: int) -> int:
        return max(position + 1 - self.size, 0) // self.page_size


class PageRun(NamedTuple):
    """Consecutive entries of one slot's page table."""

    slot: int
    first_index: int
    pages: list[int]


@dataclass(slots=True)
class _SlotPages:
    """The pages that one slot holds."""

    max_pages: int  # its page table's length
    first_index: int = 0  # in its page table
    pages: deque[int] = field(default_factory=deque)

    @property
    def end_index(self) -> int:
        return self.first_index + len(self.pages)


class WindowAllocator:
    """Gives each row the pages that it reads and writes."""

    def __init__(self, spec: WindowSpec, num_pages: int, num_slots: int, table_width: int, max_drafts: int) -> None:
        self.pool = Pool(num_pages)
        self._spec = spec
        self._table_width = table_width
        self._max_decode_length = 1 + max_drafts
        self._lookahead = spec.lookahead(max_drafts)
        self._slots = [_SlotPages(table_width) for _ in range(num_slots)]
        self._long_rows: list[Row] = []  # of the latest step; only their slots may hold more than a window

    def resize(self, slot: int, num_pages: int) -> None:
        """Keeps a slot's page table as short as that of the full-attention layers. At 0 its request has left."""
        held = self._slots[slot]
        num_freed = min(held.end_index - num_pages, len(held.pages))
        self.pool.free([held.pages.pop() for _ in range(num_freed)])
        held.max_pages = num_pages or self._table_width

    def start(self, slot: int, position: int) -> PageRun:
        """Gives a slot's new request the pages that it sees before `position`, where a page begins."""
        self._trim_long_rows()
        held = self._slots[slot]
        self._free_all(held, self._spec.first_visible_page(position))
        return self._extend(slot, position // self._spec.page_size)

    def allocate(self, rows: Sequence[Row]) -> list[PageRun]:
        """Returns the page table entries that a step of these rows adds."""
        self._trim_long_rows()
        page_size = self._spec.page_size
        runs = []
        for row in rows:
            held = self._slots[row.slot]
            if row.length > self._max_decode_length:
                self._long_rows.append(row)

            end = row.position + row.length + self._lookahead
            end_index = min(-(-end // page_size), held.max_pages)
            first_index = self._spec.first_visible_page(row.position)
            if first_index < held.first_index:  # the slot goes back, so it has begun again
                self._free_all(held, first_index)
            if end_index > held.end_index:
                self._free_before(held, first_index)
                runs.append(self._extend(row.slot, end_index))
        return runs

    def pages_before(self, slot: int, position: int) -> list[int]:
        """Returns the pages of a state snapshot at `position`, where both a page and the slot's latest row end."""
        held = self._slots[slot]
        start = self._spec.first_visible_page(position) - held.first_index
        end = position // self._spec.page_size - held.first_index
        return list(held.pages)[start:end]

    def _trim_long_rows(self) -> None:
        for row in self._long_rows:
            next_position = row.position + row.length - row.num_drafts
            self._free_before(self._slots[row.slot], self._spec.first_visible_page(next_position))
        self._long_rows.clear()

    def _free_before(self, held: _SlotPages, index: int) -> None:
        num_freed = min(index - held.first_index, len(held.pages))
        self.pool.free([held.pages.popleft() for _ in range(num_freed)])
        held.first_index = max(held.first_index, index)

    def _free_all(self, held: _SlotPages, first_index: int) -> None:
        self._free_before(held, held.end_index)
        held.first_index = first_index

    def _extend(self, slot: int, end_index: int) -> PageRun:
        held = self._slots[slot]
        run = PageRun(slot, held.end_index, self.pool.allocate(end_index - held.end_index))
        held.pages += run.pages
        return run


class WindowCache:
    """The tensors of the layers that have one size of window."""

    def __init__(self, spec: WindowSpec, num_pages: int, num_snapshots: int, page_table: Tensor) -> None:
        self.spec = spec
        self.num_pages = num_pages
        self.page_table = page_table
        self.copied_pages = page_table.new_zeros(max(1, spec.snapshot_pages()))  # the host lists them before a copy
        self.snapshots: list[Tensor] = []  # [snapshots, pages, words], for each of `_pages`
        self._num_snapshots = num_snapshots
        self._pages: list[Tensor] = []  # each layer's keys and its values, as [pages, words]

    def add_layer(self, kv_cache: KVCache) -> None:
        if self.spec.snapshot_pages() == 0:
            return
        for tensor in (kv_cache.keys, kv_cache.values):
            pages = tensor.flatten(1).view(torch.int64)
            self._pages.append(pages)
            self.snapshots.append(pages.new_empty(self._num_snapshots, self.spec.snapshot_pages(), pages.shape[1]))

    def save(self, snapshot: int, depth: int) -> None:
        """Copies `copied_pages` into the snapshot of a prefix that has `depth` pages."""
        num_pages = min(depth, self.spec.snapshot_pages())
        indices = self.copied_pages[:num_pages]
        for pages, snapshots in zip(self._pages, self.snapshots, strict=True):
            target = snapshots[snapshot, :num_pages]
            if pages.is_cpu:  # torch would wake threads of its own, which then compete with the step's
                pages.numpy().take(indices.numpy(), axis=0, out=target.numpy(), mode="clip")
            else:
                torch.index_select(pages, 0, indices, out=target)

    def restore(self, snapshot: int, depth: int) -> None:
        num_pages = min(depth, self.spec.snapshot_pages())
        indices = self.copied_pages[:num_pages]
        for pages, snapshots in zip(self._pages, self.snapshots, strict=True):
            source = snapshots[snapshot, :num_pages]
            if pages.is_cpu:
                pages.numpy()[indices.numpy()] = source.numpy()
            else:
                pages[indices] = source
