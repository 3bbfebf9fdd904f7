"""Attention for prefill tokens: FlashAttention-2 (Dao, 2023) over a paged KV cache.

A persistent program takes one chunk of a prefill row at a time, and reads the keys that it sees from first to last.
Blocks of keys begin at fixed positions, so a token's sums do not depend on how its prompt was cut.

With heads wider than MAX_TILE_WIDTH, an item computes all the scores but only a slice of the output's dimensions.
"""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.attention.arguments import MAX_TILE_WIDTH, AttentionArgs
from longstride.kernels.triton.attention.flash import (
    LN_2,
    add_sink,
    flash_attention,
    load_sink,
    store_gated_output,
    visible_key_range,
)
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import cdiv, pdl_exit, pdl_launch_dependents, pdl_wait
from longstride.kernels.triton.tensors import head_ptr
from longstride.kernels.triton.work_lists import chunk_length, load_num_spans, load_span, work_lists


def prefill_attention(
    gpu: Gpu, args: AttentionArgs, layout: Layout, chunk_size: int, out: Tensor, lse: Tensor | None
) -> None:
    """Writes the prefill tokens' part of `out` and, if it is given, of `lse`.

    Both are dense: `out` is [tokens, heads, head_dim] and `lse` [tokens, heads].
    """
    can_pair_heads = args.group_size % 2 == 0 and gpu.fits_hopper_tiles and not args.is_float32
    heads_per_item = 2 if can_pair_heads else 1
    tokens_per_item = chunk_size
    if args.has_wide_heads and not can_pair_heads:
        tokens_per_item = gpu.block_size(16 if args.is_float32 else 32, interpreted=chunk_size // 2)
    block_dv = min(args.block_d, MAX_TILE_WIDTH)
    num_value_slices = triton.cdiv(args.head_dim, block_dv)

    max_items = triton.cdiv(len(out), tokens_per_item) * num_value_slices * args.num_heads // heads_per_item
    gpu.launch(
        prefill_attention_kernel,
        gpu.persistent_grid(max_items, programs_per_sm=8),
        args.q,
        args.kv,
        args.qk_scale,
        args.gate,
        args.sinks,
        out,
        lse,
        work_lists(layout).prefill_chunks,
        args.mask,
        NUM_HEADS=args.num_heads,
        CHUNK_SIZE=chunk_size,
        TOKENS_PER_ITEM=tokens_per_item,
        HEADS_PER_ITEM=heads_per_item,
        NUM_VALUE_SLICES=num_value_slices,
        BLOCK_N=args.block_n(gpu),
        BLOCK_D=args.block_d,
        BLOCK_DV=block_dv,
        num_warps=4 * heads_per_item,
        num_stages=_num_stages(gpu, args),
    )


def _num_stages(gpu: Gpu, args: AttentionArgs) -> int:
    """Returns the depth of the pipeline for which there is shared memory."""
    if args.is_float32:
        return 1
    if args.has_wide_heads:
        return 2 if gpu.fits_hopper_tiles and not args.is_fp8_cache else 1
    return 3 if gpu.fits_hopper_tiles or not args.is_fp8_cache else 1


@triton.jit
def prefill_attention_kernel(
    queries,
    kv,
    qk_scale,
    gate,
    sinks_ptr,
    out_ptr,
    lse_ptr,
    prefill_chunks,
    attention_mask,
    NUM_HEADS: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    TOKENS_PER_ITEM: tl.constexpr,
    HEADS_PER_ITEM: tl.constexpr,
    NUM_VALUE_SLICES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
):
    """Computes prefill attention. An item is some of a chunk's tokens, in HEADS_PER_ITEM heads that share a KV head."""
    BLOCK_M: tl.constexpr = HEADS_PER_ITEM * TOKENS_PER_ITEM
    NUM_HEAD_TILES: tl.constexpr = NUM_HEADS // HEADS_PER_ITEM
    NUM_TOKEN_TILES: tl.constexpr = CHUNK_SIZE // TOKENS_PER_ITEM
    ITEMS_PER_CHUNK: tl.constexpr = NUM_HEAD_TILES * NUM_VALUE_SLICES * NUM_TOKEN_TILES
    GROUP_SIZE: tl.constexpr = NUM_HEADS // kv.NUM_HEADS
    pdl_launch_dependents()
    num_chunks = load_num_spans(prefill_chunks)
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]

    for item in range(tl.program_id(0), num_chunks * ITEMS_PER_CHUNK, tl.num_programs(0)):
        # A row's last chunks see the most keys, so they start first.
        chunk = load_span(prefill_chunks, num_chunks - 1 - item // ITEMS_PER_CHUNK)
        length = chunk_length(chunk, CHUNK_SIZE)
        first_head = item % NUM_HEAD_TILES * HEADS_PER_ITEM
        first_value_dim = item // NUM_HEAD_TILES % NUM_VALUE_SLICES * BLOCK_DV
        token_tile = item // (NUM_HEAD_TILES * NUM_VALUE_SLICES) % NUM_TOKEN_TILES
        offset = token_tile * TOKENS_PER_ITEM + offs_m % TOKENS_PER_ITEM
        token = chunk.first_token + offset
        head = first_head + offs_m // TOKENS_PER_ITEM
        is_token = offset < length

        pdl_wait()
        q = tl.load(head_ptr(queries, token, head) + offs_d, is_token & (offs_d < kv.HEAD_DIM), 0.0)
        start_key, end_key = visible_key_range(chunk.position, length, chunk.num_remaining, attention_mask)
        out, lse = flash_attention(
            q,
            q_positions=chunk.position + offset,
            kv=kv,
            slot=chunk.slot,
            kv_head=first_head // GROUP_SIZE,
            qk_scale=qk_scale,
            attention_mask=attention_mask,
            base_key=0,
            start_block=start_key // BLOCK_N,
            end_block=cdiv(end_key, BLOCK_N),
            end_key=end_key,
            first_value_dim=first_value_dim,
            BLOCK_DV=BLOCK_DV,
            BLOCK_N=BLOCK_N,
            PARTITION_SIZE=BLOCK_N,
            NUM_SPLITS=1,
        )
        lse = lse[:, None]
        if sinks_ptr is not None:
            out, lse = add_sink(out, lse, load_sink(sinks_ptr, head))

        offs_dv = first_value_dim + tl.arange(0, BLOCK_DV)[None, :]
        out_mask = is_token & (offs_dv < kv.HEAD_DIM)
        store_gated_output(out_ptr, out, gate, token, head, offs_dv, out_mask, NUM_HEADS, kv.HEAD_DIM)
        if lse_ptr is not None:
            tl.store(lse_ptr + token * NUM_HEADS + head, lse * LN_2, is_token)
    pdl_exit()
