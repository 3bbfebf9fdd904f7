"""Encodes requests' images between steps, one at a time, and caches their embeddings (vLLM's encoder cache)."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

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


class PreparedRow(NamedTuple):
    end: int  # the position at which the row must end
    cost: int  # the tower's work on it in this step, as a number of prefill tokens


class _Job(NamedTuple):
    key: _Key
    request: Request  # the first that needed the image
    encoding: Encoding


class ImageEncoder:
    """Runs the vision tower, on rank 0 only. The embeddings of the latest images stay on the device.

    Its work counts against a step's budget, as one token for each `flops_per_token`. So a step and the encoding before
    it take no longer together than a full prefill chunk, however large the image is.
    """

    def __init__(
        self,
        tower: VisionTower,
        workers: Workers,
        capacity: Capacity,
        flops_per_token: int,
        preprocessor_config: dict[str, Any],
    ) -> None:
        self.info = VisionInfo(
            family=tower.family,
            image_token_id=tower.image_token_id,
            token_size=tower.token_size,
            max_image_tokens=capacity.max_image_tokens,
            tile_size=tower.tile_size,
            preprocessor_config=preprocessor_config,
        )
        self._tower = tower
        self._workers = workers
        self._flops_per_token = flops_per_token
        self.has_worked = False  # whether the tower has run since `begin_step`
        self._job: _Job | None = None

        self._max_cached_tokens = max_cached_tokens(capacity.max_image_tokens, capacity.max_batch_tokens)
        self._cache: OrderedDict[_Key, Tensor] = OrderedDict()  # the least recently used first

    def begin_step(self) -> None:
        self.has_worked = False
        if self._job and self._job.request.finished:
            self._job = None

    def prepare_row(self, request: Request, start: int, end: int, token_budget: int) -> PreparedRow:
        """Encodes a prefill row's images as far as the budget allows. The row's own tokens get what is left of it."""
        max_flops = token_budget * self._flops_per_token
        flops = 0.0
        for image in images_of_row(request.images, start, end):
            key = _Key(request.cache_salt, image.digest)
            earlier_flops = max(0, image.start - 1 - start) * self._flops_per_token  # the tokens before it come first
            while key not in self._cache and earlier_flops + flops < max_flops:
                flops += self._advance(key, request, image, max_flops - earlier_flops - flops)
            if key not in self._cache:
                end = max(start, image.start - 1)
                break
            self._cache.move_to_end(key)

        cost = min(token_budget, math.ceil(flops / self._flops_per_token))
        return PreparedRow(min(end, start + token_budget - cost), cost)

    def has_row(self, request: Request, start: int, end: int) -> bool:
        """Returns whether a prefill row needs no work of the tower."""
        images = images_of_row(request.images, start, end)
        return all(_Key(request.cache_salt, image.digest) in self._cache for image in images)

    def embeddings(self, request: Request, image: ImageInput) -> Tensor:
        """Returns [tokens, hidden_size]. An image that is not in the cache is encoded now, however long that takes."""
        key = _Key(request.cache_salt, image.digest)
        while key not in self._cache:
            self._advance(key, request, image, math.inf)
        return self._cache[key]

    def replace_tower(self, tower: VisionTower) -> None:
        """Takes the same tower with other weights."""
        self._tower = tower
        self.clear()

    def clear(self) -> None:
        self._job = None
        self._cache.clear()

    def _advance(self, key: _Key, request: Request, image: ImageInput, max_flops: float) -> float:
        """Works on the image that is under way, which may be another, or else begins this one. Returns the FLOPs."""
        if self._job is None:
            values = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, NUM_CHANNELS)
            self._job = _Job(key, request, Encoding(self._tower, Pixels(values, image.mean, image.std)))

        job = self._job
        self.has_worked = True
        flops = job.encoding.advance(self._workers, max_flops)
        if job.encoding.is_done:
            self._job = None
            self._store(job.key, job.encoding.result())
        return flops

    def _store(self, key: _Key, embeddings: Tensor) -> None:
        num_tokens = len(embeddings) + sum(map(len, self._cache.values()))
        while self._cache and num_tokens > self._max_cached_tokens:
            _, evicted = self._cache.popitem(last=False)
            num_tokens -= len(evicted)
        self._cache[key] = embeddings


def max_cached_tokens(max_image_tokens: int, max_batch_tokens: int) -> int:
    """The cache holds at least all the images of one row, of which the first and the last may reach outside it."""
    return max(MIN_CACHED_TOKENS, 2 * max_image_tokens + max_batch_tokens)


def images_of_row(images: Sequence[ImageInput], start: int, end: int) -> Iterator[ImageInput]:
    """Yields the images that a row reads. An MTP layer also reads the embedding of the token after the row."""
    return (image for image in images if image.start <= end and image.end > start)
