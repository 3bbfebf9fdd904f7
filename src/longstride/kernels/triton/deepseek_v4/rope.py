"""RoPE as DeepSeek-V4's attention applies it: to adjacent pairs (the GPT-J style) in a head's last dimensions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, load_before_wait, pdl_begin, store_rounded, to_float32
from longstride.kernels.triton.rms_norm import inverse_rms
from longstride.kernels.triton.tensors import head_ptr, heads_arg


def rms_norm_rope(
    gpu: Gpu,
    x: Tensor,
    cos_sin: Tensor,
    num_tokens: Tensor,
    out_dtype: torch.dtype,
    *,
    norm_eps: float | None = None,
    norm_weight: Tensor | None = None,
) -> Tensor:
    """Returns dense, rotated [tokens, heads, head_dim]. With `norm_eps`, each head passes through an RMSNorm first."""
    max_tokens, num_heads, head_dim = x.shape
    out = x.new_empty(x.shape, dtype=out_dtype)
    num_vectors = max_tokens * num_heads
    block_d = triton.next_power_of_2(head_dim)
    block_m = gpu.block_size(2048 // block_d, interpreted=gpu.items_per_program(num_vectors, block_d))
    gpu.launch(
        rms_norm_rope_kernel,
        (triton.cdiv(num_vectors, block_m),),
        heads_arg(x),
        norm_weight,
        None if norm_eps is None else float(norm_eps),
        cos_sin,
        out,
        num_tokens,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        NUM_FREQS=cos_sin.shape[2],
        BLOCK_M=block_m,
        BLOCK_D=block_d,
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def rms_norm_rope_kernel(
    heads,
    weight_ptr,
    eps,
    cos_sin_ptr,
    out_ptr,
    num_tokens_ptr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_FREQS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Normalizes and rotates BLOCK_M (token, head) pairs."""
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    weight = 1.0 if weight_ptr is None else tl.load(weight_ptr + offs_d, offs_d < HEAD_DIM, 0.0)  # no kernel writes it
    token = offs_m // NUM_HEADS
    is_token = token < load_before_wait(num_tokens_ptr)
    pdl_begin()

    x_ptrs = head_ptr(heads, token, offs_m % NUM_HEADS) + offs_d
    mask = is_token & (offs_d < HEAD_DIM)
    x = to_float32(tl.load(x_ptrs, mask, 0.0))
    cos, sin = load_cos_sin(cos_sin_ptr, tl.where(is_token, token, 0), HEAD_DIM, NUM_FREQS, BLOCK_D)

    if eps is not None:
        x = x * inverse_rms(x, HEAD_DIM, eps) * weight
    store_rounded(out_ptr + offs_m.to(tl.int64) * HEAD_DIM + offs_d, rotate_pairs(x, cos, sin), mask)


@device_function
def pair_frequencies(HEAD_DIM: tl.constexpr, NUM_FREQS: tl.constexpr, BLOCK_D: tl.constexpr):
    """Returns the index of each pair's frequency, and whether the pair is rotated at all. Both are [1, BLOCK_D / 2]."""
    NUM_UNROTATED: tl.constexpr = HEAD_DIM // 2 - NUM_FREQS
    offs_f = tl.arange(0, BLOCK_D // 2)[None, :] - NUM_UNROTATED
    is_rotary = (offs_f >= 0) & (offs_f < NUM_FREQS)
    return offs_f, is_rotary


@device_function
def load_cos_sin(cos_sin_ptr, token, HEAD_DIM: tl.constexpr, NUM_FREQS: tl.constexpr, BLOCK_D: tl.constexpr):
    """Loads a token's cosine and sine for each pair. Those of a pair that is not rotated are 1 and 0."""
    offs_f, is_rotary = pair_frequencies(HEAD_DIM, NUM_FREQS, BLOCK_D)
    cos_ptrs = cos_sin_ptr + token * (2 * NUM_FREQS) + offs_f
    cos = tl.load(cos_ptrs, is_rotary, 1.0)
    sin = tl.load(cos_ptrs + NUM_FREQS, is_rotary, 0.0)
    return cos, sin


@device_function
def rotate_pairs(x, cos, sin):
    """Rotates the adjacent pairs along the last axis of a tile, which in the interpreter may have an axis of items."""
    BLOCK_M: tl.constexpr = x.shape[-2]
    BLOCK_D: tl.constexpr = x.shape[-1]
    NUM_ITEMS: tl.constexpr = x.numel // (BLOCK_M * BLOCK_D)
    even, odd = tl.split(tl.reshape(x, (NUM_ITEMS, BLOCK_M, BLOCK_D // 2, 2)))
    rotated_even = even * cos - odd * sin
    rotated_odd = odd * cos + even * sin
    return tl.reshape(tl.join(rotated_even, rotated_odd), x.shape)
