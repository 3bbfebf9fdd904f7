"""A vision tower's attention, with the kernel of vision_attention.cu, and its GEMMs."""

import math
import struct

import torch
from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper.compiler import KernelSpec, ring_bytes
from longstride.kernels.hopper.driver import launch
from longstride.kernels.hopper.wgmma import WARPGROUP_SIZE, WGMMA_M, Wgmma
from longstride.kernels.ops.multimodal import VisionGemm
from longstride.kernels.triton.vision import TritonVisionAttention

_HEAD_DIMS = range(64, 129, 8)
_MAX_NARROW_HEAD_DIM = 72  # up to this, there are registers for four warpgroups, and shared memory for six stages


def supports(head_dim: int, dtype: torch.dtype) -> bool:
    return head_dim in _HEAD_DIMS and dtype != torch.float32


def with_fused_gelu(gemm: VisionGemm, weight: Tensor, bias: Tensor) -> VisionGemm:
    """Lets cuBLASLt compute GELU's tanh form in the GEMM's epilogue, which saves a pass over the widest activations."""
    rounded_bias = bias.to(weight.dtype)

    def fused_gemm(x: Tensor, activation: str | None) -> Tensor:
        if activation != "gelu_pytorch_tanh":
            return gemm(x, activation)
        return torch._addmm_activation(rounded_bias, x.to(weight.dtype), weight.T, use_gelu=True)

    return fused_gemm


class HopperVisionAttention(TritonVisionAttention):
    tile_patches = 80

    @property
    def query_scale(self) -> float:
        """The softmax scale times log2(e), so that the kernel can take exp2 of a score as it is."""
        return math.log2(math.e) / math.sqrt(self._qkv.shape[-1])

    def attend(self, block: slice) -> Tensor:
        qkv = self._qkv
        _, num_heads, _, head_dim = qkv.shape
        queries = range(self._num_patches)[block]
        out = qkv.new_empty(len(queries), num_heads * head_dim)

        sizes = (queries.start, len(queries), self._num_patches, num_heads)
        arguments = struct.pack("PPiiii", qkv.data_ptr(), out.data_ptr(), *sizes)
        num_blocks = num_heads * cdiv(len(queries), _num_warpgroups(head_dim) * WGMMA_M)
        launch(self.gpu, _spec(head_dim, self.tile_patches, qkv.dtype), num_blocks, [arguments])
        return out


def _num_warpgroups(head_dim: int) -> int:
    return 4 if head_dim <= _MAX_NARROW_HEAD_DIM else 3


def _spec(head_dim: int, tile_patches: int, dtype: torch.dtype) -> KernelSpec:
    num_warpgroups = _num_warpgroups(head_dim)
    num_stages = 6 if head_dim <= _MAX_NARROW_HEAD_DIM else 4
    tile_bytes = tile_patches * head_dim * dtype.itemsize
    query_bytes = num_warpgroups * WGMMA_M * 16 * cdiv(head_dim, 16) * dtype.itemsize
    constants = {
        "IS_BFLOAT16": dtype == torch.bfloat16,
        "HEAD_DIM": head_dim,
        "TILE_PATCHES": tile_patches,
        "NUM_STAGES": num_stages,
    }
    return KernelSpec(
        name="vision_attention_hopper_kernel",
        file="vision_attention.cu",
        constants=tuple(constants.items()),
        wgmmas=(Wgmma(tile_patches, dtype), Wgmma(head_dim, dtype, a_in_registers=True, transposes_b=True)),
        num_threads=num_warpgroups * WARPGROUP_SIZE,
        shared_bytes=ring_bytes([tile_bytes, tile_bytes], num_stages) + query_bytes,
    )
