"""The FlashAttention loop over one slot's paged keys, and the epilogue, which prefill and decode share.

The loop is that of FlashAttention-2 (Dao, 2023). For each block of keys it computes the scores, updates each query's
running max and running sum, rescales the accumulator and adds the weighted values. Exponentials are to base 2.

Keys are numbered as this rank holds them: key j has the position j * DCP_SIZE + DCP_RANK.
"""

import math

import triton.language as tl

from longstride.kernels.triton.fp8 import from_fp8
from longstride.kernels.triton.primitives import (
    device_function,
    dot,
    on_nvidia,
    round_to,
    sigmoid,
    store_rounded,
    to_float32,
)
from longstride.kernels.triton.tensors import head_ptr

LN_2 = tl.constexpr(math.log(2))

# The running max starts here and not at -inf, so that a block with no visible key gives no NaN.
MIN_RUNNING_MAX = tl.constexpr(-1e30)


@device_function
def visible_key_range(position, length, num_remaining, attention_mask):
    """Returns the first key that any of `length` tokens from `position` on sees, and one past the last.

    Their row ends `num_remaining` tokens after `position`.
    """
    start = position * 0
    end = position + (length if attention_mask.CAUSAL else num_remaining)
    if attention_mask.SLIDING_WINDOW:
        start = tl.maximum(position + 1 - attention_mask.SLIDING_WINDOW, 0)
        end = tl.minimum(end, position + length - 1 + attention_mask.SLIDING_WINDOW)

    # Count this rank's keys below each of the two positions.
    rounding = attention_mask.DCP_SIZE - 1 - attention_mask.DCP_RANK
    start_key = (start + rounding) // attention_mask.DCP_SIZE
    end_key = (end + rounding) // attention_mask.DCP_SIZE
    return start_key, end_key


