"""The parts of a vision tower's layer that lie between its GEMMs: the norm, RoPE and attention.

Attention is FlashAttention-2 (Dao, 2023) with no causal mask. A tile's sides are powers of two, so a head such as
Qwen's, of 72 dimensions, is taken as a wide part of 64 and a narrow one of 16, which is far less work than 128.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.multimodal import MultimodalOps
from longstride.kernels.ops.vision_attention import VisionAttention
from longstride.kernels.triton.attention.flash import MIN_RUNNING_MAX
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, dot, pdl_begin, round_to, store_rounded, to_float32
from longstride.kernels.triton.rms_norm import inverse_rms

_MIN_DOT_SIDE = 16


class _AttentionTiles(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int


_HOPPER_TILES = _AttentionTiles(block_m=128, block_n=64, num_warps=8, num_stages=3)
_SMALL_TILES = _AttentionTiles(block_m=128, block_n=64, num_warps=8, num_stages=2)
_FLOAT32_TILES = _AttentionTiles(block_m=32, block_n=32, num_warps=4, num_stages=1)


class TritonVisionOps(TritonBase, MultimodalOps):
    """Replaces the vision tower's ops in torch. No kernel is compiled again for another size of image."""

    def vision_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
        M, N = x.shape
        out = x.new_empty(M, N, dtype=dtype)
        block_m = self.gpu.block_size(1, interpreted=64)
        self.gpu.launch(
            vision_norm_kernel,
            (triton.cdiv(M, block_m),),
            x_ptr=x.contiguous(),
            weight_ptr=weight,
            bias_ptr=bias,
            eps=eps,
            out_ptr=out,
            M=M,
            N=N,
            BLOCK_M=block_m,
            BLOCK_N=triton.next_power_of_2(N),
        )
        return out

    def new_vision_attention(
        self, num_patches: int, num_heads: int, head_dim: int, dtype: torch.dtype
    ) -> VisionAttention:
        qkv = torch.empty(3, num_heads, num_patches, head_dim, dtype=dtype, device=self.device)
        return _TritonVisionAttention(self.gpu, qkv)


