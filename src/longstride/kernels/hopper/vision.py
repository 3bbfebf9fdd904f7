"""Launches the kernel of vision_attention.cu."""

import math
import struct

import torch
from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper.compiler import KernelSpec, ring_bytes
from longstride.kernels.hopper.driver import K_BLOCK_BYTES, launch, padded_rows_map
from longstride.kernels.hopper.wgmma import Wgmma
from longstride.kernels.hopper.work_list import RECORD_CONSTANTS
from longstride.kernels.triton.vision import TritonVisionAttention

_TILE_PATCHES = 64
_NUM_CONSUMERS = 3  # warpgroups; narrow heads leave registers for more than the text's attention has
_NUM_STAGES = 8
_HEAD_DIMS = range(64, 129, 8)


def supports(head_dim: int, dtype: torch.dtype) -> bool:
    return head_dim in _HEAD_DIMS and dtype != torch.float32


class HopperVisionAttention(TritonVisionAttention):
    def attend(self, block: slice) -> Tensor:
        qkv = self._qkv
        _, num_heads, num_patches, head_dim = qkv.shape
        queries = range(num_patches)[block]
        out = qkv.new_empty(len(queries), num_heads * head_dim)

        scale_log2 = head_dim**-0.5 * math.log2(math.e)
        arguments = struct.pack(
            "Piiiif0P", out.data_ptr(), queries.start, len(queries), num_patches, num_heads, scale_log2
        )
        num_items = num_heads * cdiv(len(queries), _NUM_CONSUMERS * _TILE_PATCHES)
        qkv_map = padded_rows_map(qkv.flatten(0, 1), _TILE_PATCHES)
        launch(self.gpu, _spec(head_dim, qkv.dtype), min(num_items, self.gpu.num_sms), [qkv_map, arguments])
        return out


def _spec(head_dim: int, dtype: torch.dtype) -> KernelSpec:
    tile_bytes = _TILE_PATCHES * cdiv(head_dim * dtype.itemsize, K_BLOCK_BYTES) * K_BLOCK_BYTES
    constants = {
        "IS_BFLOAT16": dtype == torch.bfloat16,
        "HEAD_DIM": head_dim,
        "NUM_CONSUMERS": _NUM_CONSUMERS,
        "NUM_STAGES": _NUM_STAGES,
        **RECORD_CONSTANTS,
    }
    return KernelSpec(
        name="vision_attention_hopper_kernel",
        file="vision_attention.cu",
        constants=tuple(constants.items()),
        wgmmas=(Wgmma(_TILE_PATCHES, dtype), Wgmma(head_dim, dtype, a_in_registers=True, transposes_b=True)),
        num_threads=128 * _NUM_CONSUMERS + 32,
        shared_bytes=ring_bytes([_NUM_CONSUMERS * tile_bytes], 1) + ring_bytes([tile_bytes], _NUM_STAGES),
    )
