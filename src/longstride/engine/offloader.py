"""Decides what is copied between the prefix tree, the host cache and the disk cache.

- The pages and state snapshots that are next to be evicted are *saved* to the host cache ahead of time.
- A prefix is *written* to disk when its request frees it.
- A waiting request's prefix is *loaded* into the tree, where the request then finds it like any other.

No step waits for a copy, and a copy out of the device locks nothing. If its source is evicted before it is known to
have ended, the copy is dropped. A write then takes the item from the host cache, for as long as that has it.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, islice

from longstride.cache.keys import snapshot_key
from longstride.cache.offload import commands
from longstride.cache.offload.commands import Item
from longstride.cache.offload.host_cache import HostIndex
from longstride.cache.prefix_tree import Node, PrefixTree
from longstride.engine.capacity import Capacity
from longstride.engine.protocol import Stats
from longstride.engine.transfers import Transfers

RESERVE_FRACTION = 4  # at most one part in this many of the host cache repeats what the device still has
MAX_RESERVE_SNAPSHOTS = 8
SAVES_PER_RESERVE = 8  # the reserve is refilled in this many parts
MAX_PENDING_WRITES = 256  # while a slow disk is this many prefixes behind, further ones are not written
WAIT_SECONDS = 0.005  # for a transfer, when no step can run; new requests are taken between two waits


@dataclass(eq=False, slots=True, kw_only=True)
class Load:
    """A prefix on its way to the device. It holds its pages and its snapshot until it ends."""

    path: list[Node]  # the part that the tree had, which is locked
    pages: list[Item]  # the rest
    snapshot: Item | None
    keys: set[bytes]  # of those pages and that snapshot
    reads_disk: bool
    is_stale: bool = False  # the cache has been flushed since it began
    is_done: bool = False


class Offloader:
    """Keeps the books of the host and disk caches on rank 0. Only the methods that say so reach the other ranks."""

    def __init__(self, tree: PrefixTree, capacity: Capacity, transfers: Transfers, stats: Stats) -> None:
        self._tree = tree
        self._evicted_keys: list[bytes] = []
        tree.evicted_keys = self._evicted_keys
        self._transfers = transfers
        self._stats = stats
        self._has_snapshots = capacity.num_snapshots > 0
        self._has_page_bytes = transfers.plan.has_page_bytes
        self._min_pages = transfers.plan.min_pages
        self._disk = transfers.worker.disk

        # A reserve of pages and snapshots is kept saved, so that evicting them loses nothing and waits for nothing.
        layout = transfers.plan.host
        self._host = HostIndex(layout, transfers.plan.has_free_memory) if layout else None
        self._blocks_per_snapshot = layout.blocks_per_snapshot if layout else 0
        reserve_blocks = layout.num_blocks // RESERVE_FRACTION if layout else 0
        self._reserve_pages = max(1, min(reserve_blocks, capacity.max_model_len // capacity.page_size))
        reserve_snapshots = reserve_blocks // max(1, self._blocks_per_snapshot)
        self._reserve_snapshots = max(1, min(reserve_snapshots, MAX_RESERVE_SNAPSHOTS))
        self._num_wanted_pages = 0  # by a request that needs more than the reserve

        # The transfers that have not ended on all ranks, by number.
        self._numbers = count()
        self._saves: dict[int, list[Item]] = {}
        self._writes: set[int] = set()
        self._loads: dict[int, Load] = {}
        self._saving: dict[bytes, int] = {}  # by key, the save that is filling its blocks

        self._before_launch: list[commands.Command] = [commands.Reset()]  # an earlier offloader may have left transfers
        self._after_launch: list[commands.Command] = []
        self._freed_paths: dict[Node, list[Node]] = {}  # by their last node, the prefixes to write

    @property
    def is_loading(self) -> bool:
        return bool(self._loads)

    @property
    def host_bytes(self) -> int:
        """What the host cache holds on this rank."""
        return self._host.num_used_bytes if self._host else 0

    @property
    def disk_bytes(self) -> int:
        return self._disk.files.num_bytes if self._disk else 0

    # While a batch is scheduled.

    def find(self, keys: Sequence[bytes], path: list[Node], num_reusable: int) -> int:
        """Returns after how many pages a request could start after a load, or `num_reusable` if none is worthwhile.

        `path` is the part of `keys` that the tree has, of which the request could use `num_reusable` pages now.
        """
        depth = min(len(path), len(keys)) if self._has_page_bytes else len(keys)
        while depth < len(keys) and self._has(keys[depth]):
            depth += 1
        if self._has_snapshots:
            while depth > num_reusable and not self._has(snapshot_key(keys[depth - 1])):
                depth -= 1
        return depth if depth >= num_reusable + self._min_pages else num_reusable

    def can_evict(self, num_pages: int, path: list[Node]) -> bool:
        """Returns whether that many pages beside `path` can be allocated with no loss. If not, saves will follow."""
        tree = self._tree
        if self._host is None or not (tree.unsaved or self._saving):
            return True
        num_needed = num_pages + sum(node.lock_count == 0 and node not in tree.unsaved for node in path)
        if tree.unsaved and num_needed > tree.num_expendable_pages:
            self._num_wanted_pages = max(self._num_wanted_pages, num_needed)
            return False
        return not self._is_saving_oldest(num_needed)

    def find_load(self, keys: Sequence[bytes], path: list[Node]) -> Load | None:
        """Returns a load that is bringing the next part of a prefix that `find` has found."""
        lacks_pages = len(path) < len(keys) and self._has_page_bytes
        next_key = keys[len(path)] if lacks_pages else snapshot_key(keys[-1])
        return next((load for load in self._loads.values() if next_key in load.keys), None)

    def load(self, keys: Sequence[bytes], path: list[Node]) -> Load:
        """Begins to load a prefix that `find` has found. If other loads hold all snapshots, it returns the oldest."""
        tree = self._tree
        missing_keys = list(keys[len(path) :])
        state_key = snapshot_key(keys[-1])

        snapshot = None
        if self._has_snapshots:
            index = tree.allocate_snapshot()
            if index is None:
                return next(iter(self._loads.values()))
            snapshot = Item(state_key, True, index, self._host_blocks(state_key))

        path = path[: len(keys)]
        tree.lock(path)
        indices = tree.allocate(len(missing_keys))
        pages = [
            Item(key, False, index, self._host_blocks(key)) for key, index in zip(missing_keys, indices, strict=True)
        ]

        items = pages.copy() if self._has_page_bytes else []
        if snapshot:
            items.append(snapshot)
        number = next(self._numbers)
        from_host = [item for item in items if item.blocks]
        from_disk = [item for item in items if not item.blocks]
        self._after_launch.append(commands.Load(number, from_host, from_disk))
        load = Load(
            path=path, pages=pages, snapshot=snapshot, keys={item.key for item in items}, reads_disk=bool(from_disk)
        )
        self._loads[number] = load
        return load

    def keep(self, path: list[Node]) -> None:
        """Has a prefix written to disk. In a hybrid model its last page has a state snapshot."""
        if self._disk and len(path) >= self._min_pages:
            self._freed_paths[path[-1]] = path

    def discard(self, keys: Sequence[bytes]) -> None:
        """Drops these pages, and the state snapshots at their ends."""
        self._drop([*keys, *map(snapshot_key, keys)])

    def clear(self) -> None:
        for load in self._loads.values():
            load.is_stale = True
        self._saving.clear()
        if self._host:
            self._host.clear()
        if self._disk:
            self._before_launch.append(commands.Delete(None))

    # Around a launch. These reach the other ranks.

    def poll(self) -> None:
        """Takes the results of the transfers that have ended."""
        self.prepare_launch()
        if not (self._saves or self._writes or self._loads):
            return
        for number, failed_keys in self._transfers.poll().items():
            if number in self._saves:
                self._finish_save(number, failed_keys)
            elif number in self._loads:
                self._finish_load(self._loads.pop(number), failed_keys)
            else:
                self._writes.remove(number)
        self.prepare_launch()

    def prepare_launch(self) -> None:
        """Stops copies from reading what has been evicted. It must precede anything that overwrites that."""
        if self._evicted_keys:
            self._cancel_copies(self._evicted_keys.copy())
            self._evicted_keys.clear()
        self._send(self._before_launch)

    def start_transfers(self) -> None:
        """Starts the copies that are due. Every scheduled batch must have been launched."""
        self.prepare_launch()
        if self._host:
            self._plan_save(self._host)
        if self._freed_paths:
            self._plan_writes()
        self._send(self._after_launch)

    def wait(self) -> None:
        """Waits a moment for the oldest transfer that may be keeping a request from its start."""
        number = min([*self._saves, *self._loads], default=None)
        if number is not None:
            self._transfers.wait(number, WAIT_SECONDS)

    def finish_writes(self, max_seconds: float) -> None:
        deadline = time.monotonic() + max_seconds
        self.prepare_launch()
        self._plan_writes()
        self._send(self._after_launch)
        while self._writes and time.monotonic() < deadline:
            self._transfers.wait(min(self._writes), WAIT_SECONDS)
            self.poll()

    def _send(self, queue: list[commands.Command]) -> None:
        for command in queue:
            self._transfers.send(command)
        queue.clear()

    # Loads.

    def _has(self, key: bytes) -> bool:
        return bool(self._host_blocks(key)) or (self._disk is not None and key in self._disk)

    def _host_blocks(self, key: bytes) -> Sequence[int]:
        if self._host is None or key in self._saving:
            return ()
        return self._host.entries.get(key, ())

    def _finish_load(self, load: Load, failed_keys: set[bytes]) -> None:
        """Adds the pages before the first that failed to the tree, as its most recently used."""
        tree = self._tree
        path = load.path
        is_whole = not load.is_stale
        for page in load.pages:
            is_whole = is_whole and page.key not in failed_keys
            if is_whole:
                tree.extend(path, page.key, page.index)
            else:
                tree.free([page.index])

        if load.snapshot:
            is_whole = is_whole and load.snapshot.key not in failed_keys
            tree.attach_snapshot(path[-1] if is_whole else None, load.snapshot.index)
        tree.unlock(path)
        load.is_done = True

        if failed_keys:
            self._stats.num_failed_loads += 1
            self._drop(list(failed_keys))  # on all ranks, so that the next write replaces them

    # Saves and writes.

    def _plan_save(self, host: HostIndex) -> None:
        """Refills the reserve. What the host cache has already only becomes its most recently used."""
        tree = self._tree
        pages = self._take_unsaved_pages()
        items = []
        for node in pages:
            if node in tree.unsaved_snapshots:
                del tree.unsaved_snapshots[node]
                items += self._snapshot_items(node)
            items += self._page_items(node)
        while tree.unsaved_snapshots and tree.num_expendable_snapshots < self._reserve_snapshots:
            node, _ = tree.unsaved_snapshots.popitem(last=False)
            items += self._snapshot_items(node)
        if items:
            self._save(host, items)

    def _take_unsaved_pages(self) -> list[Node]:
        tree = self._tree
        num_wanted = max(self._reserve_pages, self._num_wanted_pages)
        self._num_wanted_pages = 0
        num_lacking = num_wanted - tree.num_expendable_pages
        if num_lacking <= 0:
            return []
        num_pages = min(num_lacking + self._reserve_pages // SAVES_PER_RESERVE, len(tree.unsaved))
        return [tree.unsaved.popitem(last=False)[0] for _ in range(num_pages)]

    def _page_items(self, node: Node) -> list[Item]:
        """Returns the node's page, if that holds anything and can be matched."""
        if node.is_stale or not self._has_page_bytes:
            return []
        return [Item(node.key, False, node.page)]

    def _snapshot_items(self, node: Node) -> list[Item]:
        """Returns the node's state snapshot, if it has one that is worth keeping."""
        if node.snapshot is None or node.is_stale or node.depth < self._min_pages:
            return []
        return [Item(snapshot_key(node.key), True, node.snapshot)]

    def _save(self, host: HostIndex, items: list[Item]) -> None:
        host.grow(sum(self._num_blocks(item) for item in items if item.key not in host.entries))
        placed = []
        for item in items:
            if item.key in host.entries:
                host.entries.move_to_end(item.key)
                continue
            blocks = host.add(item.key, self._num_blocks(item))
            if blocks:
                placed.append(Item(item.key, item.is_snapshot, item.index, blocks))

        placed = [item for item in placed if host.entries.get(item.key) is item.blocks]  # later ones may evict them
        if placed:
            number = next(self._numbers)
            self._saves[number] = placed
            self._saving.update((item.key, number) for item in placed)
            self._after_launch.append(commands.Save(number, placed, host.removed_keys.copy()))
            host.removed_keys.clear()

    def _num_blocks(self, item: Item) -> int:
        return self._blocks_per_snapshot if item.is_snapshot else 1

    def _is_saving_oldest(self, num_pages: int) -> bool:
        """Returns whether a save still reads any of the pages that allocating that many would evict."""
        num_evicted = num_pages - (self._tree.available - len(self._tree.evictable))
        if num_evicted <= 0 or not self._saving:
            return False
        oldest = islice(self._tree.evictable, num_evicted)
        return any(node.key in self._saving or snapshot_key(node.key) in self._saving for node in oldest)

    def _finish_save(self, number: int, failed_keys: set[bytes]) -> None:
        assert self._host
        for item in self._saves.pop(number):
            if self._saving.get(item.key) == number:
                del self._saving[item.key]
                if item.key in failed_keys:
                    self._host.remove(item.key)

    def _plan_writes(self) -> None:
        for last, path in self._freed_paths.items():
            if last.is_stale or len(self._writes) >= MAX_PENDING_WRITES:
                continue
            items = []
            for node in path:
                items += self._page_items(node)
                items += self._snapshot_items(node)
            number = next(self._numbers)
            self._writes.add(number)
            self._after_launch.append(commands.Write(number, items))
        self._freed_paths.clear()

    def _cancel_copies(self, keys: list[bytes]) -> None:
        if self._host and self._saving:
            for key in self._saving.keys() & keys:
                del self._saving[key]
                self._host.remove(key)
        if self._writes:
            self._before_launch.append(commands.Evict({key: self._host_blocks(key) for key in keys}))

    def _drop(self, keys: list[bytes]) -> None:
        if self._host:
            for key in keys:
                self._saving.pop(key, None)
                self._host.remove(key)
        if self._disk:
            self._before_launch.append(commands.Delete(keys))
