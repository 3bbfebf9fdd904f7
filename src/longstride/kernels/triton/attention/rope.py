"""Rotary position embedding (RoPE; Su et al., 2021), in the GPT-NeoX style: dimension i pairs with i + NUM_FREQS.

`rope_cos_sin_kernel` computes the step's cosines and sines once, for all layers. `rope_and_cache_kernel` fuses a
layer's QK norm, RoPE and KV cache write. `rope_kernel` is for a layer that has only queries.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.attention import KVCache, QueryScaling
from longstride.kernels.triton.fp8 import store_fp8, view_as_fp8
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, load_before_wait, pdl_begin, store_rounded, to_float32
from longstride.kernels.triton.rms_norm import inverse_rms
from longstride.kernels.triton.tensors import head_ptr, heads_arg
from longstride.kernels.triton.work_lists import load_span, work_lists
from longstride.kernels.weights import RMSNorm


class _NormArg(NamedTuple):
    """An RMSNorm, as one kernel argument."""

    weight_ptr: Tensor
    eps: float


def _norm_arg(norm: RMSNorm | None) -> _NormArg | None:
    return None if norm is None else _NormArg(norm.weight, norm.eps)


class _PageTableArg(NamedTuple):
    """What finds each token's page in a cache that has a page table of its own, as one kernel argument."""

    page_table_ptr: Tensor
    page_table_stride: int
    tokens: Tensor  # the work list
    POSITIONS_PER_PAGE: tl.constexpr


class _QueryScalingArg(NamedTuple):
    """A `QueryScaling` and the positions that it reads, as one kernel argument."""

    positions_ptr: Tensor
    beta: float
    PERIOD: tl.constexpr


def _query_scaling_arg(scaling: QueryScaling | None, layout: Layout) -> _QueryScalingArg | None:
    if scaling is None:
        return None
    return _QueryScalingArg(layout.positions, float(scaling.beta), tl.constexpr(scaling.period))


def rope_cos_sin(gpu: Gpu, inv_freq: Tensor, scale: float, layout: Layout) -> Tensor:
    """Returns the scaled cosines and sines of every token's angles: [tokens, 2, frequencies]."""
    num_freqs = len(inv_freq)
    cos_sin = inv_freq.new_empty(layout.max_tokens, 2, num_freqs)
    block_t = gpu.block_size(4, interpreted=256)
    gpu.launch(
        rope_cos_sin_kernel,
        (triton.cdiv(layout.max_tokens, block_t),),
        inv_freq,
        float(scale),
        layout.positions,
        cos_sin,
        layout.max_tokens,
        NUM_FREQS=num_freqs,
        BLOCK_T=block_t,
        BLOCK_F=triton.next_power_of_2(num_freqs),
    )
    return cos_sin


@triton.jit(do_not_specialize=["max_tokens"])
def rope_cos_sin_kernel(
    inv_freq_ptr,
    scale,
    positions_ptr,
    cos_sin_ptr,
    max_tokens,
    NUM_FREQS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_F: tl.constexpr,
):
    """Computes the cosines and sines of a block of tokens."""
    pdl_begin()
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    offs_f = tl.arange(0, BLOCK_F)[None, :]

    positions = tl.load(positions_ptr + token, token < max_tokens, 0).to(tl.float32)
    inv_freq = tl.load(inv_freq_ptr + offs_f, offs_f < NUM_FREQS, 0)
    mask = (token < max_tokens) & (offs_f < NUM_FREQS)
    store_cos_sin(cos_sin_ptr, positions * inv_freq, scale, token, offs_f, mask, NUM_FREQS)


@device_function
def store_cos_sin(cos_sin_ptr, angles, scale, token, offs_f, mask, NUM_FREQS: tl.constexpr):
    cos_ptrs = cos_sin_ptr + token * 2 * NUM_FREQS + offs_f
    tl.store(cos_ptrs, scale * tl.cos(angles), mask)
    tl.store(cos_ptrs + NUM_FREQS, scale * tl.sin(angles), mask)


