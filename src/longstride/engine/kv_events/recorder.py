"""Turns the changes of a prefix tree into KV events."""

from collections.abc import Callable, Sequence

from longstride.cache.prefix_tree import Node
from longstride.engine.kv_events.events import AllBlocksCleared, BlockRemoved, BlockStored, KVEvent, block_hash
from longstride.engine.request import Request

PublishEvent = Callable[[KVEvent], object]


class KVEventRecorder:
    """A `TreeListener` for a tree that is still empty.

    An event spells out its tokens, so a request with a cache salt causes none: neither its pages nor their removal.
    """

    def __init__(self, page_size: int, publish: PublishEvent) -> None:
        self._page_size = page_size
        self._publish = publish
        self._announced: set[Node] = set()  # with each node, all those above it
        self.cleared()

    def announce(self, request: Request, path: Sequence[Node]) -> None:
        """Publishes the pages of a request's path that are new. Those that a load has added wait for this too."""
        if request.cache_salt is not None or not path or path[-1].is_stale:
            return

        first = len(path)
        while first and path[first - 1] not in self._announced:
            first -= 1
        new_nodes = path[first:]
        if not new_nodes:
            return

        self._announced.update(new_nodes)
        page_size = self._page_size
        event = BlockStored(
            block_hashes=[block_hash(node.key) for node in new_nodes],
            parent_block_hash=block_hash(path[first - 1].key) if first else None,
            token_ids=request.tokens[first * page_size : len(path) * page_size].tolist(),
            block_size=page_size,
            lora_name=request.lora.digest.hex() if request.lora else None,
            extra_keys=self._image_keys(request, range(first, len(path))) if request.images else None,
        )
        self._publish(event)

    def removed(self, node: Node) -> None:
        if node in self._announced:
            self._announced.remove(node)
            self._publish(BlockRemoved(block_hashes=[block_hash(node.key)]))

    def cleared(self) -> None:
        self._announced.clear()
        self._publish(AllBlocksCleared())

    def _image_keys(self, request: Request, page_indices: range) -> list[list[str] | None]:
        by_page: dict[int, list[str]] = {}
        for image in request.images:
            by_page.setdefault(image.start // self._page_size, []).append(image.digest.hex())
        return [by_page.get(index) for index in page_indices]
