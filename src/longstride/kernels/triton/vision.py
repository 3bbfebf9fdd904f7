"""A vision tower's norm and RoPE, each in one pass over its input. The GEMMs and the attention are torch's."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from longstride.kernels.ops.multimodal import MultimodalOps
from longstride.kernels.ops.vision_attention import TorchVisionAttention, VisionAttention
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.primitives import pdl_begin, store_rounded, to_float32
from longstride.kernels.triton.rms_norm import inverse_rms

# cuDNN is left out, because it compiles a kernel for each new shape of image.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_PATCH_GROUP = 4  # neighbouring threads take the same chunk of this many patches, so that their stores coalesce


class TritonVisionOps(TritonBase, MultimodalOps):
    """Implements a vision tower's ops. No kernel is compiled again for another size of image."""

    def vision_norm(
        self, x: Tensor, addend: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype
    ) -> Tensor:
        M, N = x.shape
        out = x.new_empty(M, N, dtype=dtype)
        block_m = self.gpu.block_size(1, interpreted=64)
        self.gpu.launch(
            vision_norm_kernel,
            (triton.cdiv(M, block_m),),
            x_ptr=x.contiguous(),
            addend_ptr=addend,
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
        return TritonVisionAttention(self, num_patches, num_heads, head_dim, dtype)


class TritonVisionAttention(TorchVisionAttention):
    """Stores a head in tiles of [head_dim / 8, tile_patches, 8]. With one patch in each, that is the plain layout.

    Queries and keys are stored with each RoPE pair side by side. Both are permuted alike, so their dot products hold.
    """

    tile_patches = 1

    def __init__(
        self, kernels: TritonBase, num_patches: int, num_heads: int, head_dim: int, dtype: torch.dtype
    ) -> None:
        num_padded = num_patches + -num_patches % self.tile_patches
        super().__init__(num_padded, num_heads, head_dim, dtype, kernels.device)
        self._qkv[:, :, -self.tile_patches :] = 0
        self._num_patches = num_patches
        self.gpu = kernels.gpu

    @property
    def query_scale(self) -> float:
        """What a query is multiplied by before it is rounded."""
        return 1.0

    def store(self, block: slice, projected: Tensor, cos_sin: Tensor | None) -> None:
        _, num_heads, patches_per_head, head_dim = self._qkv.shape
        num_patches = len(projected)
        chunk_size = math.gcd(head_dim, 8)
        num_padded = num_patches + -num_patches % _PATCH_GROUP
        block_chunks = self.gpu.block_size(256, interpreted=4096)
        self.gpu.launch(
            vision_split_qkv_kernel,
            (num_heads, triton.cdiv(num_padded * head_dim // chunk_size, block_chunks)),
            projected_ptr=projected,
            cos_sin_ptr=cos_sin,
            qkv_ptr=self._qkv,
            patches_per_head=patches_per_head,
            first_patch=block.start,
            num_patches=num_patches,
            QUERY_SCALE=self.query_scale,
            NUM_HEADS=num_heads,
            HEAD_DIM=head_dim,
            TILE_PATCHES=self.tile_patches,
            PATCH_GROUP=_PATCH_GROUP,
            CHUNK_SIZE=chunk_size,
            BLOCK_CHUNKS=block_chunks,
            num_warps=8,
        )

    def attend(self, block: slice) -> Tensor:
        with sdpa_kernel(_ATTENTION_BACKENDS):
            return super().attend(block)


@triton.jit(do_not_specialize=["M"])
def vision_norm_kernel(
    x_ptr,
    addend_ptr,
    weight_ptr,
    bias_ptr,
    eps,
    out_ptr,
    M,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    pdl_begin()
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    mask = (offs_m < M) & (offs_n < N)

    x = to_float32(tl.load(x_ptr + offs_m * N + offs_n, mask, 0.0))
    if addend_ptr is not None:
        x += to_float32(tl.load(addend_ptr + offs_m * N + offs_n, mask, 0.0))
        tl.store(x_ptr + offs_m * N + offs_n, x, mask)
    if bias_ptr is not None:
        mean = tl.sum(x, 1, keep_dims=True) / N
        x = tl.where(mask, x - mean, 0.0)
    out = x * inverse_rms(x, N, eps) * tl.load(weight_ptr + offs_n, offs_n < N, 0.0)
    if bias_ptr is not None:
        out += tl.load(bias_ptr + offs_n, offs_n < N, 0.0)
    store_rounded(out_ptr + offs_m * N + offs_n, out, mask)


@triton.jit(do_not_specialize=["patches_per_head", "first_patch", "num_patches"])
def vision_split_qkv_kernel(
    projected_ptr,
    cos_sin_ptr,
    qkv_ptr,
    patches_per_head,
    first_patch,
    num_patches,
    QUERY_SCALE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_PATCHES: tl.constexpr,
    PATCH_GROUP: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
):
    """Copies a part of one head's queries, keys and values into tiles, and applies RoPE to the queries and keys.

    A chunk is up to 8 stored dimensions of one patch, which a thread writes with one vector store.
    """
    pdl_begin()
    NUM_CHUNKS: tl.constexpr = HEAD_DIM // CHUNK_SIZE
    HALF: tl.constexpr = HEAD_DIM // 2
    HALF_CHUNK: tl.constexpr = CHUNK_SIZE // 2
    head = tl.program_id(0).to(tl.int64)
    index = tl.program_id(1) * BLOCK_CHUNKS + tl.arange(0, BLOCK_CHUNKS)[:, None]
    patch = index // (NUM_CHUNKS * PATCH_GROUP) * PATCH_GROUP + index % PATCH_GROUP
    chunk = index // PATCH_GROUP % NUM_CHUNKS
    mask = patch < num_patches

    first_dims = chunk * HALF_CHUNK + tl.arange(0, HALF_CHUNK)[None, :]
    in_chunk = tl.arange(0, CHUNK_SIZE)[None, :]
    q_ptrs = projected_ptr + head * HEAD_DIM + patch * 3 * NUM_HEADS * HEAD_DIM
    k_ptrs = q_ptrs + NUM_HEADS * HEAD_DIM
    v_ptrs = k_ptrs + NUM_HEADS * HEAD_DIM
    cos = 1.0
    sin = 0.0
    if cos_sin_ptr is not None:
        cos = tl.load(cos_sin_ptr + patch * HEAD_DIM + first_dims, mask)
        sin = tl.load(cos_sin_ptr + patch * HEAD_DIM + HALF + first_dims, mask)
    q = _load_rotated(q_ptrs + first_dims, cos, sin, mask, HALF) * QUERY_SCALE
    k = _load_rotated(k_ptrs + first_dims, cos, sin, mask, HALF)
    v = tl.load(v_ptrs + chunk * CHUNK_SIZE + in_chunk, mask)

    patch += first_patch
    in_tile = patch % TILE_PATCHES
    chunk_in_head = (patch - in_tile) * NUM_CHUNKS + chunk * TILE_PATCHES + in_tile
    out_ptrs = qkv_ptr + chunk_in_head * CHUNK_SIZE + in_chunk
    head_stride = patches_per_head.to(tl.int64) * HEAD_DIM
    store_rounded(out_ptrs + head * head_stride, q, mask)
    store_rounded(out_ptrs + (NUM_HEADS + head) * head_stride, k, mask)
    tl.store(out_ptrs + (2 * NUM_HEADS + head) * head_stride, v, mask)


@triton.jit
def _load_rotated(first_ptrs, cos, sin, mask, HALF: tl.constexpr):
    """Applies RoPE to dimensions of a head's first half and their partners in the second. Returns them interleaved."""
    first = to_float32(tl.load(first_ptrs, mask))
    second = to_float32(tl.load(first_ptrs + HALF, mask))
    return tl.interleave(first * cos - second * sin, second * cos + first * sin)
