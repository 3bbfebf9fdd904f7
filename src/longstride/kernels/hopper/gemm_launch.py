"""What the launchers of the GEMM kernels share. It mirrors gemm.cuh."""

import struct
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper.activation import activation_constants
from longstride.kernels.hopper.compiler import ring_bytes
from longstride.kernels.hopper.driver import K_BLOCK_BYTES
from longstride.kernels.hopper.gemm_tiles import GemmTile
from longstride.kernels.hopper.lora import LoraTerm
from longstride.kernels.hopper.wgmma import WARP_SIZE
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.weights import Weight

WARPGROUP_WARPS = 4
_SM_SHARED_BYTES = 228 * 1024
_RESERVED_SHARED_BYTES = 1024  # of each block


class OutputKind(IntEnum):
    """How the epilogue stores a result. It mirrors `Output` in gemm.cuh."""

    HALF = 0
    FLOAT = 1
    ADD_TO_FLOAT = 2
    FP8 = 3


@dataclass(frozen=True)
class GemmOutput:
    """Where a GEMM's result goes."""

    tensor: Tensor
    num_tokens: Tensor
    adds_residual: bool = False
    fp8_scales: Tensor | None = None  # for an FP8 result, which needs tiles of one whole group
    input_is_ready: bool = False  # whether the kernel before is a GEMM of the same input, so that both may run at once
    lora: LoraTerm | None = None

    @property
    def kind(self) -> OutputKind:
        if self.fp8_scales is not None:
            return OutputKind.FP8
        if self.adds_residual:
            return OutputKind.ADD_TO_FLOAT
        return OutputKind.FLOAT if self.tensor.dtype == torch.float32 else OutputKind.HALF


def common_constants(
    weight: Weight, out: GemmOutput, tile: GemmTile, half_dtype: torch.dtype, num_consumer_warps: int
) -> dict[str, int | str]:
    return {
        "IS_BFLOAT16": half_dtype == torch.bfloat16,
        **activation_constants(weight),
        "MATRIX_FEATURES": tile.matrix_features,
        **(out.lora.constants() if out.lora else {}),
        "OUTPUT_KIND": out.kind,
        "TILE_M": tile.tokens,
        "TILE_N": tile.features,
        "STAGE_K_BLOCKS": tile.stage_k_blocks,
        "NUM_CONSUMER_WARPS": num_consumer_warps,
        "MOVES_REGISTERS": _moves_registers(num_consumer_warps, tile),
        "BLOCKS_PER_SM": tile.blocks_per_sm,
    }


def count_threads(num_consumer_warps: int, tile: GemmTile) -> int:
    num_producer_warps = WARPGROUP_WARPS if _moves_registers(num_consumer_warps, tile) else 2
    return (num_consumer_warps + num_producer_warps) * WARP_SIZE


def _moves_registers(num_consumer_warps: int, tile: GemmTile) -> bool:
    """Whether the producers fill a whole warpgroup, so that `setmaxnreg` can give their registers away."""
    return num_consumer_warps == 2 * WARPGROUP_WARPS and tile.blocks_per_sm == 1


def count_shared_bytes(needed_bytes: int, tile: GemmTile) -> int:
    """Asks for enough that an SM gets no more blocks than planned. One with two would finish twice as late."""
    return max(needed_bytes, _SM_SHARED_BYTES // 2) if tile.blocks_per_sm == 1 else needed_bytes


def count_stages(stage_parts: list[int], tile: GemmTile, spare_bytes: int = 0) -> int:
    block_bytes = _SM_SHARED_BYTES // tile.blocks_per_sm - _RESERVED_SHARED_BYTES - spare_bytes
    return next(count for count in range(tile.max_stages, 0, -1) if ring_bytes(stage_parts, count) <= block_bytes)


def persistent_blocks(gpu: Gpu, num_m_tiles: int, num_n_tiles: int, tile: GemmTile) -> int:
    """Returns the size of a grid whose clusters take that many tiles in turn."""
    num_tiles = num_m_tiles * num_n_tiles
    num_clusters = min(num_tiles, gpu.num_sms * tile.blocks_per_sm // tile.cluster_size)
    if num_m_tiles == 1:  # memory is the limit, and a last wave of a few blocks would leave it idle
        num_waves = cdiv(num_tiles, num_clusters)
        num_clusters = cdiv(num_tiles, num_waves)
    return int(num_clusters * tile.cluster_size)


def pack_arguments(x: Tensor, weight: Weight, out: GemmOutput) -> bytes:
    """Packs the struct `GemmArguments` of gemm.cuh."""
    scales = out.fp8_scales
    arguments = struct.pack(
        "PPPiiiiifiP",
        out.tensor.data_ptr(),
        0 if scales is None else scales.data_ptr(),
        out.num_tokens.data_ptr(),
        out.tensor.stride(0),
        0 if scales is None else scales.stride(0),
        len(x),
        weight.out_features,
        weight.in_features * x.itemsize // K_BLOCK_BYTES,
        weight.output_scale,
        out.input_is_ready,
        0 if weight.bias is None else weight.bias.data_ptr(),
    )
    return arguments + out.lora.pack() if out.lora else arguments
