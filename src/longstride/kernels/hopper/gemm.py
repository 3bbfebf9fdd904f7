"""Launches the GEMM kernels of gemm.cu and gemm_int4.cu."""

import math
import struct
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper.compiler import KernelSpec, ring_bytes
from longstride.kernels.hopper.driver import K_BLOCK_BYTES, NO_TENSOR_MAP, launch, plain_map, swizzled_map
from longstride.kernels.hopper.gemm_tiles import GemmTile
from longstride.kernels.hopper.quantize import Fp8Activations
from longstride.kernels.hopper.wgmma import Wgmma
from longstride.kernels.triton.gemm.configs import choose_split_k
from longstride.kernels.triton.gemm.packing import PANEL_ROWS
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.weights import Weight

_WARPGROUP_SIZE = 128
_PRODUCER_THREADS = 64
_WGMMA_M = 64
_MAX_MMA_SYNC_TOKENS = 16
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

    @property
    def kind(self) -> OutputKind:
        if self.fp8_scales is not None:
            return OutputKind.FP8
        if self.adds_residual:
            return OutputKind.ADD_TO_FLOAT
        return OutputKind.FLOAT if self.tensor.dtype == torch.float32 else OutputKind.HALF


def half_gemm(gpu: Gpu, x: Tensor, weight: Weight, out: GemmOutput, tile: GemmTile) -> None:
    """Launches the GEMM for bfloat16 or float16 weights."""
    spec = _gemm_spec("gemm_half_kernel", weight, out, tile, x.dtype, Wgmma(tile.features, x.dtype))
    maps = [*_operand_maps(x, weight, tile), NO_TENSOR_MAP, NO_TENSOR_MAP]
    launch(gpu, spec, _num_blocks(gpu, weight, out, tile), [*maps, _arguments(x, weight, out)])


