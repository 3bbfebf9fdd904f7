"""Rotary positions: the step's table of angles, and the kernel that turns queries and keys and fills the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.attention import KVCache
from longstride.kernels.triton.fp8 import store_fp8, view_as_fp8
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, store_rounded, to_float32
from longstride.kernels.triton.rms_norm import inverse_rms
from longstride.kernels.triton.tensors import head_ptr, heads_arg
from longstride.kernels.weights import RMSNorm


def rotary(gpu: Gpu, frequencies: Tensor, scale: float, layout: Layout) -> Tensor:
    tokens, count = layout.max_tokens, len(frequencies)
    out = frequencies.new_empty(tokens, 2, count)
    tile = gpu.block_size(4, interpreted=256)
    gpu.launch(
        _angles, (triton.cdiv(tokens, tile),),
        frequencies, float(scale), layout.positions, out, tokens, count, tile, triton.next_power_of_2(count),
    )  # fmt: skip
    return out


def rope_and_cache(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, norms: tuple[RMSNorm, RMSNorm] | None, angles: Tensor, cache: KVCache,
    layout: Layout,
) -> Tensor:  # fmt: skip
    tokens, heads, size = q.shape
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    q_norm, k_norm = [(norm.weight, norm.eps) for norm in norms] if norms else (None, None)
    keys, values = (view_as_fp8(gpu, part) if cache.scales else part for part in (cache.keys, cache.values))
    scales = tuple(map(float, cache.scales)) if cache.scales else None
    tile = gpu.block_size(4, interpreted=128)
    gpu.launch(
        _rotate_and_store, (triton.cdiv(tokens, tile), heads + cache.heads),
        heads_arg(q), heads_arg(k), heads_arg(v), q_norm, k_norm, angles, layout.slot_mapping, tokens, out,
        keys, values, scales, heads, cache.heads, size, angles.shape[2], cache.keys.shape[2],
        tile, triton.next_power_of_2(size),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _angles(frequencies, scale, positions, out, tokens, COUNT: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr):
    pdl_begin()
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    index = tl.arange(0, BLOCK)[None, :]
    angle = tl.load(positions + token, token < tokens, 0).to(tl.float32) * tl.load(
        frequencies + index, index < COUNT, 0
    )
    mask = (token < tokens) & (index < COUNT)
    tl.store(out + token * 2 * COUNT + index, scale * tl.cos(angle), mask)
    tl.store(out + token * 2 * COUNT + COUNT + index, scale * tl.sin(angle), mask)


@triton.jit(do_not_specialize=["tokens"])
def _rotate_and_store(
    q, k, v, q_norm, k_norm, angles, cells, tokens, out, keys, values, scales,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, PAGE: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pdl_begin()
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    head = tl.program_id(1)
    dim = tl.arange(0, BLOCK)[None, :]
    mask = (token < tokens) & (dim < SIZE)
    angles += token * 2 * PAIRS
    if head < HEADS:
        query = _rotate(head_ptr(q, token, head), q_norm, angles, dim, mask, SIZE, PAIRS)
        store_rounded(out + (token * HEADS + head) * SIZE + dim, query, mask)
    else:
        head -= HEADS
        cell = tl.load(cells + token, token < tokens, -1).to(tl.int64)
        value = tl.load(head_ptr(v, token, head) + dim, mask)
        key = _rotate(head_ptr(k, token, head), k_norm, angles, dim, mask, SIZE, PAIRS)
        place = ((cell // PAGE * KV_HEADS + head) * PAGE + cell % PAGE) * SIZE + dim
        if scales is None:
            store_rounded(keys + place, key, mask & (cell >= 0))
            tl.store(values + place, value, mask & (cell >= 0))
        else:
            store_fp8(keys + place, key, scales[0], mask & (cell >= 0))
            store_fp8(values + place, to_float32(value), scales[1], mask & (cell >= 0))


@device_function
def _rotate(head, norm, angles, dim, mask, SIZE: tl.constexpr, PAIRS: tl.constexpr):
    turns = dim < 2 * PAIRS
    partner = (dim + PAIRS) % (2 * PAIRS)
    x = to_float32(tl.load(head + dim, mask, 0.0))
    y = to_float32(tl.load(head + partner, mask & turns, 0.0))
    cos = tl.load(angles + dim % PAIRS, mask & turns, 1.0)
    sin = tl.load(angles + PAIRS + dim % PAIRS, mask & turns, 0.0)
    if norm is not None:
        x_weight, y_weight = tl.load(norm[0] + dim, dim < SIZE, 0.0), tl.load(norm[0] + partner)
        scale = inverse_rms(x, SIZE, norm[1])
        x, y = x * scale * x_weight, y * scale * y_weight
    return tl.fma(x, cos, tl.where(dim < PAIRS, -y, y) * sin)
