"""Rotary positions on adjacent pairs at a vector's end, as latent attention has them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, store_rounded, to_float32
from longstride.kernels.triton.rms_norm import inverse_rms
from longstride.kernels.triton.tensors import head_ptr, heads_arg


def turn(
    gpu: Gpu, x: Tensor, weight: Tensor | None, eps: float | None, rotary: Tensor, live: Tensor, dtype: torch.dtype
) -> Tensor:
    """Dense [tokens, heads, size], which with `eps` are first normalised."""
    (tokens, heads, size), out = x.shape, x.new_empty(x.shape, dtype=dtype)
    dims = triton.next_power_of_2(size)
    tile = gpu.block_size(2048 // dims, interpreted=gpu.items_per_program(tokens * heads, dims))
    gpu.launch(
        _turn, (triton.cdiv(tokens * heads, tile),),
        heads_arg(x), weight, None if eps is None else float(eps), rotary, out, live,
        heads, size, rotary.shape[2], tile, dims, enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit
def _turn(
    x, weight, eps, rotary, out, live,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    row, dim = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DIMS)[None, :]
    scale = 1.0 if weight is None else tl.load(weight + dim, dim < SIZE, 0.0)  # no kernel writes it
    pdl_begin()
    token = row // HEADS
    counted = token < tl.load(live)
    values = to_float32(tl.load(head_ptr(x, token, row % HEADS) + dim, counted & (dim < SIZE), 0.0))
    cos, sin = load_angles(rotary, tl.where(counted, token, 0), SIZE, PAIRS, DIMS)
    if eps is not None:
        values = values * inverse_rms(values, SIZE, eps) * scale
    store_rounded(out + row.to(tl.int64) * SIZE + dim, turned(values, cos, sin), counted & (dim < SIZE))


@device_function
def pair_frequencies(SIZE: tl.constexpr, PAIRS: tl.constexpr, DIMS: tl.constexpr):
    """Which frequency each of a vector's pairs takes, and whether it turns at all: [1, DIMS / 2]."""
    index = tl.arange(0, DIMS // 2)[None, :] - (SIZE // 2 - PAIRS)
    return index, (index >= 0) & (index < PAIRS)


@device_function
def load_angles(rotary, token, SIZE: tl.constexpr, PAIRS: tl.constexpr, DIMS: tl.constexpr):
    index, turns = pair_frequencies(SIZE, PAIRS, DIMS)
    place = rotary + token * (2 * PAIRS) + index
    return tl.load(place, turns, 1.0), tl.load(place + PAIRS, turns, 0.0)


@device_function
def turned(x, cos, sin):
    ROWS: tl.constexpr = x.shape[-2]
    DIMS: tl.constexpr = x.shape[-1]
    even, odd = tl.split(tl.reshape(x, (x.numel // (ROWS * DIMS), ROWS, DIMS // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape)
