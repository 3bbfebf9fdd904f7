"""The input projections of a Gated DeltaNet layer, in either of the layouts in which checkpoints store them."""

from typing import NamedTuple

import torch
from torch import Tensor

from longstride.kernels.weights import RMSNorm
from longstride.models.layers.base import ForwardContext
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.linear import MergedLinear
from longstride.parallel.state import ShardRange


class GdnShards(NamedTuple):
    """This rank's heads, and their channels."""

    k_heads: ShardRange
    v_heads: ShardRange
    k_channels: ShardRange
    v_channels: ShardRange

    @property
    def qkv_channels(self) -> ShardRange:
        return self.k_channels.concat(self.k_channels).concat(self.v_channels)


class GdnInputProjection(MergedLinear):
    """Gives qkv, z, a and b.

    With `by_key_head` they are stored as in Qwen3-Next: in two matrices, whose rows hold one key head's q, k, v and z,
    or its b and a, and then the next head's. The rows are loaded in the usual order.
    """

    def __init__(self, builder: ModelBuilder, name: str, shards: GdnShards, *, by_key_head: bool) -> None:
        k_heads, v_heads, k_channels, v_channels = shards
        self._sizes = [shards.qkv_channels.size, v_channels.size, v_heads.size, v_heads.size]

        qkvz = {f"{name}.in_proj_qkv": shards.qkv_channels, f"{name}.in_proj_z": v_channels}
        has_split_qkvz = builder.loader.checkpoint.has(f"{name}.in_proj_qkv.weight")  # as Qwen3-Next's GGUF files do
        if by_key_head and not has_split_qkvz:
            rows = _find_rows_by_key_head([k_channels, k_channels, v_channels, v_channels], k_heads.total)
            qkvz = {f"{name}.in_proj_qkvz": _join(*rows)}

        gates = {f"{name}.in_proj_a": v_heads, f"{name}.in_proj_b": v_heads}
        if by_key_head:
            b_rows, a_rows = _find_rows_by_key_head([v_heads, v_heads], k_heads.total)
            gates = {f"{name}.in_proj_ba": _join(a_rows, b_rows)}
        super().__init__(builder, qkvz | gates)

    def __call__(
        self, x: Tensor, ctx: ForwardContext, norm: RMSNorm | None, out_dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        return _split(super().__call__(x, ctx, norm, out_dtype), self._sizes)


def _find_rows_by_key_head(parts: list[ShardRange], num_k_heads: int) -> list[ShardRange]:
    """Returns where each part's shard lies in a matrix that holds a piece of every part for each key head in turn."""
    rows_per_head = sum(part.total for part in parts) // num_k_heads
    found = []
    offset = 0
    for part in parts:
        [own] = part.ranges
        width = part.total // num_k_heads
        ranges = []
        for head in range(own.start // width, (own.stop - 1) // width + 1):
            shift = head * (rows_per_head - width) + offset
            start = max(own.start, head * width)
            stop = min(own.stop, (head + 1) * width)
            ranges.append(range(start + shift, stop + shift))
        found.append(ShardRange(rows_per_head * num_k_heads, tuple(ranges)))
        offset += width
    return found


def _join(*shards: ShardRange) -> ShardRange:
    """Returns several shards of one dimension, one after another."""
    return ShardRange(shards[0].total, tuple(rows for shard in shards for rows in shard.ranges))


def _split(outputs: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Cuts the projections' outputs into tensors of these widths. An output holds one or more of them."""
    remaining_sizes = iter(sizes)
    pieces = []
    for output in outputs:
        start = 0
        while start < output.shape[1]:
            size = next(remaining_sizes)
            pieces.append(output[:, start : start + size])
            start += size
    return pieces
