"""Chooses a replica for each request: the one that has most of its prefix, unless that one is overloaded.

The router remembers where it has sent each prompt, and asks no engine. So it also knows the prompts that are still
being computed. A wrong guess costs only a prefill, since each engine matches by its own prefix keys.
"""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

import xxhash

from longstride.cache.keys import root_key
from longstride.engine.protocol import EngineRequest

# A replica is overloaded once its open requests exceed the least loaded one's by this factor, and then by this number.
OVERLOAD_FACTOR = 1.5
OVERLOAD_MARGIN = 3

# Prompts are compared block by block. Blocks grow with their position, so that 256K tokens need only 200 hashes.
MIN_BLOCK_TOKENS = 32
BLOCK_GROWTH = 1 / 32
# A replica's prompts are remembered up to this multiple of its KV cache, since its host cache may hold more.
MEMORY_FACTOR = 4


class Block(NamedTuple):
    """A stretch of a prompt."""

    prefix_hash: int  # of all that the prompt has up to the block's end
    num_tokens: int


def split_into_blocks(request: EngineRequest) -> list[Block]:
    """Returns a prompt's whole blocks. Requests whose salts or adapters differ have none in common."""
    lora_digest = request.lora.digest if request.lora else None
    hasher = xxhash.xxh3_64(root_key(request.cache_salt, lora_digest))
    token_ids = memoryview(request.packed_prompt).cast("i")

    blocks = []
    start = 0
    end = MIN_BLOCK_TOKENS
    while end <= len(token_ids):
        hasher.update(token_ids[start:end])
        for image in request.images:
            if start <= image.start < end:
                hasher.update(image.digest)
        blocks.append(Block(hasher.intdigest(), end - start))

        start = end
        end += max(MIN_BLOCK_TOKENS, int(end * BLOCK_GROWTH))
    return blocks


class _SentPrefixes:
    """The blocks that one replica has been sent most recently."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._num_tokens = 0
        self._blocks: OrderedDict[Block, None] = OrderedDict()  # a set, with the least recently used first

    def count_matching_tokens(self, blocks: list[Block]) -> int:
        return sum(block.num_tokens for block in takewhile(self._blocks.__contains__, blocks))

    def add(self, blocks: list[Block]) -> None:
        for block in reversed(blocks):  # a prompt is forgotten from its end, as it is evicted
            if block not in self._blocks:
                self._num_tokens += block.num_tokens
            self._blocks[block] = None
            self._blocks.move_to_end(block)

        while self._num_tokens > self._max_tokens:
            oldest, _ = self._blocks.popitem(last=False)
            self._num_tokens -= oldest.num_tokens

    def clear(self) -> None:
        self._blocks.clear()
        self._num_tokens = 0


class PrefixRouter:
    """Routes among replicas of equal size. `kv_cache_tokens` and `max_running_requests` are those of one."""

    def __init__(self, dp_size: int, *, kv_cache_tokens: int, max_running_requests: int) -> None:
        self._max_running_requests = max_running_requests
        self._sent = [_SentPrefixes(MEMORY_FACTOR * kv_cache_tokens) for _ in range(dp_size)]
        self._num_new_tokens = [0] * dp_size  # that each has been sent and did not have

    def route(self, request: EngineRequest, num_open: Mapping[int, int]) -> int:
        """Returns a replica's DP rank. `num_open` has the open requests of each replica that may be chosen."""
        blocks = split_into_blocks(request)
        least_open = min(num_open.values())
        num_matching = {}
        for dp_rank, count in num_open.items():
            if not self._is_overloaded(count, least_open):
                num_matching[dp_rank] = self._sent[dp_rank].count_matching_tokens(blocks)

        # The last term fills the caches evenly, even if requests come one at a time.
        chosen = min(num_matching, key=lambda rank: (-num_matching[rank], num_open[rank], self._num_new_tokens[rank]))
        self._sent[chosen].add(blocks)
        self._num_new_tokens[chosen] += len(request.prompt_token_ids) - num_matching[chosen]
        return chosen

    def clear(self) -> None:
        for prefixes in self._sent:
            prefixes.clear()

    def _is_overloaded(self, num_open: int, least_open: int) -> bool:
        would_wait_needlessly = least_open < self._max_running_requests <= num_open
        return would_wait_needlessly or num_open >= OVERLOAD_FACTOR * least_open + OVERLOAD_MARGIN
