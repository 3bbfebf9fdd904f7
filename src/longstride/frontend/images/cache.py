"""Keeps the images that were prepared last, since a conversation sends all its images again with each turn."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from longstride.engine.protocol import ImageInput


@dataclass(frozen=True)
class PreparedImage:
    """An image that is ready for any prompt."""

    inputs: tuple[ImageInput, ...]  # one for each tile; `start` is set once they are in a prompt
    token_ids: list[int]

    @property
    def num_bytes(self) -> int:
        return sum(len(each.pixels) for each in self.inputs)


class ImageCache:
    """Evicts the least recently used images past a number of bytes. Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._num_bytes = 0
        self._images: OrderedDict[Hashable, PreparedImage] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> PreparedImage | None:
        with self._lock:
            if key in self._images:
                self._images.move_to_end(key)
            return self._images.get(key)

    def put(self, key: Hashable, image: PreparedImage) -> None:
        with self._lock:
            if key in self._images:
                return
            self._images[key] = image
            self._num_bytes += image.num_bytes
            while self._num_bytes > self._max_bytes:
                _, evicted = self._images.popitem(last=False)
                self._num_bytes -= evicted.num_bytes