@device_function
def flash_attention(
    q,
    q_positions,
    kv,
    slot,
    kv_head,
    qk_scale,
    attention_mask,
    base_key,
    start_block,
    end_block,
    end_key,
    first_value_dim,
    BLOCK_DV: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTITION_SIZE: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
):
    """Returns the attention of a [BLOCK_M, BLOCK_D] tile of queries over some keys below `end_key`, and its base-2 LSE.

    From `base_key` on, the keys are cut into partitions, of which the loop takes one in every NUM_SPLITS. Those are cut
    into blocks of BLOCK_N, and it visits the blocks from `start_block` up to `end_block`. A block of which a query sees
    nothing leaves that query's sums exactly as they were.

    The result holds BLOCK_DV of the values' dimensions, from `first_value_dim` on.
    """
    BLOCK_M: tl.constexpr = q.shape[0]
    BLOCK_D: tl.constexpr = q.shape[1]
    BLOCKS_PER_PARTITION: tl.constexpr = PARTITION_SIZE // BLOCK_N
    PAGE_SIZE: tl.constexpr = kv.PAGE_SIZE.value  # the interpreter cannot take an int modulo a wrapped constant
    if kv.v_scale is not None and q.dtype == tl.bfloat16:
        q = to_float32(q).to(tl.float16)  # FP8 converts to float16 in one instruction
    offs_n = tl.arange(0, BLOCK_N)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    offs_dv = first_value_dim + tl.arange(0, BLOCK_DV)[None, :]
    slot_pages_ptr = kv.page_table_ptr + slot.to(tl.int64) * kv.page_table_stride

    running_max = tl.full((BLOCK_M,), MIN_RUNNING_MAX, tl.float32)
    running_sum = tl.full((BLOCK_M,), 0, tl.float32)
    acc = tl.full((BLOCK_M, BLOCK_DV), 0, tl.float32)
    for block in range(start_block, end_block):
        partition_start = base_key + block // BLOCKS_PER_PARTITION * (PARTITION_SIZE * NUM_SPLITS)
        start_n = partition_start + block % BLOCKS_PER_PARTITION * BLOCK_N
        page = tl.load(slot_pages_ptr + start_n // PAGE_SIZE).to(tl.int64)
        block_offset = ((page * kv.NUM_HEADS + kv_head) * PAGE_SIZE + start_n % PAGE_SIZE) * kv.HEAD_DIM
        offs_k = offs_n[:, None] * kv.HEAD_DIM + offs_d
        offs_v = offs_n[:, None] * kv.HEAD_DIM + offs_dv
        is_written = offs_n[:, None] < end_key - start_n

        k = load_kv(kv.k_ptr + block_offset + offs_k, is_written & (offs_d < kv.HEAD_DIM), q.dtype)
        scores = dot(q, tl.trans(k))
        is_visible = _is_visible(q_positions, start_n, offs_n, end_key, attention_mask)
        scores = tl.where(is_visible, scores * qk_scale, -float("inf"))

        new_max = tl.maximum(running_max, tl.max(scores, 1))
        p = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        v = load_kv(kv.v_ptr + block_offset + offs_v, is_written & (offs_dv < kv.HEAD_DIM), q.dtype)
        acc = dot(round_to(p, v.dtype), v, acc * rescale[:, None])
        running_sum = running_sum * rescale + tl.sum(p, 1)
        running_max = new_max

    v_scale = 1.0 if kv.v_scale is None else kv.v_scale
    out_scale = v_scale / running_sum
    out = acc * tl.where(running_sum > 0, out_scale, 0)[:, None]
    lse = running_max + tl.log2(running_sum)
    return out, lse


@device_function
def load_sink(sinks_ptr, head):
    """Loads the score of a head's attention sink, in base 2."""
    return tl.load(sinks_ptr + head) / LN_2


@device_function
def add_sink(out, lse, sink):
    """Returns an output and its base-2 LSE once the softmax has one more key, whose value is zero."""
    max_lse = tl.maximum(tl.maximum(lse, sink), MIN_RUNNING_MAX)
    weight = tl.exp2(lse - max_lse)
    total = weight + tl.exp2(sink - max_lse)
    return out * (weight / total), max_lse + tl.log2(total)


@device_function
def _is_visible(q_positions, start_n, offs_n, end_key, attention_mask):
    """Returns whether each query sees each key of the block that begins at `start_n`."""
    k_positions = (start_n + offs_n[None, :]) * attention_mask.DCP_SIZE + attention_mask.DCP_RANK
    distance = q_positions - k_positions
    is_visible = distance >= 0 if attention_mask.CAUSAL else offs_n[None, :] < end_key - start_n
    if attention_mask.SLIDING_WINDOW:
        is_visible = is_visible & (tl.abs(distance) < attention_mask.SLIDING_WINDOW)
    return is_visible


@device_function
def load_kv(ptrs, mask, dtype: tl.constexpr):
    """Loads a tile of keys or values as `dtype`. Those of an FP8 cache are converted, but not scaled."""
    tile = tl.load(ptrs, mask, 0.0)
    if tile.dtype != dtype:
        tile = from_fp8(tile, dtype)
        if dtype == tl.float16 and on_nvidia(8):
            # Without this barrier Triton converts after reading shared memory, a byte at a time.
            tile = tl.inline_asm_elementwise("", "=r,0", [tile], tl.float16, is_pure=False, pack=2)
    return tile


@device_function
def store_gated_output(out_ptr, out, gate, token, head, offs_d, mask, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr):
    """Multiplies by the sigmoid of the output gate, if there is one, and stores to dense [tokens, heads, head_dim]."""
    if gate is not None:
        gate_logits = tl.load(head_ptr(gate, token, head) + offs_d, mask, 0.0)
        out *= sigmoid(to_float32(gate_logits))
    out_ptrs = out_ptr + (token.to(tl.int64) * NUM_HEADS + head) * HEAD_DIM + offs_d
    store_rounded(out_ptrs, out, mask)
