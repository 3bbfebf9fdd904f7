"""Encodes requests' images between steps, one at a time, and caches their embeddings (vLLM's encoder cache)."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longstride.engine.capacity import Capacity
from longstride.engine.protocol import ImageInput, VisionInfo
from longstride.engine.request import Request
from longstride.models.vision.encoding import Encoding, Pixels
from longstride.models.vision.tower import NUM_CHANNELS, VisionTower
from longstride.models.vision.workers import Workers

MIN_CACHED_TOKENS = 8192


class _Key(NamedTuple):
    """The salt keeps a request from learning, by its speed, which images others have sent."""

    cache_salt: str | None
    digest: bytes


class _Job(NamedTuple):
    key: _Key
    request: Request  # the first that needed the image
    encoding: Encoding


class ImageEncoder:
    """Runs the vision tower, on rank 0 only. The embeddings of the latest images stay in host memory.

    Before each step the tower may do `step_flops` of work, so a large image does not stall the running requests.
    """

    def __init__(self, tower: VisionTower, workers: Workers, capacity: Capacity, step_flops: int) -> None:
        self.info = VisionInfo(
            family=tower.family,
            image_token_id=tower.image_token_id,
            token_size=tower.token_size,
            max_image_tokens=capacity.max_image_tokens,
            tile_size=tower.tile_size,
        )
        self._tower = tower
        self._workers = workers
        self._step_flops = step_flops
        self._flops_left: float = step_flops
        self._job: _Job | None = None

        # It holds at least all the images of one step's row, of which the first and the last may reach outside it.
        self._max_cached_tokens = max(MIN_CACHED_TOKENS, 2 * capacity.max_image_tokens + capacity.max_batch_tokens)
        self._cache: OrderedDict[_Key, NDArray[np.float32]] = OrderedDict()  # the least recently used first

    @property
    def has_worked(self) -> bool:
        """Whether the tower has run since `begin_step`."""
        return self._flops_left < self._step_flops

    def begin_step(self) -> None:
        self._flops_left = self._step_flops
        if self._job and self._job.request.finished:
            self._job = None

    def prepare_row(self, request: Request, start: int, end: int) -> int:
        """Encodes a prefill row's images as far as this step allows. Returns the position at which the row must end."""
        for image in images_of_row(request.images, start, end):
            key = _Key(request.cache_salt, image.digest)
            while key not in self._cache and self._flops_left > 0:
                self._advance(key, request, image, self._flops_left)
            if key not in self._cache:
                return max(start, image.start - 1)
            self._cache.move_to_end(key)
        return end

    def embeddings(self, request: Request, image: ImageInput) -> NDArray[np.float32]:
        """Returns [tokens, hidden_size]. An image that is not in the cache is encoded now, however long that takes."""
        key = _Key(request.cache_salt, image.digest)
        while key not in self._cache:
            self._advance(key, request, image, math.inf)
        return self._cache[key]

    def clear(self) -> None:
        self._job = None
        self._cache.clear()

    def _advance(self, key: _Key, request: Request, image: ImageInput, max_flops: float) -> None:
        """Works on the image that is under way, which may be another, or else begins this one."""
        if self._job is None:
            values = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, NUM_CHANNELS)
            self._job = _Job(key, request, Encoding(self._tower, Pixels(values, image.mean, image.std)))

        job = self._job
        self._flops_left -= job.encoding.advance(self._workers, max_flops)
        if job.encoding.is_done:
            self._job = None
            self._store(job.key, job.encoding.result())

    def _store(self, key: _Key, embeddings: NDArray[np.float32]) -> None:
        num_tokens = len(embeddings) + sum(map(len, self._cache.values()))
        while self._cache and num_tokens > self._max_cached_tokens:
            _, evicted = self._cache.popitem(last=False)
            num_tokens -= len(evicted)
        self._cache[key] = embeddings


def images_of_row(images: Sequence[ImageInput], start: int, end: int) -> Iterator[ImageInput]:
    """Yields the images that a row reads. An MTP layer also reads the embedding of the token after the row."""
    return (image for image in images if image.start <= end and image.end > start)
