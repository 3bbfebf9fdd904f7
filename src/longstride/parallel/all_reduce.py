"""The all-reduce that ends a sharded layer. The step's size chooses its algorithm, and all give the same bits.

Every element is summed in float32 and in rank order. The parts and their sum are rounded to `Kernels.partial_dtype`,
whether or not the sum travels. In *one shot* every rank receives all parts. In *two shots* each rank sums a piece of
the matrix and the ranks then gather the sums, which sends as few bytes as a ring.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.kernels.communicator import Communicator
from longstride.kernels.ops.all_reduce import MAX_PEER_TOKENS, AllReduceOps, NextNorm, PeerMemoryOps, SumOutput
from longstride.kernels.ops.branch import Branch
from longstride.kernels.ops.core import Kernels

# What a rank may send beyond a ring's bytes, to save the second shot's latency. vLLM's custom all-reduce allows at
# least three times as much.
MAX_EXTRA_ONE_SHOT_BYTES = 256 * 1024
MIN_OVERLAP_CHUNK_TOKENS = 2 * MAX_PEER_TOKENS
MAX_OVERLAP_CHUNKS = 2  # more are no faster on simulated links, and nor is leaving SMs free for NCCL
_COLUMN_ALIGNMENT = 16

# Computes a rank's float32 part from some rows of a layer's input and their `num_tokens`. It treats each row alone.
Projection = Callable[[Tensor, Tensor], Tensor]


class _Chunk(NamedTuple):
    """Some rows of a large step, on their way."""

    rows: slice
    num_tokens: Tensor
    partials: Branch[Tensor]


def prefers_two_shots(num_bytes: int, num_ranks: int) -> bool:
    one_shot_bytes = (num_ranks - 1) * num_bytes
    two_shot_bytes = 2 * one_shot_bytes // num_ranks
    return one_shot_bytes - two_shot_bytes > MAX_EXTRA_ONE_SHOT_BYTES


def round_partial(kernels: Kernels, partial: Tensor, num_tokens: Tensor) -> Tensor:
    """Converts a matrix to the type in which it travels, as a sum over one rank."""
    if partial.dtype == kernels.partial_dtype:
        return partial
    return kernels.sum_ranks(partial[:, None], num_tokens, out_dtype=kernels.partial_dtype)


@dataclass(frozen=True)
class AllReduce:
    """Sums float32 matrices over a group, and adds them to `residual` if there is one.

    Only a back end with `AllReduceOps` may be given a `next_norm`.
    """

    kernels: Kernels
    group: Communicator
    allows_all_to_all: bool = True

    def run(self, partial: Tensor, num_tokens: Tensor, residual: Tensor | None, next_norm: NextNorm | None) -> Tensor:
        ops = self.kernels
        if not isinstance(ops, AllReduceOps):
            partials = self._exchange_columns(partial, num_tokens)
            return ops.sum_ranks(partials, num_tokens, residual)

        max_tokens, width = partial.shape
        out = _new_output(ops, max_tokens, width, residual, next_norm)
        peers = self.group.peer_memory
        if peers and isinstance(ops, PeerMemoryOps) and ops.fits_peer_all_reduce(max_tokens, width):
            is_two_shot = self._prefers_two_shots(partial)
            ops.peer_all_reduce(partial, peers, num_tokens, out, is_two_shot=is_two_shot)
        else:
            exchange = self._prepare_exchange(ops, partial, num_tokens)
            ops.finish_all_reduce(exchange(), num_tokens, out)
        return out.tensor

    def run_overlapped(
        self, project: Projection, x: Tensor, num_tokens: Tensor, residual: Tensor | None, next_norm: NextNorm | None
    ) -> Tensor:
        """Runs on `project(x, num_tokens)`. In a large step, a chunk of rows travels while the next is computed."""
        ops = self.kernels
        max_tokens = len(x)
        num_chunks = min(MAX_OVERLAP_CHUNKS, max_tokens // MIN_OVERLAP_CHUNK_TOKENS)
        if num_chunks < 2 or not (isinstance(ops, AllReduceOps) and ops.can_fork_exchange):
            return self.run(project(x, num_tokens), num_tokens, residual, next_norm)

        chunk_size = math.ceil(max_tokens / num_chunks)
        counts = ops.split_num_tokens(num_tokens, chunk_size, num_chunks)
        chunks: list[_Chunk] = []
        for start, count in zip(range(0, max_tokens, chunk_size), counts, strict=True):
            rows = slice(start, start + chunk_size)
            partial = project(x[rows], count)
            exchange = self._prepare_exchange(ops, partial, count)
            chunks.append(_Chunk(rows, count, ops.fork_exchange(exchange)))

        out = _new_output(ops, max_tokens, partial.shape[1], residual, next_norm)
        for chunk in chunks:
            ops.finish_all_reduce(chunk.partials.join(), chunk.num_tokens, out.rows(chunk.rows))
        return out.tensor

    def _prepare_exchange(self, ops: AllReduceOps, partial: Tensor, num_tokens: Tensor) -> Callable[[], Tensor]:
        """Rounds this rank's part. The result sends it, and returns what `finish_all_reduce` is still to sum."""
        if not (self.allows_all_to_all and self._prefers_two_shots(partial)):
            rounded = round_partial(ops, partial, num_tokens)
            return lambda: self._gather_parts(rounded, num_tokens)

        max_tokens, width = partial.shape
        num_padding_rows = -max_tokens % self.group.size
        rounded = ops.new_matrix(max_tokens + num_padding_rows, width, ops.partial_dtype)
        ops.finish_all_reduce(partial[:, None], num_tokens, SumOutput(rounded[:max_tokens], is_residual=False))
        return lambda: self._sum_by_rows(ops, rounded, num_tokens)[:max_tokens, None]

    def _gather_parts(self, rounded: Tensor, num_tokens: Tensor) -> Tensor:
        [partials] = self.kernels.all_gather([rounded], self.group, num_tokens)
        return partials

    def _sum_by_rows(self, ops: AllReduceOps, rounded: Tensor, num_tokens: Tensor) -> Tensor:
        """Takes two shots in which a rank sums consecutive rows. Each message is then contiguous, as NCCL needs."""
        group = self.group
        rows_per_rank = len(rounded) // group.size
        counts = ops.split_num_tokens(num_tokens, rows_per_rank, group.size)

        by_receiver = rounded.view(group.size, rows_per_rank, -1)
        partials = group.send_and_receive(by_receiver.contiguous()).transpose(0, 1)
        own_sums = ops.sum_ranks(partials, counts[group.rank], out_dtype=ops.partial_dtype)
        sums = group.send_and_receive(own_sums[None].contiguous())
        return sums.flatten(0, 1)

    def _exchange_columns(self, partial: Tensor, num_tokens: Tensor) -> Tensor:
        """Serves a CPU, which sends no padding rows. Returns [tokens, ranks, width], or [tokens, 1, width] of sums."""
        kernels = self.kernels
        group = self.group
        rounded = round_partial(kernels, partial, num_tokens)
        has_equal_columns = partial.shape[1] % (_COLUMN_ALIGNMENT * group.size) == 0
        if not (self.allows_all_to_all and has_equal_columns and self._prefers_two_shots(partial)):
            return self._gather_parts(rounded, num_tokens)

        by_receiver = rounded.view(len(partial), group.size, -1)
        [partials] = kernels.all_to_all([by_receiver], group, num_tokens)
        own_sums = kernels.sum_ranks(partials, num_tokens, out_dtype=kernels.partial_dtype)
        [sums] = kernels.all_gather([own_sums], group, num_tokens)
        return sums.flatten(1)[:, None]

    def _prefers_two_shots(self, partial: Tensor) -> bool:
        return prefers_two_shots(partial.numel() * self.kernels.partial_dtype.itemsize, self.group.size)


def _new_output(
    ops: AllReduceOps, max_tokens: int, width: int, residual: Tensor | None, next_norm: NextNorm | None
) -> SumOutput:
    tensor = ops.new_matrix(max_tokens, width, torch.float32) if residual is None else residual
    return SumOutput(tensor, is_residual=residual is not None, next_norm=next_norm)
