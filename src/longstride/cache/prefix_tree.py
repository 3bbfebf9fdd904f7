"""The tree of cached prefixes. It hands out page and checkpoint numbers, and knows no tensors."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from longstride.cache.pool import Pool


@dataclass(eq=False, slots=True)
class Node:
    """One full page. Its key comes from `cache.keys`, and a *checkpoint* is the recurrent state after them."""

    siblings: dict[bytes, "Node"]
    key: bytes
    page: int
    children: dict[bytes, "Node"] = field(default_factory=dict)
    users: int = 1
    checkpoint: int | None = None


class PrefixTree(Pool):
    """A pool of pages in which those that no request holds keep their contents, until they are the oldest and needed.

    A request holds a whole path from the root and lets go of it leaf first, so the oldest idle node is always a leaf.
    """

    def __init__(self, pages: int, checkpoints: int, most_idle: int) -> None:
        super().__init__(pages)
        self._most_idle = most_idle
        self.idle: OrderedDict[Node, None] = OrderedDict()
        self.saved: OrderedDict[Node, None] = OrderedDict()  # those with a checkpoint
        self._checkpoints = Pool(checkpoints)
        self._roots: dict[bytes, Node] = {}

    @property
    def available(self) -> int:
        return super().available + len(self.idle)

    def allocate(self, count: int) -> list[int]:
        self._evict(count - super().available)
        return super().allocate(count)

    def match(self, keys: Iterable[bytes]) -> list[Node]:
        path, level = [], self._roots
        for key in keys:
            if key not in level:
                break
            path.append(level[key])
            level = level[key].children
        return path

    def hold(self, path: Sequence[Node]) -> None:
        for node in path:
            node.users += 1
            self.idle.pop(node, None)

    def release(self, path: Sequence[Node]) -> None:
        for node in reversed(path):
            node.users -= 1
            if not node.users:
                self.idle[node] = None
        self._evict(len(self.idle) - self._most_idle)

    def extend(self, path: list[Node], key: bytes, page: int) -> int:
        """Adds a page to a held path, and returns the one to use. If the tree has a twin, `page` is given back."""
        level = path[-1].children if path else self._roots
        if key in level:
            self.hold([level[key]])
            self.free([page])
        else:
            level[key] = Node(level, key, page)
        path.append(level[key])
        return level[key].page

    def save(self, node: Node) -> int:
        """Gives a node a checkpoint, if need be the least recently used one."""
        if not self._checkpoints.available:
            self.unsave(next(iter(self.saved)))
        [node.checkpoint] = self._checkpoints.allocate(1)
        self.saved[node] = None
        return node.checkpoint

    def unsave(self, node: Node) -> None:
        if node.checkpoint is not None:
            self._checkpoints.free([node.checkpoint])
            node.checkpoint = None
            del self.saved[node]

    def discard(self, first_key: bytes) -> None:
        """Nothing matches the prefixes that begin with this page any more. Their nodes are evicted as usual."""
        node = self._roots.pop(first_key, None)
        if node:
            node.siblings = {first_key: node}

    def clear(self) -> None:
        """Nodes that are held stay with their requests, but nothing matches them any more."""
        self._evict(len(self.idle))
        for node in list(self.saved):
            self.unsave(node)
        self._roots = {}

    def _evict(self, count: int) -> None:
        for _ in range(count):
            node, _ = self.idle.popitem(last=False)
            del node.siblings[node.key]
            self.unsave(node)
            self.free([node.page])
