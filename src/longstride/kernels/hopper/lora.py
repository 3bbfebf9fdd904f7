"""LoRA's two products on Hopper: the launch of lora_shrink.cu, and what a GEMM needs for the second."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper.compiler import KernelSpec
from longstride.kernels.hopper.driver import launch, pack_pointers
from longstride.kernels.hopper.gemm_tiles import FEW_TOKENS, tile_tokens
from longstride.kernels.ops.lora import RANK_MULTIPLE, LoraWeights
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.weights import Weight

_MAX_SWAPPED_TOKENS = 64  # with 16-bit weights; the others need more registers
_MAX_SWAPPED_LORAS = 32  # a warp has a lane for each
_MAX_LOW_RANK_BYTES = 16 * 1024
_MAX_RANKS_IN_REGISTERS = 128  # of all parts together
_BARRIER_BYTES = 16
_SPLIT_SIZE = 1024
_CHUNK_TOKENS = 64
_NUM_THREADS = 256


class LoraTerm(NamedTuple):
    """The adapters' term that a GEMM adds to its sums, as far as `shrink` has computed it."""

    low_rank: Tensor
    lora: LoraWeights
    indices: Tensor

    def constants(self) -> dict[str, int]:
        num_splits, _, num_parts, max_rank = self.low_rank.shape
        return {"LORA_SPLITS": num_splits, "LORA_PARTS": num_parts, "LORA_RANK": max_rank}

    def pack(self) -> bytes:
        """Packs the struct `LoraArguments` of gemm.cuh."""
        lora = self.lora
        pointers = pack_pointers(self.low_rank, self.indices, lora.b, lora.ranks, lora.column_parts)
        return pointers + struct.pack("ii", len(lora.column_parts), len(lora.b))


def storage_bytes(lora: LoraWeights, num_tokens: int, num_features: int) -> int:
    """Returns the size of `LoraStorage` (lora_expand_swapped.cuh), if it hands over the terms of that many features."""
    return _low_rank_bytes(lora, num_tokens) + num_tokens * num_features * torch.float32.itemsize + _BARRIER_BYTES


def _low_rank_bytes(lora: LoraWeights, num_tokens: int) -> int:
    return num_tokens * len(lora.part_sizes) * lora.max_rank * lora.b.itemsize


def fits_in_swapped_gemm(weight: Weight, lora: LoraWeights, max_tokens: int) -> bool:
    token_limit = FEW_TOKENS if weight.format.quantized else _MAX_SWAPPED_TOKENS
    num_bytes = _low_rank_bytes(lora, tile_tokens(max_tokens))
    return max_tokens <= token_limit and len(lora.b) <= _MAX_SWAPPED_LORAS and num_bytes <= _MAX_LOW_RANK_BYTES


def fits_in_gemm(lora: LoraWeights) -> bool:
    has_whole_groups = all(size % 8 == 0 for size in lora.part_sizes)
    return has_whole_groups and len(lora.part_sizes) * lora.max_rank <= _MAX_RANKS_IN_REGISTERS


def supports_shrink(x: Tensor) -> bool:
    return x.dtype != torch.float32 and x.shape[1] % 8 == 0


def shrink(gpu: Gpu, x: Tensor, lora: LoraWeights, lora_indices: Tensor) -> Tensor:
    """Returns float32 [splits, tokens, parts, max_rank], written up to the highest rank of each token's adapter."""
    max_tokens, in_features = x.shape
    max_loras, num_parts, max_rank, a_stride = lora.a.shape
    num_splits = cdiv(in_features, _SPLIT_SIZE)
    low_rank = x.new_empty(num_splits, max_tokens, num_parts, max_rank, dtype=torch.float32)

    constants = {"IS_BFLOAT16": x.dtype == torch.bfloat16, "SPLIT_SIZE": _SPLIT_SIZE, "CHUNK_TOKENS": _CHUNK_TOKENS}
    spec = KernelSpec(
        name="lora_shrink_hopper_kernel",
        file="lora_shrink.cu",
        constants=tuple(constants.items()),
        wgmmas=(),
        num_threads=_NUM_THREADS,
        shared_bytes=0,
    )
    pointers = pack_pointers(x, lora_indices, lora.a, lora.ranks, lora.scales, low_rank)
    sizes = struct.pack("7i0P", x.stride(0), a_stride, max_tokens, in_features, max_loras, num_parts, max_rank)
    blocks_per_chunk = max_loras * num_splits * num_parts * max_rank // RANK_MULTIPLE
    launch(gpu, spec, cdiv(max_tokens, _CHUNK_TOKENS) * blocks_per_chunk, [pointers + sizes])
    return low_rank
