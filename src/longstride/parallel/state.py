"""One rank's share of a model, and the operations that join the shares."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.kernels.communicator import Communicator
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import GROUP, GROUPS, RMSNorm, Weight

MANY_ROWS = 64


class ShardRange(NamedTuple):
    """Some of the `total` outputs or inputs of a matrix, in the order in which a rank holds them."""

    total: int
    ranges: tuple[range, ...]

    @classmethod
    def of(cls, size: "Size") -> "ShardRange":
        return size if isinstance(size, ShardRange) else cls(size, (range(size),))

    @property
    def size(self) -> int:
        return sum(map(len, self.ranges))

    def times(self, width: int) -> "ShardRange":
        """The numbers of a share of heads that are this wide."""
        return ShardRange(self.total * width, tuple(range(run.start * width, run.stop * width) for run in self.ranges))

    def concat(self, other: "ShardRange") -> "ShardRange":
        """Of two matrices that are stored one below the other."""
        below = (range(self.total + run.start, self.total + run.stop, run.step) for run in other.ranges)
        return ShardRange(self.total + other.total, (*self.ranges, *below))


Size = int | ShardRange  # all of that many outputs or inputs, or one rank's


@dataclass
class ParallelState:
    """`size` ranks split heads and channels, and each `context_size` consecutive ones the KV cache."""

    rank: int = 0
    tp_size: int = 1
    dcp_size: int = 1
    dcp_comm_backend: str = "a2a"
    tp_group: Communicator | None = None  # all ranks, once they are connected
    dcp_group: Communicator | None = None
    all_to_all: bool = True  # whether a step may send each rank a part of its own
    _most: int = 2**31  # the ranks among which the narrowest layer can be split
    _attention: set[tuple[int, int]] = field(default_factory=set)  # the heads and KV heads of each kind of layer

    def split_heads(self, heads: int, shared: int, *, attention: bool = False) -> tuple[ShardRange, ShardRange]:
        """Its heads, and the key heads that they read. Those are copied where there are fewer than ranks."""
        self._most = min(self._most, heads)
        if attention:
            self._attention.add((heads, shared))
        group = heads // shared
        if shared >= self.tp_size:
            keys = ShardRange(shared, (even_split(shared, self.tp_size, self.rank),))
            return keys.times(group), keys
        key = ((self.rank + 1) * shared - 1) // self.tp_size
        first, last = key * self.tp_size // shared, (key + 1) * self.tp_size // shared
        own = even_split(group, last - first, self.rank - first) or range(
            1
        )  # empty only in a layout that `check` refuses
        return ShardRange(heads, (range(key * group + own.start, key * group + own.stop),)), ShardRange(
            shared, (range(key, key + 1),)
        )

    def kv_replicas(self, shared: int) -> int:
        """How many neighbours in a context group project the same KV heads."""
        return math.gcd(max(1, self.tp_size // shared), self.dcp_size)

    def split_channels(self, width: int) -> ShardRange:
        """Its part of a feed-forward layer, cut where it can be between groups that share a scale."""
        self._most = min(self._most, width)
        even = [unit for unit in GROUPS if width % (unit * self.tp_size) == 0]
        unit = max(even, default=GROUP if width % GROUP == 0 and width >= GROUP * self.tp_size else 1)
        return ShardRange(width // unit, (even_split(width // unit, self.tp_size, self.rank) or range(1),)).times(unit)

    def split_vocab(self, vocabulary: int) -> ShardRange:
        """Its rows of a table. All ranks hold as many, a multiple of 16, so the last are padded with other rows."""
        if self.tp_size == 1:
            return ShardRange.of(vocabulary)
        count = -(-vocabulary // (16 * self.tp_size)) * 16
        own = range(vocabulary)[self.rank * count : (self.rank + 1) * count]
        return ShardRange(vocabulary, tuple(run for run in (own, range(count - len(own))) if run))

    def check(self) -> None:
        """Raises unless every layer that was built so far can be split."""
        if self.tp_size > (most := self._most):
            raise LongstrideError(
                f"--tp-size {self.tp_size} is more than the {most} heads of the narrowest layer; use at most {most}"
            )
        for heads, shared in sorted(self._attention):
            if self.dcp_size > 1 and not _even(heads, shared, self.tp_size):
                sizes = [
                    str(size) for size in range(2, most + 1) if all(_even(*pair, size) for pair in self._attention)
                ]
                raise LongstrideError(
                    f"--dcp-size needs equal shares, which --tp-size {self.tp_size} cannot make of {heads} heads "
                    f"and {shared} KV heads; use --dcp-size 1"
                    + (f", or --tp-size {' or '.join(sizes)}" if sizes else "")
                )

    # The step.

    def all_reduce(self, kernels: Kernels, part: Tensor, live: Tensor, residual: Tensor | None = None) -> Tensor:
        """Every number is summed in rank order. For many rows each rank sums only some columns, which moves less."""
        assert self.tp_group
        if self.all_to_all and self.tp_size > 2 and len(part) >= MANY_ROWS and part.shape[1] % (16 * self.tp_size) == 0:
            [parts] = kernels.all_to_all([part.view(len(part), self.tp_size, -1)], self.tp_group, live)
            [sums] = kernels.all_gather([kernels.sum_ranks(parts, live)], self.tp_group, live)
            return kernels.sum_ranks(sums.flatten(1)[:, None], live, residual)
        [parts] = kernels.all_gather([part], self.tp_group, live)
        return kernels.sum_ranks(parts, live, residual)

    def row_parallel_linear(
        self, kernels: Kernels, x: Tensor, weight: Weight, live: Tensor, residual: Tensor | None
    ) -> Tensor:
        """A product whose inputs are split."""
        if self.tp_size == 1:
            return kernels.linear(x, weight, live, residual=residual, out_dtype=torch.float32)
        return self.all_reduce(kernels, kernels.linear(x, weight, live, out_dtype=torch.float32), live, residual)

    def vocab_parallel_embed(self, kernels: Kernels, table: Weight, ids: Tensor, live: Tensor) -> Tensor:
        if self.tp_size == 1:
            return kernels.embed(table, ids, live)
        return self.all_reduce(kernels, kernels.embed(table, ids, live, self.rank * table.out_features), live)

    def vocab_parallel_logits(
        self, kernels: Kernels, x: Tensor, head: Weight, live: Tensor, norm: RMSNorm, vocabulary: int
    ) -> Tensor:
        """Every rank gets them all, and so samples the same tokens."""
        logits = kernels.linear(x, head, live, norm=norm, out_dtype=torch.float32)
        return (
            kernels.all_gather([logits], self.tp_group, live)[0].flatten(1)[:, :vocabulary] if self.tp_group else logits
        )


def even_split(count: int, takers: int, index: int) -> range:
    """One taker's even part. The first gets no fewer than any other."""
    return range(-(-count * index // takers), -(-count * (index + 1) // takers))


def _even(heads: int, shared: int, size: int) -> bool:
    return heads % size == 0 and (shared % size == 0 or size % shared == 0)
