"""The KV compressor, which pools each group of `ratio` tokens into one vector with a softmax for each channel.

A token's input holds its values and then as many scores. Where groups overlap, each of those has two halves, and a
group pools the first halves of the preceding group's tokens with the second halves of its own.
"""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.deepseek_v4.window_cache import recent_token_ptr, recent_tokens_arg
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_exit, pdl_launch_dependents, pdl_wait
from longstride.kernels.triton.work_lists import (
    TOKEN_BLOCK_SIZE,
    load_num_spans,
    load_offset_in_row,
    load_span,
    work_lists,
)


def compress_kv(
    gpu: Gpu, x: Tensor, window_cache: Tensor, position_bias: Tensor, head_dim: int, layout: Layout
) -> Tensor:
    """Returns [tokens, head_dim]: a group's pooled vector for each token that ends one, and zeros for the others."""
    max_tokens = len(x)
    out = x.new_empty(max_tokens, head_dim)
    ratio, num_values = position_bias.shape
    num_halves = num_values // head_dim

    block_groups = triton.next_power_of_2(triton.cdiv(TOKEN_BLOCK_SIZE.value, ratio))
    block_members = triton.next_power_of_2(num_halves * ratio)
    max_block_d = gpu.block_size(max(16, 2048 // (block_groups * block_members)), interpreted=512)
    block_d = min(triton.next_power_of_2(head_dim), max_block_d)
    num_channel_blocks = triton.cdiv(head_dim, block_d)
    max_items = layout.max_rows + max_tokens // TOKEN_BLOCK_SIZE.value
    (num_programs,) = gpu.persistent_grid(max_items, programs_per_sm=16, second_axis=num_channel_blocks)
    gpu.launch(
        compress_kv_kernel,
        (num_programs, num_channel_blocks),
        recent_tokens_arg(x, window_cache),
        position_bias,
        position_bias.stride(0),
        out,
        work_lists(layout).token_blocks,
        HEAD_DIM=head_dim,
        RATIO=ratio,
        NUM_HALVES=num_halves,
        BLOCK_GROUPS=block_groups,
        BLOCK_MEMBERS=block_members,
        BLOCK_D=block_d,
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def compress_kv_kernel(
    recent,
    bias_ptr,
    bias_stride,
    out_ptr,
    token_blocks,
    HEAD_DIM: tl.constexpr,
    RATIO: tl.constexpr,
    NUM_HALVES: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Pools a block of channels. An item is a token block, and tiles are [groups that end in it, members, channels]."""
    NUM_MEMBERS: tl.constexpr = NUM_HALVES * RATIO
    NUM_VALUES: tl.constexpr = NUM_HALVES * HEAD_DIM
    pdl_launch_dependents()
    offs_t = tl.arange(0, TOKEN_BLOCK_SIZE)[:, None, None]
    member = tl.arange(0, BLOCK_MEMBERS)[None, :, None]
    offs_d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, None, :]
    offs_value = member // RATIO * HEAD_DIM + offs_d
    member_mask = (member < NUM_MEMBERS) & (offs_d < HEAD_DIM)

    for item in range(tl.program_id(0), load_num_spans(token_blocks), tl.num_programs(0)):
        span = load_span(token_blocks, item)
        offset_in_row = load_offset_in_row(token_blocks, item)
        length = tl.minimum(span.num_remaining, TOKEN_BLOCK_SIZE)
        out_ptrs = out_ptr + span.first_token.to(tl.int64) * HEAD_DIM + offs_d
        first_group_end = RATIO - 1 - span.position % RATIO  # the offset in the span of that group's last token

        pdl_wait()
        if first_group_end < length:
            group_end = first_group_end + tl.arange(0, BLOCK_GROUPS)[:, None, None] * RATIO
            member_position = span.position + group_end + 1 - NUM_MEMBERS + member
            is_group = group_end < length
            mask = is_group & (member_position >= 0) & member_mask

            row_first_token = span.first_token - offset_in_row
            row_position = span.position - offset_in_row
            ptrs = recent_token_ptr(recent, span.slot, row_first_token, row_position, member_position) + offs_value
            values = tl.load(ptrs, mask, 0.0)
            scores = tl.load(ptrs + NUM_VALUES, mask, -float("inf"))
            scores += tl.load(bias_ptr + member % RATIO * bias_stride + offs_value, member_mask, 0.0)

            weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
            pooled = tl.sum(weights * values, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
            tl.store(out_ptrs + group_end * HEAD_DIM, pooled, is_group & (offs_d < HEAD_DIM))

        token_out_ptrs = out_ptrs + offs_t * HEAD_DIM
        ends_no_group = (offs_t < length) & ((span.position + offs_t + 1) % RATIO != 0)
        tl.store(token_out_ptrs, 0.0, ends_no_group & (offs_d < HEAD_DIM))
    pdl_exit()