def _tile_tokens(gpu: Gpu, head_dim: int) -> int:
    """Returns enough tokens for each thread to load 16 bytes. It shapes a norm's sum, so the tier has no say."""
    return gpu.block_size(max(4, 1024 // int(triton.next_power_of_2(head_dim))), interpreted=128)


def rope(gpu: Gpu, q: Tensor, norm: RMSNorm | None, cos_sin: Tensor) -> Tensor:
    """Returns q normalized and rotated, and dense."""
    max_tokens, num_heads, head_dim = q.shape
    q_out = q.new_empty(q.shape)
    block_t = _tile_tokens(gpu, head_dim)
    gpu.launch(
        rope_kernel,
        (triton.cdiv(max_tokens, block_t), num_heads),
        heads_arg(q),
        _norm_arg(norm),
        cos_sin,
        max_tokens,
        q_out,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        NUM_FREQS=cos_sin.shape[2],
        BLOCK_T=block_t,
        BLOCK_D=triton.next_power_of_2(head_dim),
    )
    return q_out


@triton.jit(do_not_specialize=["max_tokens"])
def rope_kernel(
    queries,
    norm,
    cos_sin_ptr,
    max_tokens,
    q_out_ptr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_FREQS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Processes one head of a block of tokens."""
    pdl_begin()
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    head = tl.program_id(1)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask = (token < max_tokens) & (offs_d < HEAD_DIM)
    cos_sin_ptr += token * 2 * NUM_FREQS

    q = _norm_and_rope(head_ptr(queries, token, head), norm, cos_sin_ptr, offs_d, mask, HEAD_DIM, NUM_FREQS)
    store_rounded(q_out_ptr + (token * NUM_HEADS + head) * HEAD_DIM + offs_d, q, mask)


def rope_and_cache(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qk_norms: tuple[RMSNorm, RMSNorm] | None,
    v_norm: RMSNorm | None,
    query_scaling: QueryScaling | None,
    cos_sin: Tensor,
    kv_cache: KVCache,
    layout: Layout,
) -> Tensor:
    """Normalizes and rotates q and k, writes k and v to the cache, and returns the new q, which is dense."""
    max_tokens, num_heads, head_dim = q.shape
    q_out = q.new_empty(q.shape)

    q_norm, k_norm = qk_norms or (None, None)

    own_pages = None
    if kv_cache.page_table is not None:
        own_pages = _PageTableArg(
            page_table_ptr=kv_cache.page_table,
            page_table_stride=kv_cache.page_table.stride(0),
            tokens=work_lists(layout).tokens,
            POSITIONS_PER_PAGE=tl.constexpr(layout.sequences.page_size * layout.sequences.dcp_size),
        )

    k_cache = kv_cache.keys
    v_cache = kv_cache.values
    k_scale = None
    v_scale = None
    if kv_cache.scales:
        k_cache = view_as_fp8(gpu, k_cache)
        v_cache = view_as_fp8(gpu, v_cache)
        k_scale, v_scale = map(float, kv_cache.scales)

    block_t = _tile_tokens(gpu, head_dim)
    gpu.launch(
        rope_and_cache_kernel,
        (triton.cdiv(max_tokens, block_t), num_heads + kv_cache.num_kv_heads),
        heads_arg(q),
        heads_arg(k),
        heads_arg(v),
        _norm_arg(q_norm),
        _norm_arg(k_norm),
        _norm_arg(v_norm),
        _query_scaling_arg(query_scaling, layout),
        cos_sin,
        layout.slot_mapping,
        own_pages,
        max_tokens,
        q_out,
        k_cache,
        v_cache,
        k_scale,
        v_scale,
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=kv_cache.num_kv_heads,
        HEAD_DIM=head_dim,
        NUM_FREQS=cos_sin.shape[2],
        PAGE_SIZE=k_cache.shape[2],
        BLOCK_T=block_t,
        BLOCK_D=triton.next_power_of_2(head_dim),
    )
    return q_out


@triton.jit(do_not_specialize=["max_tokens"])
def rope_and_cache_kernel(
    queries,
    keys,
    values,
    q_norm,
    k_norm,
    v_norm,
    query_scaling,
    cos_sin_ptr,
    slot_mapping_ptr,
    own_pages,
    max_tokens,
    q_out_ptr,
    k_cache_ptr,
    v_cache_ptr,
    k_scale,
    v_scale,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_FREQS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Processes one head of a block of tokens. The grid's second axis holds the query heads and then the KV heads."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    if own_pages is not None:
        own_page = _load_own_page(own_pages, tl.minimum(token, max_tokens - 1))

    pdl_begin()
    head = tl.program_id(1)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask = (token < max_tokens) & (offs_d < HEAD_DIM)
    cos_sin_ptr += token * 2 * NUM_FREQS

    if head < NUM_HEADS:
        q = _norm_and_rope(head_ptr(queries, token, head), q_norm, cos_sin_ptr, offs_d, mask, HEAD_DIM, NUM_FREQS)
        if query_scaling is not None:
            num_periods = tl.load(query_scaling.positions_ptr + token, token < max_tokens, 0) // query_scaling.PERIOD
            q *= 1 + query_scaling.beta * tl.log(1 + num_periods.to(tl.float32))
        store_rounded(q_out_ptr + (token * NUM_HEADS + head) * HEAD_DIM + offs_d, q, mask)
    else:
        kv_head = head - NUM_HEADS
        cache_index = tl.load(slot_mapping_ptr + token, token < max_tokens, -1).to(tl.int64)
        v = tl.load(head_ptr(values, token, kv_head) + offs_d, mask, 0.0)
        if v_norm is not None:
            v = to_float32(v)
            v = v * inverse_rms(v, HEAD_DIM, v_norm.eps) * tl.load(v_norm.weight_ptr + offs_d, offs_d < HEAD_DIM, 0.0)
        k = _norm_and_rope(head_ptr(keys, token, kv_head), k_norm, cos_sin_ptr, offs_d, mask, HEAD_DIM, NUM_FREQS)

        page = cache_index // PAGE_SIZE if own_pages is None else own_page
        offs_cache = ((page * NUM_KV_HEADS + kv_head) * PAGE_SIZE + cache_index % PAGE_SIZE) * HEAD_DIM + offs_d
        k_ptrs = k_cache_ptr + offs_cache
        cache_mask = mask & (cache_index >= 0)
        if k_scale is None:
            store_rounded(k_ptrs, k, cache_mask)
            store_rounded(v_cache_ptr + offs_cache, to_float32(v), cache_mask)
        else:
            store_fp8(k_ptrs, k, k_scale, cache_mask)
            store_fp8(v_cache_ptr + offs_cache, to_float32(v), v_scale, cache_mask)


@device_function
def _load_own_page(own_pages, token):
    """Loads each token's page. A padding token's record is an earlier step's, so it too lies inside the table."""
    span = load_span(own_pages.tokens, token)
    slot_pages_ptr = own_pages.page_table_ptr + span.slot.to(tl.int64) * own_pages.page_table_stride
    return load_before_wait(slot_pages_ptr + span.position // own_pages.POSITIONS_PER_PAGE).to(tl.int64)


@device_function
def _norm_and_rope(x_ptr, norm, cos_sin_ptr, offs_d, mask, HEAD_DIM: tl.constexpr, NUM_FREQS: tl.constexpr):
    """Loads one head of each token, applies its RMSNorm if it has one, and rotates it, in float32."""
    ROTARY_DIM: tl.constexpr = 2 * NUM_FREQS
    is_rotary = offs_d < ROTARY_DIM
    offs_paired = (offs_d + NUM_FREQS) % ROTARY_DIM
    x = to_float32(tl.load(x_ptr + offs_d, mask, 0.0))
    x_paired = to_float32(tl.load(x_ptr + offs_paired, mask & is_rotary, 0.0))
    cos = tl.load(cos_sin_ptr + offs_d % NUM_FREQS, mask & is_rotary, 1.0)
    sin = tl.load(cos_sin_ptr + NUM_FREQS + offs_d % NUM_FREQS, mask & is_rotary, 0.0)

    if norm is not None:
        weight = tl.load(norm.weight_ptr + offs_d, offs_d < HEAD_DIM, 0.0)
        weight_paired = tl.load(norm.weight_ptr + offs_paired)
        inv_rms = inverse_rms(x, HEAD_DIM, norm.eps)
        x = x * inv_rms * weight
        x_paired = x_paired * inv_rms * weight_paired

    x_rotated_half = tl.where(offs_d < NUM_FREQS, -x_paired, x_paired)
    return tl.fma(x, cos, x_rotated_half * sin)
