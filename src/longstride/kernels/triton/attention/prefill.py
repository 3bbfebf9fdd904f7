"""Attention for prefill tokens: FlashAttention-2 (Dao, 2023) over a paged KV cache.

A persistent program takes one chunk of a prefill row at a time, and reads the keys that it sees from first to last.
Blocks of keys begin at fixed positions, so a token's sums do not depend on how its prompt was cut.
"""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.attention.arguments import AttentionArgs
from longstride.kernels.triton.attention.flash import LN_2, flash_attention, store_gated_output, visible_key_range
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
    is_pipelined = not args.is_float32 and (gpu.fits_hopper_tiles or not args.is_fp8_cache)

    max_items = triton.cdiv(len(out), chunk_size) * args.num_heads // heads_per_item
    gpu.launch(
        prefill_attention_kernel,
        gpu.persistent_grid(max_items, programs_per_sm=8),
        args.q,
        args.kv,
        args.qk_scale,
        args.gate,
        out,
        lse,
        work_lists(layout).prefill_chunks,
        args.mask,
        NUM_HEADS=args.num_heads,
        CHUNK_SIZE=chunk_size,
        HEADS_PER_ITEM=heads_per_item,
        BLOCK_N=args.block_n(gpu),
        BLOCK_D=args.block_d,
        num_warps=4 * heads_per_item,
        num_stages=3 if is_pipelined else 1,
    )


@triton.jit
def prefill_attention_kernel(
    queries,
    kv,
    qk_scale,
    gate,
    out_ptr,
    lse_ptr,
    prefill_chunks,
    attention_mask,
    NUM_HEADS: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    HEADS_PER_ITEM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Computes prefill attention. An item is one chunk's tokens in HEADS_PER_ITEM heads that share a KV head."""
    BLOCK_M: tl.constexpr = HEADS_PER_ITEM * CHUNK_SIZE
    ITEMS_PER_CHUNK: tl.constexpr = NUM_HEADS // HEADS_PER_ITEM
    GROUP_SIZE: tl.constexpr = NUM_HEADS // kv.NUM_HEADS
    pdl_launch_dependents()
    num_chunks = load_num_spans(prefill_chunks)
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]

    for item in range(tl.program_id(0), num_chunks * ITEMS_PER_CHUNK, tl.num_programs(0)):
        # A row's last chunks see the most keys, so they start first.
        chunk = load_span(prefill_chunks, num_chunks - 1 - item // ITEMS_PER_CHUNK)
        length = chunk_length(chunk, CHUNK_SIZE)
        first_head = item % ITEMS_PER_CHUNK * HEADS_PER_ITEM
        offset = offs_m % CHUNK_SIZE
        token = chunk.first_token + offset
        head = first_head + offs_m // CHUNK_SIZE
        is_token = offset < length
        q_mask = is_token & (offs_d < kv.HEAD_DIM)

        pdl_wait()
        q = tl.load(head_ptr(queries, token, head) + offs_d, q_mask, 0.0)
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
            BLOCK_N=BLOCK_N,
            PARTITION_SIZE=BLOCK_N,
            NUM_SPLITS=1,
        )

        store_gated_output(out_ptr, out, gate, token, head, offs_d, q_mask, NUM_HEADS, kv.HEAD_DIM)
        if lse_ptr is not None:
            tl.store(lse_ptr + token * NUM_HEADS + head, lse[:, None] * LN_2, is_token)
    pdl_exit()
