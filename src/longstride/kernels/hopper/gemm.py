"""Launches the GEMM of gemm.cu, for many tokens and weights that tensor cores read as they are."""

import math

import torch
from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper.compiler import KernelSpec, ring_bytes
from longstride.kernels.hopper.driver import K_BLOCK_BYTES, NO_TENSOR_MAP, launch, plain_map, swizzled_map
from longstride.kernels.hopper.gemm_launch import (
    WARPGROUP_WARPS,
    GemmOutput,
    common_constants,
    count_stages,
    count_threads,
    pack_arguments,
    persistent_blocks,
)
from longstride.kernels.hopper.gemm_tiles import GemmTile
from longstride.kernels.hopper.quantize import Fp8Activations
from longstride.kernels.hopper.wgmma import WGMMA_M, Wgmma
from longstride.kernels.triton.gemm.configs import choose_split_k
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.weights import Weight


def half_gemm(gpu: Gpu, x: Tensor, weight: Weight, out: GemmOutput, tile: GemmTile) -> None:
    """Launches the GEMM for bfloat16 or float16 weights."""
    spec = _gemm_spec("gemm_half_kernel", weight, out, tile, x.dtype, Wgmma(tile.features, x.dtype))
    maps = [*_operand_maps(x, weight, tile), NO_TENSOR_MAP, NO_TENSOR_MAP]
    launch(gpu, spec, _num_blocks(gpu, weight, out, tile), [*maps, pack_arguments(x, weight, out)])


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
    launch(gpu, spec, _num_blocks(gpu, weight, out, tile), [*maps, pack_arguments(x.values, weight, out)])


def _gemm_spec(
    name: str, weight: Weight, out: GemmOutput, tile: GemmTile, half_dtype: torch.dtype, wgmma: Wgmma
) -> KernelSpec:
    is_fp8 = wgmma.dtype == torch.float8_e4m3fn
    stage_parts = [tile.stage_k_blocks * rows * K_BLOCK_BYTES for rows in (tile.tokens, tile.features)]
    if is_fp8:
        stage_parts += [tile.stage_k_blocks * num_scales * 4 for num_scales in (tile.tokens, tile.features // 8)]

    num_consumer_warps = WARPGROUP_WARPS * cdiv(tile.tokens, WGMMA_M)
    num_stages = count_stages(stage_parts, tile)
    constants = {
        **common_constants(weight, out, tile, half_dtype, num_consumer_warps),
        "NUM_STAGES": num_stages,
        "IS_FP8": is_fp8,
        "SPLIT_K": 1 if is_fp8 else choose_split_k(weight),
        "MMA_N": wgmma.width,
        "SCALE_SPAN": math.gcd(wgmma.width, 128),
    }
    return KernelSpec(
        name=name,
        file="gemm.cu",
        constants=tuple(constants.items()),
        wgmmas=(wgmma,),
        num_threads=count_threads(num_consumer_warps, tile),
        shared_bytes=ring_bytes(stage_parts, num_stages),
        cluster_size=tile.cluster_size,
    )


def _operand_maps(x: Tensor, weight: Weight, tile: GemmTile) -> list[bytes]:
    """Returns the tensor maps of x and the weight. Each block of a cluster loads a part of the weight's tile."""
    if tile.stage_k_blocks > 1:
        weight_map = swizzled_map(weight.data, tile.features, tile.stage_k_blocks // tile.cluster_size)
    else:
        weight_map = swizzled_map(weight.data, tile.features // tile.cluster_size, 1)
    return [swizzled_map(x, tile.tokens, tile.stage_k_blocks), weight_map]


def _num_blocks(gpu: Gpu, weight: Weight, out: GemmOutput, tile: GemmTile) -> int:
    num_m_tiles = cdiv(len(out.tensor), tile.tokens * tile.cluster_size)
    return persistent_blocks(gpu, num_m_tiles, cdiv(weight.out_features, tile.features), tile)
