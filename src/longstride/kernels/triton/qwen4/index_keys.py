"""The keys of Qwen4's indexer: one for each block of `ratio` tokens, which is the mean of theirs."""

import triton
import triton.language as tl

from longstride.kernels.layout import Layout
from longstride.kernels.ops.deepseek_v4 import CompressedKV
from longstride.kernels.ops.qwen4 import RecentTokens
from longstride.kernels.triton.deepseek_v4.compressed_kv import compressed_kv_arg, entry_ptr
from longstride.kernels.triton.deepseek_v4.window_cache import load_recent_token, recent_tokens_arg
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin, store_rounded
from longstride.kernels.triton.rms_norm import inverse_rms
from longstride.kernels.triton.work_lists import load_num_spans, load_offset_in_row, load_span, work_lists
from longstride.kernels.weights import RMSNorm


def store_index_keys(
    gpu: Gpu, k: RecentTokens, cos_sin: RecentTokens, norm: RMSNorm, compressed_k: CompressedKV, layout: Layout
) -> None:
    block_t = gpu.block_size(1, interpreted=128)
    gpu.launch(
        store_index_keys_kernel,
        (triton.cdiv(layout.max_tokens, block_t),),
        recent_tokens_arg(k.step, k.window_cache),
        recent_tokens_arg(cos_sin.step, cos_sin.window_cache),
        norm.weight,
        float(norm.eps),
        compressed_kv_arg(gpu, compressed_k, layout),
        work_lists(layout).tokens,
        RATIO=compressed_k.ratio,
        NUM_FREQS=cos_sin.step.shape[1] // 2,
        BLOCK_T=block_t,
        BLOCK_D=triton.next_power_of_2(compressed_k.head_dim),
        num_warps=1,
    )


@triton.jit
def store_index_keys_kernel(
    k,
    cos_sin,
    weight_ptr,
    eps,
    cache,
    tokens,
    RATIO: tl.constexpr,
    NUM_FREQS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Stores the entries of a block of tokens. Each dimension also loads the one with which it rotates."""
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    is_rotary = offs_d < 2 * NUM_FREQS
    offs_partner = (offs_d + NUM_FREQS) % (2 * NUM_FREQS)
    is_token = token < load_num_spans(tokens)
    span = load_span(tokens, tl.where(is_token, token, 0))
    offset_in_row = load_offset_in_row(tokens, tl.where(is_token, token, 0))
    ends_group = is_token & ((span.position + 1) % RATIO == 0)
    mask = ends_group & (offs_d < cache.HEAD_DIM)
    rotary_mask = ends_group & is_rotary
    pdl_begin()

    key = tl.full((BLOCK_T, BLOCK_D), 0, tl.float32)
    partner = tl.full((BLOCK_T, BLOCK_D), 0, tl.float32)
    for distance in tl.static_range(RATIO):
        key += load_recent_token(k, span, offset_in_row, distance, offs_d, mask) / RATIO
        partner += load_recent_token(k, span, offset_in_row, distance, offs_partner, rotary_mask) / RATIO

    inv_rms = inverse_rms(key, cache.HEAD_DIM, eps)
    key *= inv_rms * tl.load(weight_ptr + offs_d, offs_d < cache.HEAD_DIM, 0.0)
    partner *= inv_rms * tl.load(weight_ptr + offs_partner)

    offs_f = offs_d % NUM_FREQS
    cos = load_recent_token(cos_sin, span, offset_in_row, RATIO - 1, offs_f, rotary_mask)
    sin = load_recent_token(cos_sin, span, offset_in_row, RATIO - 1, NUM_FREQS + offs_f, rotary_mask)
    rotated = key * cos + partner * tl.where(offs_d < NUM_FREQS, -sin, sin)
    out_ptrs = entry_ptr(cache, span.slot, span.position // RATIO, ends_group) + offs_d
    store_rounded(out_ptrs, tl.where(is_rotary, rotated, key), mask)