def fp8_gemm(
    gpu: Gpu, x: Fp8Activations, weight: Weight, block_scales: Tensor, out: GemmOutput, tile: GemmTile
) -> None:
    """Launches the GEMM for block-FP8 weights, with their scales from `quantize.find_block_scales`."""
    mma_width = 128 if tile.features == 256 else tile.features  # a thread has no room for more block sums
    spec = _gemm_spec("gemm_fp8_kernel", weight, out, tile, x.dtype, Wgmma(mma_width, torch.float8_e4m3fn))
    maps = [
        *_operand_maps(x.values, weight, tile),
        plain_map(x.scales, tile.stage_k_blocks, tile.tokens),
        plain_map(block_scales, tile.stage_k_blocks, tile.features // 8),
    ]
    launch(gpu, spec, _num_blocks(gpu, weight, out, tile), [*maps, _arguments(x.values, weight, out)])


def int4_gemm(gpu: Gpu, x: Tensor, weight: Weight, out: GemmOutput, tile: GemmTile) -> None:
    """Launches the GEMM for 4-bit integer weights, with zero points or without."""
    assert weight.scales is not None
    cluster_n = 1 if tile.parallel_split_k else tile.cluster_size
    num_panels = tile.features // PANEL_ROWS
    stage_k = tile.stage_k_blocks * K_BLOCK_BYTES // x.itemsize
    stage_groups = cdiv(stage_k, weight.group_size)

    def panel_map(tensor: Tensor, row_bytes: int) -> bytes:
        return plain_map(tensor.flatten(1).view(torch.int64), num_panels, row_bytes // 8)

    weight_bytes = stage_k * PANEL_ROWS // 2
    scale_bytes = stage_groups * PANEL_ROWS * 2
    zero_bytes = stage_groups * PANEL_ROWS
    maps = [
        swizzled_map(x, tile.tokens, tile.stage_k_blocks // cluster_n),
        panel_map(weight.data, weight_bytes),
        panel_map(weight.scales, scale_bytes),
        NO_TENSOR_MAP if weight.zeros is None else panel_map(weight.zeros, zero_bytes),
    ]
    stage_parts = [tile.tokens * stage_k * x.itemsize]
    stage_parts += [num_panels * num_bytes for num_bytes in (weight_bytes, scale_bytes, zero_bytes)]

    num_consumers = tile.features // _WGMMA_M
    num_stages = _num_stages(stage_parts, tile)
    constants = {
        **_common_constants(weight, out, tile, x.dtype, num_consumers),
        "NUM_STAGES": num_stages,
        "SPLIT_K": choose_split_k(weight),
        "PARALLEL_SPLIT_K": tile.parallel_split_k,
        "GROUP_SIZE": weight.group_size,
        "HAS_ZEROS": weight.zeros is not None,
    }
    uses_wgmma = tile.tokens > _MAX_MMA_SYNC_TOKENS
    spec = KernelSpec(
        name="gemm_int4_kernel",
        file="gemm_int4.cu",
        constants=tuple(constants.items()),
        wgmmas=(Wgmma(tile.tokens, x.dtype, a_in_registers=True),) if uses_wgmma else (),
        num_threads=_num_threads(num_consumers, tile),
        shared_bytes=ring_bytes(stage_parts, num_stages),
        cluster_size=tile.cluster_size,
    )

    num_m_tiles = cdiv(len(x), tile.tokens)
    num_n_tiles = cdiv(weight.out_features, tile.features * cluster_n)
    if tile.parallel_split_k:  # such a cluster takes only one tile
        num_blocks = num_m_tiles * num_n_tiles * tile.cluster_size
    else:
        num_blocks = _persistent_blocks(gpu, num_m_tiles, num_n_tiles, tile)
    launch(gpu, spec, num_blocks, [*maps, _arguments(x, weight, out)])


def _gemm_spec(
    name: str, weight: Weight, out: GemmOutput, tile: GemmTile, half_dtype: torch.dtype, wgmma: Wgmma
) -> KernelSpec:
    is_fp8 = wgmma.dtype == torch.float8_e4m3fn
    stage_parts = [tile.stage_k_blocks * rows * K_BLOCK_BYTES for rows in (tile.tokens, tile.features)]
    if is_fp8:
        stage_parts += [tile.stage_k_blocks * num_scales * 4 for num_scales in (tile.tokens, tile.features // 8)]

    num_consumers = cdiv(tile.tokens, _WGMMA_M)
    num_stages = _num_stages(stage_parts, tile)
    constants = {
        **_common_constants(weight, out, tile, half_dtype, num_consumers),
        "NUM_STAGES": num_stages,
        "IS_FP8": is_fp8,
        "MMA_N": wgmma.width,
        "SCALE_SPAN": math.gcd(wgmma.width, 128),
    }
    return KernelSpec(
        name=name,
        file="gemm.cu",
        constants=tuple(constants.items()),
        wgmmas=(wgmma,),
        num_threads=_num_threads(num_consumers, tile),
        shared_bytes=ring_bytes(stage_parts, num_stages),
        cluster_size=tile.cluster_size,
    )


def _common_constants(
    weight: Weight, out: GemmOutput, tile: GemmTile, half_dtype: torch.dtype, num_consumers: int
) -> dict[str, int]:
    return {
        "IS_BFLOAT16": half_dtype == torch.bfloat16,
        "GATED": weight.gated,
        "OUTPUT_KIND": out.kind,
        "TILE_M": tile.tokens,
        "TILE_N": tile.features,
        "STAGE_K_BLOCKS": tile.stage_k_blocks,
        "NUM_CONSUMERS": num_consumers,
        "BLOCKS_PER_SM": tile.blocks_per_sm,
    }


def _num_threads(num_consumers: int, tile: GemmTile) -> int:
    """Returns the block size. The producers fill a whole warpgroup where `setmaxnreg` gives their registers away."""
    moves_registers = num_consumers == 2 and tile.blocks_per_sm == 1
    return num_consumers * _WARPGROUP_SIZE + (_WARPGROUP_SIZE if moves_registers else _PRODUCER_THREADS)


def _num_stages(stage_parts: list[int], tile: GemmTile) -> int:
    block_bytes = _SM_SHARED_BYTES // tile.blocks_per_sm - _RESERVED_SHARED_BYTES
    return next(count for count in range(tile.max_stages, 0, -1) if ring_bytes(stage_parts, count) <= block_bytes)


def _operand_maps(x: Tensor, weight: Weight, tile: GemmTile) -> list[bytes]:
    """Returns the tensor maps of x and the weight. Each block of a cluster loads a part of the weight's tile."""
    if tile.stage_k_blocks > 1:
        weight_map = swizzled_map(weight.data, tile.features, tile.stage_k_blocks // tile.cluster_size)
    else:
        weight_map = swizzled_map(weight.data, tile.features // tile.cluster_size, 1)
    return [swizzled_map(x, tile.tokens, tile.stage_k_blocks), weight_map]


def _num_blocks(gpu: Gpu, weight: Weight, out: GemmOutput, tile: GemmTile) -> int:
    num_m_tiles = cdiv(len(out.tensor), tile.tokens * tile.cluster_size)
    return _persistent_blocks(gpu, num_m_tiles, cdiv(weight.out_features, tile.features), tile)


def _persistent_blocks(gpu: Gpu, num_m_tiles: int, num_n_tiles: int, tile: GemmTile) -> int:
    """Returns the size of a grid whose clusters take that many tiles in turn."""
    num_tiles = num_m_tiles * num_n_tiles
    num_clusters = min(num_tiles, gpu.num_sms * tile.blocks_per_sm // tile.cluster_size)
    if num_m_tiles == 1:  # memory is the limit, and a last wave of a few blocks would leave it idle
        num_waves = cdiv(num_tiles, num_clusters)
        num_clusters = cdiv(num_tiles, num_waves)
    return int(num_clusters * tile.cluster_size)


def _arguments(x: Tensor, weight: Weight, out: GemmOutput) -> bytes:
    """Packs the struct `GemmArguments` of gemm.cuh."""
    scales = out.fp8_scales
    return struct.pack(
        "PPPiiiiif",
        out.tensor.data_ptr(),
        0 if scales is None else scales.data_ptr(),
        out.num_tokens.data_ptr(),
        out.tensor.stride(0),
        0 if scales is None else scales.stride(0),
        len(x),
        weight.out_features,
        weight.in_features * x.itemsize // K_BLOCK_BYTES,
        weight.output_scale,
    )
