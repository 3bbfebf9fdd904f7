"""What DeepSeek's Engram and Qwen4's per-layer embedding share: a host table whose rows are found by n-gram hashes."""

import math
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from torch import Tensor

from longstride.kernels.ops.hyper_connections import HostTable, HyperConnectionOps, NgramHash
from longstride.models.layers.base import ForwardContext

MAX_INT64 = 2**63 - 1


class NgramTable(NamedTuple):
    """A table and its hash. It needs no cache, as a token's history is its slot's tokens."""

    ngram_hash: NgramHash
    table: HostTable

    def look_up(self, ctx: ForwardContext) -> Tensor:
        """Returns each token's rows of the table. They depend on token ids alone, so it can run before any layer."""
        ops = ctx.kernels.require(HyperConnectionOps)
        indices = ops.hash_ngrams(self.ngram_hash, ctx.layout)
        return ops.host_embedding(self.table, indices, ctx.num_tokens)


def primes_from(start: int) -> Iterator[int]:
    """Yields the primes from `start` on. Each column of each table has as many rows as a prime of its own."""
    for number in count(max(start, 2)):
        divisors = range(2, math.isqrt(number) + 1)
        if all(number % divisor for divisor in divisors):
            yield number
