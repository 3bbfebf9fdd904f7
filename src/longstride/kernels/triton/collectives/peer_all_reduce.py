"""An all-reduce through peer memory, in one kernel with the residual add and the next layer's RMSNorm.

A program takes a token at a time. In one shot, it sends the token's row to every rank, and sums all rows. In two shots,
it sends each rank that rank's columns, sums its own, and sends those sums to all. That takes two rounds, and moves as
few bytes as a ring. Either way an element is summed in rank order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.all_reduce import SumOutput
from longstride.kernels.peer_memory import PeerMemory
from longstride.kernels.triton.collectives.peer_rounds import (
    MESSAGE_BYTES,
    lane_grid,
    latest_round,
    message_ptr,
    publish_and_wait,
)
from longstride.kernels.triton.collectives.sum_ranks import (
    add_ranks,
    load_norm_weight,
    load_residual,
    store_sum,
    sum_arg,
    sum_launch_options,
)
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, round_to

_PARTIAL_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16}
_COLUMN_ALIGNMENT = 16


def peer_all_reduce(
    gpu: Gpu,
    partial: Tensor,
    partial_dtype: torch.dtype,
    peers: PeerMemory,
    num_tokens: Tensor,
    out: SumOutput,
    *,
    is_two_shot: bool,
) -> None:
    max_tokens, width = partial.shape
    columns_per_rank = _COLUMN_ALIGNMENT * triton.cdiv(width, _COLUMN_ALIGNMENT * len(peers.addresses))
    gpu.launch(
        peer_all_reduce_kernel,
        lane_grid(gpu, max_tokens),
        partial_ptr=partial,
        partial_stride=partial.stride(0),
        num_tokens_ptr=num_tokens,
        out=sum_arg(out),
        buffers=peers.addresses,
        interrupt_flag_ptr=peers.interrupt_flag,
        RANK=peers.rank,
        PARTIAL_DTYPE=_PARTIAL_DTYPES[partial_dtype],
        IS_TWO_SHOT=is_two_shot,
        COLUMNS_PER_RANK=columns_per_rank,
        **sum_launch_options(out, triton.next_power_of_2(width)),
    )


@triton.jit
def peer_all_reduce_kernel(
    partial_ptr,
    partial_stride,
    num_tokens_ptr,
    out,
    buffers,
    interrupt_flag_ptr,
    RANK: tl.constexpr,
    PARTIAL_DTYPE: tl.constexpr,
    IS_TWO_SHOT: tl.constexpr,
    COLUMNS_PER_RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    NUM_RANKS: tl.constexpr = len(buffers)
    MESSAGE_SIZE: tl.constexpr = MESSAGE_BYTES * 8 // PARTIAL_DTYPE.primitive_bitwidth
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask = offs_d < WIDTH
    owner = offs_d // COLUMNS_PER_RANK if IS_TWO_SHOT else None
    is_own = mask & (owner == RANK) if IS_TWO_SHOT else mask
    norm_weight = load_norm_weight(out, offs_d, WIDTH)
    pdl_begin()

    round = latest_round(buffers, RANK)
    for token in range(tl.program_id(0), tl.load(num_tokens_ptr), tl.num_programs(0)):
        partial = round_to(tl.load(partial_ptr + token * partial_stride + offs_d, mask), PARTIAL_DTYPE)
        residual = load_residual(out, token, offs_d, mask, ACCUMULATE)

        round += 1
        _send(buffers, round, partial, offs_d, mask, owner, RANK)
        publish_and_wait(buffers, interrupt_flag_ptr, round, RANK)
        inbox_ptr = message_ptr(buffers[RANK], round, 0, NUM_RANKS, PARTIAL_DTYPE)
        total = add_ranks(inbox_ptr + offs_d, MESSAGE_SIZE, is_own, NUM_RANKS)

        if IS_TWO_SHOT:
            round += 1
            _send(buffers, round, total, offs_d, is_own, None, RANK)
            publish_and_wait(buffers, interrupt_flag_ptr, round, RANK)
            inbox_ptr = message_ptr(buffers[RANK], round, 0, NUM_RANKS, PARTIAL_DTYPE)
            total = tl.load(inbox_ptr + owner * MESSAGE_SIZE + offs_d, mask, 0.0, cache_modifier=".cg")

        store_sum(out, total, residual, norm_weight, token, offs_d, mask, WIDTH, ACCUMULATE)


@device_function
def _send(buffers, round, values, offs_d, mask, owner, RANK: tl.constexpr):
    """Sends each column to its owner, or to all ranks if `owner` is None. Each rank begins with another receiver."""
    NUM_RANKS: tl.constexpr = len(buffers)
    for index in tl.static_range(RANK + 1, RANK + 1 + NUM_RANKS):
        ptr = message_ptr(buffers[index % NUM_RANKS], round, RANK, NUM_RANKS, values.dtype)
        tl.store(ptr + offs_d, values, mask if owner is None else mask & (owner == index % NUM_RANKS))
