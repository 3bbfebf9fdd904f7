"""Keeps the page tables of sliding-window layers on the device, and has their pages copied to and from snapshots."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from longstride.cache.window import PageRun, WindowAllocator, WindowCache
from longstride.engine.input_broadcast import InputBroadcast, Operation, Table
from longstride.kernels.layout import Row


class _WindowTables(NamedTuple):
    page_table: Table
    copied_pages: Table


class WindowStager:
    """Chooses the pages of every `WindowCache`. Rank 0 does so for all ranks."""

    def __init__(self, windows: Sequence[WindowCache], broadcast: InputBroadcast, max_drafts: int) -> None:
        self._windows = windows
        self._page_size = windows[0].spec.page_size
        self._broadcast = broadcast
        self._max_drafts = max_drafts
        self._tables = [
            _WindowTables(broadcast.register(window.page_table), broadcast.register(window.copied_pages))
            for window in windows
        ]
        self.reset()

    def reset(self) -> None:
        """Frees every page."""
        self.allocators = []
        for window in self._windows:
            num_slots, table_width = window.page_table.shape
            self.allocators.append(
                WindowAllocator(window.spec, window.num_pages, num_slots, table_width, self._max_drafts)
            )

    def resize(self, page_tables: Mapping[int, Sequence[int]]) -> None:
        """Follows the full-attention layers' page tables that have changed. It frees pages, so it comes first."""
        for allocator in self.allocators:
            for slot, pages in page_tables.items():
                allocator.resize(slot, len(pages))

    def admit(self, slot: int, position: int, snapshot: int | None) -> None:
        """Starts a request at a position. Unless that is 0, a snapshot has the windows before it."""
        for allocator, tables in zip(self.allocators, self._tables, strict=True):
            run = allocator.start(slot, position)
            self._upload_run(tables, run)
            self._list_copied_pages(tables, run.pages)
        if snapshot is not None:
            self._broadcast.launch(Operation.RESTORE_WINDOWS, snapshot, position // self._page_size)

    def stage(self, rows: Sequence[Row]) -> None:
        for allocator, tables in zip(self.allocators, self._tables, strict=True):
            for run in allocator.allocate(rows):
                self._upload_run(tables, run)

    def save(self, row: Row, snapshot: int) -> None:
        """Copies the windows at the end of a row of the latest step into a snapshot."""
        position = row.position + row.length
        for allocator, tables in zip(self.allocators, self._tables, strict=True):
            self._list_copied_pages(tables, allocator.pages_before(row.slot, position))
        self._broadcast.launch(Operation.SAVE_WINDOWS, snapshot, position // self._page_size)

    def _upload_run(self, tables: _WindowTables, run: PageRun) -> None:
        if run.pages:
            self._broadcast.upload_row(tables.page_table, run.slot, np.array(run.pages, np.int32), run.first_index)

    def _list_copied_pages(self, tables: _WindowTables, pages: list[int]) -> None:
        if pages:
            self._broadcast.upload_row(tables.copied_pages, 0, np.array(pages, np.int32))
