"""Sends an image's pixels to the engine's process once, and not with each turn of its conversation.

Thirty screenshots are 190 MB. Copying that many would stop the event loop and then the engine, and so every stream.
"""

from collections import OrderedDict
from collections.abc import Iterator

from msgspec import structs

from longstride.engine.protocol import EngineRequest
from longstride.engine_process import messages
from longstride.engine_process.messages import PixelsKey


class ImageSender:
    """Decides which pixels the engine's process keeps: the most recently used, up to a number of bytes."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._num_bytes = 0
        self._sizes: OrderedDict[PixelsKey, int] = OrderedDict()  # the least recently used first

    def keep(self, request: EngineRequest) -> Iterator[messages.KeepPixels]:
        """Yields the commands that go before a request. Each has one image, so that steps run between them."""
        for image in request.images:
            key = PixelsKey(request.cache_salt, image.digest)
            if key not in self._sizes:
                self._sizes[key] = len(image.pixels)
                self._num_bytes += len(image.pixels)
                yield messages.KeepPixels(key, image.pixels)
            self._sizes.move_to_end(key)

    def evict(self) -> Iterator[messages.DropPixels]:
        """Yields the commands that go after a request, whose images alone may exceed the limit."""
        while self._num_bytes > self._max_bytes:
            key, size = self._sizes.popitem(last=False)
            self._num_bytes -= size
            yield messages.DropPixels(key)


def strip_pixels(request: EngineRequest) -> EngineRequest:
    if not request.images:
        return request
    images = tuple(structs.replace(image, pixels=b"") for image in request.images)
    return structs.replace(request, images=images)


def restore_pixels(request: EngineRequest, kept: dict[PixelsKey, bytes]) -> EngineRequest:
    """Undoes `strip_pixels`."""
    if not request.images:
        return request
    images = []
    for image in request.images:
        pixels = kept[PixelsKey(request.cache_salt, image.digest)]
        images.append(structs.replace(image, pixels=pixels))
    return structs.replace(request, images=tuple(images))
