"""The tree of cached prefixes, with one node for each page. It hands out page and snapshot numbers, not tensors."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from longstride.cache.keys import snapshot_key
from longstride.cache.pool import Pool


@dataclass(eq=False, slots=True)
class Node:
    """One full page of a prefix."""

    siblings: dict[bytes, "Node"]  # its parent's children, itself among them
    key: bytes  # from `cache.keys`
    page: int
    depth: int  # the pages of the prefix that it ends
    is_stale: bool = False  # no prompt can match it any more
    children: dict[bytes, "Node"] = field(default_factory=dict)
    lock_count: int = 1  # the running requests that use it
    snapshot: int | None = None  # a hybrid model's recurrent state at the end of the page


class TreeListener(Protocol):
    """Is told which prefixes stop matching."""

    def removed(self, node: Node) -> None:
        """It may be called again for the same node."""

    def cleared(self) -> None: ...


class PrefixTree(Pool):
    """A pool of pages in which unlocked pages keep their contents, until they are the least recently used and needed.

    A request locks a whole path from the root and unlocks it leaf first, so the next node to evict is always a leaf.
    """

    def __init__(self, num_pages: int, num_snapshots: int, max_evictable: int) -> None:
        super().__init__(num_pages)
        # Both are sets, with the least recently used node first.
        self.evictable: OrderedDict[Node, None] = OrderedDict()
        self.with_snapshot: OrderedDict[Node, None] = OrderedDict()
        # The ends of those two that an `Offloader` has not yet copied to the host cache.
        self.unsaved: OrderedDict[Node, None] = OrderedDict()
        self.unsaved_snapshots: OrderedDict[Node, None] = OrderedDict()
        self.evicted_keys: list[bytes] | None = None  # of pages and snapshots, if an `Offloader` asks for them
        self.listener: TreeListener | None = None

        self._max_evictable = max_evictable
        self._snapshots = Pool(num_snapshots)
        self._roots: dict[bytes, Node] = {}

    @property
    def available(self) -> int:
        return super().available + len(self.evictable)

    @property
    def num_expendable_pages(self) -> int:
        """How many pages can be taken before an unsaved one is evicted."""
        num_spare = min(super().available, self._max_evictable - len(self.evictable))
        return num_spare + len(self.evictable) - len(self.unsaved)

    @property
    def num_expendable_snapshots(self) -> int:
        return self._snapshots.available + len(self.with_snapshot) - len(self.unsaved_snapshots)

    def allocate(self, count: int) -> list[int]:
        self._evict(count - super().available)
        return super().allocate(count)

    def match(self, keys: Iterable[bytes]) -> list[Node]:
        """Returns the path of the longest cached prefix."""
        path = []
        children = self._roots
        for key in keys:
            node = children.get(key)
            if node is None:
                break
            path.append(node)
            children = node.children
        return path

    def lock(self, path: Sequence[Node]) -> None:
        for node in path:
            node.lock_count += 1
            self.evictable.pop(node, None)
            self.unsaved.pop(node, None)

    def unlock(self, path: Sequence[Node]) -> None:
        for node in reversed(path):
            node.lock_count -= 1
            if node.lock_count == 0:
                self.evictable[node] = None
                self.unsaved[node] = None
        self._evict(len(self.evictable) - self._max_evictable)

    def extend(self, path: list[Node], key: bytes, page: int) -> int:
        """Adds a page to a locked path, and returns the one to use. If the tree has the key, `page` is freed."""
        children = path[-1].children if path else self._roots
        node = children.get(key)
        if node:
            self.lock([node])
            self.free([page])
        else:
            node = Node(children, key, page, depth=len(path) + 1, is_stale=bool(path) and path[-1].is_stale)
            children[key] = node
        path.append(node)
        return node.page

    def allocate_snapshot(self) -> int | None:
        """Returns a free state snapshot, or else the least recently used one. Returns None if loads hold them all."""
        if not self._snapshots.available:
            if not self.with_snapshot:
                return None
            least_recent = next(iter(self.with_snapshot))
            self.free_snapshot(least_recent)
        [snapshot] = self._snapshots.allocate(1)
        return snapshot

    def attach_snapshot(self, node: Node | None, snapshot: int) -> None:
        """Gives a node an allocated snapshot. It is freed if there is no node, or the node has one."""
        if node is None or node.snapshot is not None:
            self._snapshots.free([snapshot])
            return
        node.snapshot = snapshot
        self.with_snapshot[node] = None
        self.unsaved_snapshots[node] = None

    def touch_snapshot(self, node: Node) -> None:
        """Makes a node's state snapshot the most recently used."""
        self.with_snapshot.move_to_end(node)
        self.unsaved_snapshots[node] = None
        self.unsaved_snapshots.move_to_end(node)

    def free_snapshot(self, node: Node) -> None:
        if node.snapshot is not None:
            self._snapshots.free([node.snapshot])
            node.snapshot = None
            del self.with_snapshot[node]
            self.unsaved_snapshots.pop(node, None)
            if self.evicted_keys is not None:
                self.evicted_keys.append(snapshot_key(node.key))

    def discard(self, first_key: bytes) -> None:
        """Stops the prefixes that begin with this page from matching. Their nodes are evicted as usual."""
        node = self._roots.pop(first_key, None)
        if node:
            node.siblings = {first_key: node}
            self._mark_stale([node])

    def clear(self) -> None:
        """Stops every prefix from matching. Locked nodes stay with their requests."""
        if self.listener:
            self.listener.cleared()
        self._evict(len(self.evictable))
        for node in list(self.with_snapshot):
            self.free_snapshot(node)
        self._mark_stale(self._roots.values())
        self._roots = {}

    def _evict(self, count: int) -> None:
        for _ in range(count):
            node, _ = self.evictable.popitem(last=False)
            del node.siblings[node.key]
            node.is_stale = True
            self.unsaved.pop(node, None)
            self.free_snapshot(node)
            self.free([node.page])
            if self.evicted_keys is not None:
                self.evicted_keys.append(node.key)
            if self.listener:
                self.listener.removed(node)

    def _mark_stale(self, roots: Iterable[Node]) -> None:
        nodes = list(roots)
        while nodes:
            node = nodes.pop()
            node.is_stale = True
            nodes += node.children.values()
            if self.listener:
                self.listener.removed(node)