class _TritonVisionAttention(VisionAttention):
    def __init__(self, gpu: Gpu, qkv: Tensor) -> None:
        self.gpu = gpu
        self._qkv = qkv

    def store(self, block: slice, projected: Tensor, cos_sin: Tensor | None) -> None:
        qkv = self._qkv[:, :, block]
        _, num_heads, num_patches, head_dim = qkv.shape
        block_m = self.gpu.block_size(32, interpreted=256)
        self.gpu.launch(
            vision_split_qkv_kernel,
            (3 * num_heads, triton.cdiv(num_patches, block_m)),
            projected_ptr=projected,
            cos_sin_ptr=cos_sin,
            qkv_ptr=qkv,
            patches_per_head=self._qkv.shape[2],
            num_patches=num_patches,
            NUM_HEADS=num_heads,
            HEAD_DIM=head_dim,
            BLOCK_M=block_m,
            BLOCK_F=triton.next_power_of_2(head_dim // 2),
        )

    def attend(self, block: slice) -> Tensor:
        all_queries, k, v = self._qkv
        q = all_queries[:, block]
        num_heads, num_queries, head_dim = q.shape
        out = q.new_empty(num_queries, num_heads * head_dim)

        wide = max(_MIN_DOT_SIDE, 2 ** int(math.log2(head_dim)))
        narrow = 0
        if head_dim > wide:
            narrow = max(_MIN_DOT_SIDE, triton.next_power_of_2(head_dim - wide))

        tiles = _HOPPER_TILES if self.gpu.fits_hopper_tiles else _SMALL_TILES
        if q.dtype == torch.float32:
            tiles = _FLOAT32_TILES
        self.gpu.launch(
            vision_attention_kernel,
            (triton.cdiv(num_queries, tiles.block_m), num_heads),
            q_ptr=q,
            k_ptr=k,
            v_ptr=v,
            out_ptr=out,
            num_queries=num_queries,
            num_keys=k.shape[1],
            qk_scale=math.log2(math.e) / math.sqrt(head_dim),
            NUM_HEADS=num_heads,
            HEAD_DIM=head_dim,
            WIDE=wide,
            NARROW=narrow,
            BLOCK_M=tiles.block_m,
            BLOCK_N=tiles.block_n,
            num_warps=tiles.num_warps,
            num_stages=tiles.num_stages,
        )
        return out


@triton.jit(do_not_specialize=["M"])
def vision_norm_kernel(
    x_ptr, weight_ptr, bias_ptr, eps, out_ptr, M, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    pdl_begin()
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    mask = (offs_m < M) & (offs_n < N)

    x = to_float32(tl.load(x_ptr + offs_m * N + offs_n, mask, 0.0))
    if bias_ptr is not None:
        mean = tl.sum(x, 1, keep_dims=True) / N
        x = tl.where(mask, x - mean, 0.0)
    out = x * inverse_rms(x, N, eps) * tl.load(weight_ptr + offs_n, offs_n < N, 0.0)
    if bias_ptr is not None:
        out += tl.load(bias_ptr + offs_n, offs_n < N, 0.0)
    store_rounded(out_ptr + offs_m * N + offs_n, out, mask)


@triton.jit(do_not_specialize=["patches_per_head", "num_patches"])
def vision_split_qkv_kernel(
    projected_ptr,
    cos_sin_ptr,
    qkv_ptr,
    patches_per_head,
    num_patches,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_F: tl.constexpr,
):
    """Moves one head of a block of patches. The heads of the queries, the keys and the values are numbered in turn."""
    pdl_begin()
    HALF: tl.constexpr = HEAD_DIM // 2
    head = tl.program_id(0).to(tl.int64)
    patch = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_f = tl.arange(0, BLOCK_F)[None, :]
    mask = (patch < num_patches) & (offs_f < HALF)

    source_ptrs = projected_ptr + (patch * 3 * NUM_HEADS + head) * HEAD_DIM + offs_f
    first = to_float32(tl.load(source_ptrs, mask, 0.0))
    second = to_float32(tl.load(source_ptrs + HALF, mask, 0.0))
    if cos_sin_ptr is not None:
        is_rotated = mask & (head < 2 * NUM_HEADS)
        cos = tl.load(cos_sin_ptr + patch * HEAD_DIM + offs_f, is_rotated, 1.0)
        sin = tl.load(cos_sin_ptr + patch * HEAD_DIM + HALF + offs_f, is_rotated, 0.0)
        rotated_first = first * cos - second * sin
        second = second * cos + first * sin
        first = rotated_first

    target_ptrs = qkv_ptr + (head * patches_per_head + patch) * HEAD_DIM + offs_f
    store_rounded(target_ptrs, first, mask)
    store_rounded(target_ptrs + HALF, second, mask)


@triton.jit(do_not_specialize=["num_queries", "num_keys"])
def vision_attention_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    out_ptr,
    num_queries,
    num_keys,
    qk_scale,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDE: tl.constexpr,
    NARROW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Attends with a block of one head's queries. The block of keys that ends the image is the only one masked."""
    pdl_begin()
    head = tl.program_id(1).to(tl.int64)
    head_offset = head * num_keys * HEAD_DIM
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    is_query = offs_m < num_queries
    offs_wide = tl.arange(0, WIDE)[None, :]
    offs_narrow = WIDE + tl.arange(0, max(NARROW, 16))[None, :]

    q_ptrs = q_ptr + head_offset + offs_m * HEAD_DIM
    q_wide = tl.load(q_ptrs + offs_wide, is_query & (offs_wide < HEAD_DIM), 0.0)
    q_narrow = tl.load(q_ptrs + offs_narrow, is_query & (offs_narrow < HEAD_DIM), 0.0)

    acc_wide = tl.full(q_wide.shape, 0, tl.float32)
    acc_narrow = tl.full(q_narrow.shape, 0, tl.float32)
    running_max = tl.full((BLOCK_M,), MIN_RUNNING_MAX, tl.float32)
    running_sum = tl.full((BLOCK_M,), 0, tl.float32)

    k_ptr += head_offset
    v_ptr += head_offset
    last_start = (num_keys - 1) // BLOCK_N * BLOCK_N
    for start in range(0, last_start, BLOCK_N):
        acc_wide, acc_narrow, running_max, running_sum = _attend_to_block(
            q_wide=q_wide,
            q_narrow=q_narrow,
            k_ptr=k_ptr + start * HEAD_DIM,
            v_ptr=v_ptr + start * HEAD_DIM,
            num_keys=None,
            qk_scale=qk_scale,
            acc_wide=acc_wide,
            acc_narrow=acc_narrow,
            running_max=running_max,
            running_sum=running_sum,
            HEAD_DIM=HEAD_DIM,
            BLOCK_N=BLOCK_N,
        )
    acc_wide, acc_narrow, running_max, running_sum = _attend_to_block(
        q_wide=q_wide,
        q_narrow=q_narrow,
        k_ptr=k_ptr + last_start * HEAD_DIM,
        v_ptr=v_ptr + last_start * HEAD_DIM,
        num_keys=num_keys - last_start,
        qk_scale=qk_scale,
        acc_wide=acc_wide,
        acc_narrow=acc_narrow,
        running_max=running_max,
        running_sum=running_sum,
        HEAD_DIM=HEAD_DIM,
        BLOCK_N=BLOCK_N,
    )

    out_ptrs = out_ptr + (offs_m.to(tl.int64) * NUM_HEADS + head) * HEAD_DIM
    store_rounded(out_ptrs + offs_wide, acc_wide / running_sum[:, None], is_query & (offs_wide < HEAD_DIM))
    if NARROW:
        store_rounded(out_ptrs + offs_narrow, acc_narrow / running_sum[:, None], is_query & (offs_narrow < HEAD_DIM))


@device_function
def _attend_to_block(
    q_wide,
    q_narrow,
    k_ptr,
    v_ptr,
    num_keys,
    qk_scale,
    acc_wide,
    acc_narrow,
    running_max,
    running_sum,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Adds a block of keys, of which `num_keys` are real unless that is None. Returns the four running values."""
    WIDE: tl.constexpr = q_wide.shape[1]
    NARROW: tl.constexpr = q_narrow.shape[1]

    scores = dot(q_wide, tl.trans(_load_part(k_ptr, num_keys, 0, WIDE, HEAD_DIM, BLOCK_N)))
    if HEAD_DIM > WIDE:
        scores = dot(q_narrow, tl.trans(_load_part(k_ptr, num_keys, WIDE, NARROW, HEAD_DIM, BLOCK_N)), scores)
    if num_keys is not None:
        scores = tl.where(tl.arange(0, BLOCK_N)[None, :] < num_keys, scores, -float("inf"))

    new_max = tl.maximum(running_max, tl.max(scores, 1) * qk_scale)
    p = tl.exp2(scores * qk_scale - new_max[:, None])
    rescale = tl.exp2(running_max - new_max)
    running_sum = running_sum * rescale + tl.sum(p, 1)

    p = round_to(p, q_wide.dtype)
    acc_wide = dot(p, _load_part(v_ptr, num_keys, 0, WIDE, HEAD_DIM, BLOCK_N), acc_wide * rescale[:, None])
    if HEAD_DIM > WIDE:
        v_narrow = _load_part(v_ptr, num_keys, WIDE, NARROW, HEAD_DIM, BLOCK_N)
        acc_narrow = dot(p, v_narrow, acc_narrow * rescale[:, None])
    return acc_wide, acc_narrow, new_max, running_sum


@device_function
def _load_part(ptr, num_keys, FIRST: tl.constexpr, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr):
    """Loads some dimensions of a block of keys or values, with zeros past the head's end and past the last key."""
    offs_n = tl.arange(0, BLOCK_N)[:, None]
    offs_d = FIRST + tl.arange(0, WIDTH)[None, :]
    mask = offs_d < HEAD_DIM
    if num_keys is not None:
        mask = mask & (offs_n < num_keys)
    return tl.load(ptr + offs_n * HEAD_DIM + offs_d, mask, 0.0)
