"""Turns a weight's adapters into one kernel argument."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.lora import RANK_MULTIPLE, LoraWeights
from longstride.kernels.triton.primitives import device_function

BLOCK_R = tl.constexpr(RANK_MULTIPLE)  # the ranks that a kernel takes at once: one step of a tensor core


class LoraArg(NamedTuple):
    """`LoraWeights` as kernels take them, with a step's `lora_indices`. No kernel writes any of it."""

    indices: Tensor
    a: Tensor  # [max_loras, parts, max_rank, a_width]
    b: Tensor  # [max_loras, max_rank / BLOCK_R, b_width, BLOCK_R], in the order of the GEMM's sums
    ranks: Tensor
    scales: Tensor
    column_parts: Tensor
    a_width: int
    b_width: int
    max_rank: int
    NUM_PARTS: tl.constexpr
    BLOCK_PARTS: tl.constexpr


def lora_arg(lora: LoraWeights, lora_indices: Tensor) -> LoraArg:
    num_parts = len(lora.part_sizes)
    return LoraArg(
        indices=lora_indices,
        a=lora.a,
        b=lora.b,
        ranks=lora.ranks,
        scales=lora.scales,
        column_parts=lora.column_parts,
        a_width=lora.a.shape[-1],
        b_width=len(lora.column_rows),
        max_rank=lora.max_rank,
        NUM_PARTS=tl.constexpr(num_parts),
        BLOCK_PARTS=tl.constexpr(triton.next_power_of_2(num_parts)),
    )


@device_function
def load_adapters(lora, offs_m, M):
    """Returns each token's LoRA index, and the highest rank that its adapter has in any part of the weight."""
    indices = tl.load(lora.indices + offs_m, offs_m < M, -1)
    parts = tl.arange(0, lora.BLOCK_PARTS)[None, :]
    mask = (indices[:, None] >= 0) & (parts < lora.NUM_PARTS)
    ranks = tl.load(lora.ranks + indices[:, None] * lora.NUM_PARTS + parts, mask, 0)
    return indices, tl.max(ranks, 1)
