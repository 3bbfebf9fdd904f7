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
    """Stores a head in tiles of [head_dim / 8, tile_patches, 8]. With one patch in each, that is the plain layout."""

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
        vector_size = math.gcd(head_dim // 2, 4)
        num_vectors = num_patches * (head_dim // 2 // vector_size)
        block_vectors = self.gpu.block_size(256, interpreted=4096)
        self.gpu.launch(
            vision_split_qkv_kernel,
            (3 * num_heads, triton.cdiv(num_vectors, block_vectors)),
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
            VECTOR_SIZE=vector_size,
            BLOCK_VECTORS=block_vectors,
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
    VECTOR_SIZE: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr,
):
    """Moves a part of one head. The heads of the queries, the keys and the values are numbered in turn.

    A vector is up to 4 neighbouring dimensions of a head's first half. RoPE pairs them with those of the second.
    """
    pdl_begin()
    HALF: tl.constexpr = HEAD_DIM // 2
    VECTORS_PER_PATCH: tl.constexpr = HALF // VECTOR_SIZE
    head = tl.program_id(0).to(tl.int64)
    vector = tl.program_id(1) * BLOCK_VECTORS + tl.arange(0, BLOCK_VECTORS)[:, None]
    patch = vector // VECTORS_PER_PATCH
    vector_start = vector % VECTORS_PER_PATCH * VECTOR_SIZE
    in_vector = tl.arange(0, VECTOR_SIZE)[None, :]
    mask = patch < num_patches

    source_ptrs = projected_ptr + head * HEAD_DIM + (patch * 3 * NUM_HEADS * HEAD_DIM + vector_start + in_vector)
    first = to_float32(tl.load(source_ptrs, mask, 0.0))
    second = to_float32(tl.load(source_ptrs + HALF, mask, 0.0))
    if cos_sin_ptr is not None:
        is_rotated = mask & (head < 2 * NUM_HEADS)
        cos_ptrs = cos_sin_ptr + (patch * HEAD_DIM + vector_start + in_vector)
        cos = tl.load(cos_ptrs, is_rotated, 1.0)
        sin = tl.load(cos_ptrs + HALF, is_rotated, 0.0)
        rotated_first = first * cos - second * sin
        second = second * cos + first * sin
        first = rotated_first

    scale = tl.where(head < NUM_HEADS, QUERY_SCALE, 1.0)
    first *= scale
    second *= scale

    head_ptrs = qkv_ptr + head * patches_per_head * HEAD_DIM + in_vector
    patch += first_patch
    store_rounded(head_ptrs + _offsets_in_head(patch, vector_start, HEAD_DIM, TILE_PATCHES), first, mask)
    store_rounded(head_ptrs + _offsets_in_head(patch, HALF + vector_start, HEAD_DIM, TILE_PATCHES), second, mask)


@triton.jit
def _offsets_in_head(patch, dimension, HEAD_DIM: tl.constexpr, TILE_PATCHES: tl.constexpr):
    """Returns the offset of a patch's dimension among the tiles of its head."""
    offsets = patch * HEAD_DIM + dimension
    if TILE_PATCHES > 1:  # then heads are multiples of 8 wide, so a vector of 4 lies together
        in_tile = patch % TILE_PATCHES
        offsets = (patch - in_tile) * HEAD_DIM + (dimension // 8 * TILE_PATCHES + in_tile) * 8 + dimension % 8
        offsets = tl.multiple_of(offsets, (4, 4))
    return offsets
