"""Idle prefill: finished outputs are recomputed as prompts, so that a chat's next turn finds them in the prefix cache.

It is needed only where a decode leaves other bits in the cache than a prefill of the same tokens.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from longstride.engine.capacity import Capacity
from longstride.engine.image_encoder import ImageEncoder
from longstride.engine.kv_cache_manager import GENERATION_PROMPT_TOKENS, KVCacheManager
from longstride.engine.request import Request

MAX_JOBS = 64
CHUNKS_PER_FULL_STEP = 8  # a request that arrives waits for one chunk


class IdleChunk(NamedTuple):
    """A stretch of a finished output to compute, from the end of its cached prefix."""

    request: Request  # its prompt is the finished request's prompt and output
    end: int
    previous_end: int | None  # a state snapshot was saved there only so that this chunk could start from it


@dataclass
class _Job:
    request: Request
    original_prompt_length: int
    previous_end: int | None = None


class IdlePrefillQueue:
    """Holds the latest finished outputs, and cuts the oldest into chunks."""

    def __init__(self, capacity: Capacity) -> None:
        self._page_size = capacity.page_size
        pages_per_chunk = max(1, capacity.max_batch_tokens // CHUNKS_PER_FULL_STEP // capacity.page_size)
        self._chunk_size = pages_per_chunk * capacity.page_size
        chunk_fits = self._chunk_size <= capacity.max_batch_tokens
        self._is_enabled = capacity.prefix_caching and not capacity.decode_kv_reusable and chunk_fits

        # The queue fits in half of the cache, so that old outputs cannot push out new ones.
        self._max_tokens = capacity.max_cached_pages * capacity.page_size // 2
        max_jobs = MAX_JOBS
        if capacity.num_snapshots:
            max_jobs = min(MAX_JOBS, max(1, capacity.num_snapshots // 4))
        self._jobs: deque[_Job] = deque(maxlen=max_jobs)

    def add(self, ended: Request) -> None:
        """Queues a request that has ended, if its output has filled a page that can be shared."""
        num_prompt_pages = (ended.prompt_length - 1) // self._page_size
        if not self._is_enabled or ended.is_isolated or len(ended.page_keys) <= num_prompt_pages:
            return

        self._jobs.append(_Job(_as_prompt(ended), ended.prompt_length))
        while len(self._jobs) > 1 and self._num_tokens() > self._max_tokens:
            self._jobs.popleft()

    def clear(self) -> None:
        self._jobs.clear()

    def next_chunk(self, kv_cache: KVCacheManager, image_encoder: ImageEncoder | None) -> IdleChunk | None:
        """Returns the next chunk, which the caller must compute, or None if no job has one."""
        while self._jobs:
            job = self._jobs[0]
            start = kv_cache.num_cached_tokens(job.request)
            last = len(job.request.page_keys) * self._page_size
            end = min(start + self._chunk_size, last)

            # A prompt that has left the cache is not worth computing again.
            was_evicted = start <= job.original_prompt_length - GENERATION_PROMPT_TOKENS - self._page_size
            if image_encoder and not image_encoder.has_row(job.request, start, end):
                was_evicted = True  # a request that arrives would wait for a whole image
            if end == last or was_evicted:
                self._jobs.popleft()
            if end > start and not was_evicted:
                chunk = IdleChunk(job.request, end, job.previous_end)
                job.previous_end = end
                return chunk
        return None

    def _num_tokens(self) -> int:
        return sum(job.request.prompt_length for job in self._jobs)


def _as_prompt(ended: Request) -> Request:
    num_tokens = len(ended.tokens)
    return Request(
        request_id=ended.request_id,
        prompt_length=num_tokens,
        max_length=num_tokens,
        sampling=ended.sampling,
        cache_salt=ended.cache_salt,
        images=ended.images,
        lora=ended.lora,
        tokens=ended.tokens,
        page_keys=ended.page_keys,
        next_logits_position=num_tokens - 1,
    )
