"""Gives running requests their pages, shares them through the prefix tree, and places state snapshots.

A request's pages, in order, are its page table (vLLM's `block_table`). The model runner uploads those that change.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from longstride.cache.prefix_tree import Node, PrefixTree
from longstride.engine.capacity import Capacity
from longstride.engine.kv_events.recorder import KVEventRecorder, PublishEvent
from longstride.engine.offloader import Load, Offloader
from longstride.engine.protocol import Stats
from longstride.engine.request import Request
from longstride.engine.transfers import Transfers

# The end of a chat prompt opens the assistant's turn, and a template may word that differently in the next turn.
GENERATION_PROMPT_TOKENS = 8
# A long prompt gets up to this many more state snapshots, where its steps happen to end.
NUM_EXTRA_SNAPSHOTS = 4
MIN_EXTRA_SNAPSHOT_GAP_PAGES = 4


class PrefixHit(NamedTuple):
    """Where a request starts."""

    num_tokens: int
    snapshot: int | None  # a hybrid model's state at that position


@dataclass(slots=True)
class Allocation:
    """What one running request holds."""

    pages: list[int]  # its page table
    path: list[Node]  # its first pages, which it has locked in the prefix tree
    snapshot_positions: list[int]  # where its prefill rows must yet end, so that its state can be saved there


class KVCacheManager:
    """Keeps the pages of running requests. It reads a `Request` and never writes one.

    Pages enter the prefix tree as their row is scheduled, but never the page of a request's newest token. A request
    computes tokens whose pages it shares if it lacks their state or their logits. It then writes the same bits.
    """

    def __init__(
        self,
        capacity: Capacity,
        stats: Stats,
        transfers: Transfers | None = None,
        publish_event: PublishEvent | None = None,
    ) -> None:
        self.tree = PrefixTree(capacity.num_pages, capacity.num_snapshots, capacity.max_cached_pages)
        self.offloader = Offloader(self.tree, capacity, transfers, stats) if transfers else None
        self._events = KVEventRecorder(capacity.page_size, publish_event) if publish_event else None
        self.tree.listener = self._events
        self.allocations: dict[Request, Allocation] = {}
        self._capacity = capacity
        self._page_size = capacity.page_size
        self._has_snapshots = capacity.num_snapshots > 0
        self._changed: dict[Request, Allocation] = {}  # the device does not have their page tables yet
        self._freed_slots: list[int] = []  # the device does not know yet that these are free

    def num_cached_tokens(self, request: Request) -> int:
        """Returns the position at which a request would start now."""
        path = self.tree.match(self._shareable_keys(request))
        return self._num_reusable_pages(request, path) * self._page_size

    def num_restorable_tokens(self, request: Request) -> int:
        """Returns the position at which a request would start after a load from the host or disk cache."""
        path = self.tree.match(self._shareable_keys(request))
        return self._num_restorable_pages(request, path) * self._page_size

    def has_room_for(self, request: Request) -> bool:
        """Returns whether a waiting request could have its pages now."""
        return self._has_room(request, self.tree.match(self._shareable_keys(request)))

    def is_saving_room_for(self, request: Request) -> bool:
        """Returns whether a waiting request would evict pages that are yet to reach the host cache. They soon will."""
        if self.offloader is None:
            return False
        path = self.tree.match(self._shareable_keys(request))
        num_new_pages = self._num_pages(request.num_tokens) - len(path)
        return self._has_room(request, path) and not self.offloader.can_evict(num_new_pages, path)

    def load_prefix(self, request: Request) -> Load | None:
        """Returns the load for which a waiting request should wait, if the host or disk cache has more of its prefix.

        It begins one if none is under way and the request has room.
        """
        if self.offloader is None:
            return None
        path = self.tree.match(self._shareable_keys(request))
        depth = self._num_restorable_pages(request, path)
        if depth == self._num_reusable_pages(request, path):
            return None

        keys = request.page_keys[:depth]
        load = self.offloader.find_load(keys, path)
        if load is None and self._has_room(request, path) and not self.is_saving_room_for(request):
            load = self.offloader.load(keys, path)
        return load

    def is_computing_prefix(self, running: Request, waiting: Request) -> bool:
        """Returns whether the next page that a running request computes is one that a waiting request could share."""
        index = running.num_computed_tokens // self._page_size
        if index >= min(self._num_shareable_pages(running), self._num_shareable_pages(waiting)):
            return False
        return running.page_keys[index] == waiting.page_keys[index]

    def lock_prefix(
        self, request: Request, following: Iterable[Request] = (), unwritten_snapshots: Container[int] = ()
    ) -> PrefixHit | None:
        """Gives a request its cached prefix. Returns None if it must wait for pages, or for an unwritten snapshot.

        A state snapshot is planned wherever one of the `following` requests' prompts branches off from its own.
        """
        path = self.tree.match(self._shareable_keys(request))
        num_reused = self._num_reusable_pages(request, path)
        snapshot = path[num_reused - 1].snapshot if num_reused else None
        if snapshot is not None and snapshot in unwritten_snapshots:
            return None
        if not self._has_room(request, path):
            return None

        self.tree.lock(path)
        if self._events:
            self._events.announce(request, path)
        if snapshot is not None:
            self.tree.touch_snapshot(path[num_reused - 1])
        snapshot_positions = []
        if self._has_snapshots:
            snapshot_positions = self._plan_snapshots(request, following, path, num_reused)

        allocation = Allocation([node.page for node in path], path, snapshot_positions)
        self.allocations[request] = allocation
        self._changed[request] = allocation
        return PrefixHit(num_reused * self._page_size, snapshot)

    def allocate(self, request: Request, num_tokens: int) -> bool:
        """Gives a request pages for that many tokens. Returns False, and changes nothing, if they cannot be had."""
        if num_tokens > self._capacity.max_model_len:
            return False
        allocation = self.allocations[request]
        if num_tokens <= len(allocation.pages) * self._page_size:
            return True

        num_needed = self._num_pages(num_tokens) - len(allocation.pages)
        if num_needed > self.tree.available or not self._has_window_pages(request, num_tokens):
            return False
        allocation.pages += self.tree.allocate(num_needed)
        self._changed[request] = allocation
        return True

    def cache_computed_tokens(self, request: Request) -> int | None:
        """Shares the pages that a request's new row completes. Returns the snapshot for its state, if one is due."""
        end = request.num_computed_tokens
        is_shareable = end <= request.prompt_length or self._capacity.decode_kv_reusable
        if not is_shareable or not self._capacity.prefix_caching:
            return None

        allocation = self.allocations[request]
        if len(allocation.path) < end // self._page_size:
            self._share_pages(request, allocation)
        if self._has_snapshots:
            return self._take_snapshot(request, allocation)
        return None

    def snapshot_positions(self, request: Request) -> list[int]:
        """Returns where a request's prefill rows must yet end, in order."""
        return self.allocations[request].snapshot_positions

    def move_snapshot(self, request: Request, old_position: int | None, new_position: int) -> None:
        """Frees the state snapshot at one position of a request, and plans a single one at another."""
        allocation = self.allocations[request]
        allocation.snapshot_positions = [new_position]
        if old_position is None:
            return
        depth = old_position // self._page_size
        if depth <= len(allocation.path):
            self.tree.free_snapshot(allocation.path[depth - 1])

    def take_changed_page_tables(self) -> dict[int, list[int]]:
        """Returns, by slot, the page tables that have changed since the last call."""
        page_tables: dict[int, list[int]] = {slot: [] for slot in self._freed_slots}
        for request, allocation in self._changed.items():
            page_tables[request.slot] = allocation.pages.copy()
        self._changed.clear()
        self._freed_slots.clear()
        return page_tables

    def free(self, request: Request) -> None:
        """Frees all that a request holds. What it has computed stays in the prefix cache."""
        allocation = self.allocations.pop(request)
        self._share_pages(request, allocation)
        self._changed.pop(request, None)
        self._freed_slots.append(request.slot)

        path = allocation.path
        depth = self._deepest_start(path)
        if self._has_snapshots and depth:
            self.tree.touch_snapshot(path[depth - 1])  # the next turn starts here
        has_prefilled = request.num_computed_tokens + self._page_size >= request.prompt_length
        if self.offloader and has_prefilled:
            self.offloader.keep(path[:depth])
        self.tree.unlock(path)
        self.tree.free(allocation.pages[len(path) :])

    def free_draft_pages(self) -> int:
        """Frees the pages that only draft tokens had a use for, and returns their number."""
        num_freed = 0
        for request, allocation in self.allocations.items():
            num_kept = self._num_pages(request.max_num_tokens)
            spare = allocation.pages[num_kept:]
            if spare:
                del allocation.pages[num_kept:]
                self.tree.free(spare)
                self._changed[request] = allocation
                num_freed += len(spare)
        return num_freed

    def discard_prefix(self, request: Request) -> None:
        """Keeps later requests from all that a freed request may have read or written."""
        keys = self._shareable_keys(request)
        if keys:
            self.tree.discard(keys[0])
        if keys and self.offloader:
            self.offloader.discard(keys)

    def clear(self) -> None:
        """Forgets every cached prefix, on the device, on the host and on disk. Running requests keep their pages."""
        self.tree.clear()
        if self.offloader:
            self.offloader.clear()

    def window_usage(self) -> float:
        """Returns the fraction of the sliding windows that running requests hold. Any thread may call it."""
        pool_size = self._capacity.num_windows * self._capacity.window_pages
        if pool_size == 0:
            return 0.0
        return self._num_window_pages(list(self.allocations.values())) / pool_size

    def _has_room(self, request: Request, path: list[Node]) -> bool:
        num_locked_by_others = sum(node.lock_count > 0 for node in path)
        has_pages = self._num_pages(request.num_tokens) - num_locked_by_others <= self.tree.available
        return has_pages and self._has_window_pages(request, request.num_tokens)

    def _has_window_pages(self, request: Request, num_tokens: int) -> bool:
        """Returns whether the sliding-window layers' pool suffices if one request has that many tokens."""
        num_windows = self._capacity.num_windows
        window_pages = self._capacity.window_pages
        if num_windows == 0 or len(self.allocations) < num_windows:
            return True

        others = (allocation for other, allocation in self.allocations.items() if other is not request)
        num_needed = min(self._num_pages(num_tokens), window_pages)
        return num_needed + self._num_window_pages(others) <= num_windows * window_pages

    def _num_window_pages(self, allocations: Iterable[Allocation]) -> int:
        return sum(min(len(allocation.pages), self._capacity.window_pages) for allocation in allocations)

    def _plan_snapshots(
        self, request: Request, following: Iterable[Request], path: list[Node], num_reused: int
    ) -> list[int]:
        """Returns where the prompt leaves the tree, where the following prompts leave it, and where it ends."""
        last_depth = (request.prompt_length - GENERATION_PROMPT_TOKENS) // self._page_size
        depths = {last_depth, min(len(path), last_depth)}
        for other in following:
            num_common = self._num_common_pages(request, other)
            depths.add(min(num_common, last_depth))

        positions = []
        for depth in sorted(depths):
            if depth <= num_reused:
                continue
            if depth > len(path) or path[depth - 1].snapshot is None:
                positions.append(depth * self._page_size)
        return positions

    def _num_common_pages(self, request: Request, other: Request) -> int:
        """Compares tokens, since a request that still waits has no keys."""
        if request.cache_salt != other.cache_salt or request.lora_digest != other.lora_digest:
            return 0

        num_pages = min(self._num_shareable_pages(request), self._num_shareable_pages(other))
        end = num_pages * self._page_size
        differs = np.not_equal(request.tokens[:end], other.tokens[:end])
        if not differs.any():
            return num_pages
        return int(differs.argmax()) // self._page_size

    def _take_snapshot(self, request: Request, allocation: Allocation) -> int | None:
        end = request.num_computed_tokens
        is_planned = allocation.snapshot_positions[:1] == [end]
        if is_planned:
            del allocation.snapshot_positions[0]

        path = allocation.path
        depth, offset = divmod(end, self._page_size)
        if offset or depth > len(path) or path[depth - 1].snapshot is not None:
            return None

        gap = depth - self._deepest_start(path[:depth])
        is_far_from_last = (
            gap >= MIN_EXTRA_SNAPSHOT_GAP_PAGES and gap * self._page_size * NUM_EXTRA_SNAPSHOTS >= request.prompt_length
        )
        if not is_planned and not (allocation.snapshot_positions and is_far_from_last):
            return None

        snapshot = self.tree.allocate_snapshot()
        if snapshot is not None:
            self.tree.attach_snapshot(path[depth - 1], snapshot)
        return snapshot

    def _share_pages(self, request: Request, allocation: Allocation) -> None:
        """Moves a request's computed pages into the tree. Where the tree has the same page, the request takes that."""
        num_pages = min(request.num_computed_tokens // self._page_size, self._num_shareable_pages(request))
        for index in range(len(allocation.path), num_pages):
            page = self.tree.extend(allocation.path, request.page_keys[index], allocation.pages[index])
            if page != allocation.pages[index]:
                allocation.pages[index] = page
                self._changed[request] = allocation
        if self._events:
            self._events.announce(request, allocation.path)

    def _num_shareable_pages(self, request: Request) -> int:
        if request.is_isolated or not self._capacity.prefix_caching:
            return 0
        if self._capacity.decode_kv_reusable:
            return request.num_full_pages(self._page_size)
        return (request.prompt_length - 1) // self._page_size

    def _shareable_keys(self, request: Request) -> list[bytes]:
        return request.page_keys[: self._num_shareable_pages(request)]

    def _num_reusable_pages(self, request: Request, path: list[Node]) -> int:
        return self._deepest_start(path[: request.first_needed_position // self._page_size])

    def _num_restorable_pages(self, request: Request, path: list[Node]) -> int:
        num_reusable = self._num_reusable_pages(request, path)
        if self.offloader is None:
            return num_reusable
        keys = self._shareable_keys(request)[: request.first_needed_position // self._page_size]
        return self.offloader.find(keys, path, num_reusable)

    def _deepest_start(self, path: list[Node]) -> int:
        """Returns after how many of these pages a request can start. A hybrid model needs a state snapshot there."""
        depth = len(path)
        if self._has_snapshots:
            while depth and path[depth - 1].snapshot is None:
                depth -= 1
        return depth

    def _num_pages(self, num_tokens: int) -> int:
        return -(-num_tokens // self._page_size)
