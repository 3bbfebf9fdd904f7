"""What a request takes from the prefix tree and leaves in it, and where a hybrid model's states are saved."""

from collections.abc import Iterable
from itertools import takewhile

from longstride.cache.keys import page_keys, root_key
from longstride.cache.prefix_tree import Node, PrefixTree
from longstride.engine.batch import Batch
from longstride.engine.capacity import Capacity
from longstride.engine.request import Request

TAIL = 8  # the end of a chat prompt opens the answer, and a template may word that differently in the next turn
SHARES = 4  # a long prompt gets up to this many more checkpoints, where its steps happen to end


class KVCacheManager:
    """Pages enter the tree as their row is scheduled. They are never the page of a request's newest token.

    A request computes tokens whose pages it shares if it lacks their state or logits. It then writes the same bits.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.tree = PrefixTree(capacity.num_pages, capacity.num_snapshots, capacity.max_cached_pages)
        self._size = capacity.page_size
        self._on, self._hybrid, self._answers = (
            capacity.prefix_caching,
            capacity.num_snapshots > 0,
            capacity.decode_kv_reusable,
        )

    def attach(self, request: Request, following: Iterable[Request], slot: int, batch: Batch) -> bool:
        """Starts a request from what is cached. False if it must wait for pages, or for a state from this step."""
        path = self.tree.match(keys := self._keys(request))
        start = self._deepest(path[: request.next_output // self._size])
        checkpoint = path[start - 1].checkpoint if start else None
        needed = -(-request.length // self._size) - sum(node.users > 0 for node in path)
        if needed > self.tree.available or checkpoint in batch.saved:
            return False
        self.tree.hold(path)
        request.path, request.pages, request.computed = path, [node.page for node in path], start * self._size
        batch.grown[request] = None
        if checkpoint is not None:
            batch.restored[slot] = checkpoint
            self.tree.saved.move_to_end(path[start - 1])
        if self._hybrid:
            # Where it leaves the tree, where the prompts behind it leave it, and where it ends.
            forks = [len(path), *(_shared(keys, self._keys(other)) for other in following)]
            end = (request.prompt_length - TAIL) // self._size
            pages = {min(page, end) for page in (*forks, end)}
            wanted = [
                page for page in pages if page > start and (page > len(path) or path[page - 1].checkpoint is None)
            ]
            request.cuts = sorted(page * self._size for page in wanted)
        return True

    def advance(self, request: Request, batch: Batch) -> None:
        """Adds the pages that a request's row completes, and its state if the row ends at a cut."""
        path, end = request.path, request.computed
        if not self._on or (end > request.prompt_length and not self._answers):
            return
        if len(path) < end // self._size and self._extend(request, end):
            batch.grown[request] = None
        if not self._hybrid:
            return
        due = request.cuts[:1] == [end]
        if due:
            del request.cuts[0]
        page, inside = divmod(end, self._size)
        if not inside and page <= len(path) and path[page - 1].checkpoint is None:
            gap = (page - self._deepest(path[:page])) * self._size
            if due or (request.cuts and gap * SHARES >= max(request.prompt_length, 16 * self._size)):
                batch.saved[self.tree.save(path[page - 1])] = request.slot

    def detach(self, request: Request) -> None:
        self._extend(request, request.computed)
        path = request.path
        if self._hybrid and (deepest := self._deepest(path)):
            self.tree.saved.move_to_end(path[deepest - 1])  # the next turn starts here
        self.tree.release(path)
        self.tree.free(request.pages[len(path) :])
        request.path, request.pages, request.cuts = [], [], []

    def discard(self, request: Request) -> None:
        """Keeps later requests from all that a detached request may have read or written."""
        if request.keys:
            self.tree.discard(request.keys[0])
        request.keys = []

    def _extend(self, request: Request, computed: int) -> bool:
        """Whether any of its pages was exchanged for a shared one."""
        path, pages, exchanged = request.path, request.pages, False
        for index, key in enumerate(self._keys(request)[len(path) : computed // self._size], len(path)):
            page = self.tree.extend(path, key, pages[index])
            exchanged |= page != pages[index]
            pages[index] = page
        return exchanged

    def _keys(self, request: Request) -> list[bytes]:
        """One for each page that the request may share."""
        keys, size = request.keys, self._size
        tokens = len(request.tokens) if self._answers else request.prompt_length
        start = len(keys) * size
        end = (tokens - 1) // size * size
        if start < end and self._on and not request.isolated:
            parent = keys[-1] if keys else root_key(request.cache_salt)
            keys += page_keys(parent, request.tokens[start:end], size)
        return keys

    def _deepest(self, path: list[Node]) -> int:
        """After how many of these pages a request can start."""
        depth = len(path)
        while self._hybrid and depth and path[depth - 1].checkpoint is None:
            depth -= 1
        return depth


def _shared(keys: list[bytes], others: list[bytes]) -> int:
    return sum(takewhile(bool, map(bytes.__eq__, keys, others)))
