"""Launches the GEMM of gemm_swapped.cu, for few tokens or for weights that it dequantises."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper.block_formats import decoder_constants, has_decoder
from longstride.kernels.hopper.compiler import KernelSpec, ring_bytes
from longstride.kernels.hopper.driver import K_BLOCK_BYTES, NO_TENSOR_MAP, launch, plain_map, swizzled_map
from longstride.kernels.hopper.gemm_launch import (
    WARPGROUP_WARPS,
    GemmOutput,
    common_constants,
    count_shared_bytes,
    count_stages,
    count_threads,
    pack_arguments,
    persistent_blocks,
)
from longstride.kernels.hopper.gemm_tiles import GemmTile
from longstride.kernels.hopper.lora import storage_bytes
from longstride.kernels.hopper.quantize import Fp8Activations
from longstride.kernels.hopper.wgmma import WARP_SIZE, WGMMA_M, Wgmma
from longstride.kernels.triton.gemm.configs import choose_split_k
from longstride.kernels.triton.gemm.packing import FRAGMENT_COLUMNS, PANEL_ROWS
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.weights import Weight

_MAX_MMA_SYNC_TOKENS = 16
_WIDE_BOX_K = 128  # as in weights_blocks.cuh
_STAGE_SCALES = 12  # as in weights_row_major.cuh


class _WeightLayout(NamedTuple):
    """What a launch needs to know of the header that loads and multiplies the weights."""

    kernel_name: str
    half_dtype: torch.dtype
    split_k: int
    maps: list[bytes]  # the members of `OperandMaps` after `x`
    stage_parts: list[int]  # the bytes of the members of `Stage`, but for `x`
    constants: dict[str, int | str]
    wgmmas: tuple[Wgmma, ...]
    spare_bytes: int = 0  # what the kernel reads past the end of its ring
    table_bytes: int = 0


def half_gemm(gpu: Gpu, x: Tensor, weight: Weight, out: GemmOutput, tile: GemmTile, split_k: int | None = None) -> None:
    """Launches the GEMM for bfloat16 or float16 weights. Another `split_k` than the weight's own gives other bits."""
    layout = _WeightLayout(
        kernel_name="gemv_half_kernel",
        half_dtype=x.dtype,
        split_k=split_k or choose_split_k(weight),
        maps=[swizzled_map(weight.data, tile.features, tile.stage_k_blocks), NO_TENSOR_MAP, NO_TENSOR_MAP],
        stage_parts=[tile.stage_k_blocks * tile.features * K_BLOCK_BYTES],
        constants={"IS_ROW_MAJOR": True, "IS_FP8": False},
        wgmmas=(Wgmma(tile.tokens, x.dtype),),
        spare_bytes=_overrun_bytes(tile),
    )
    _launch(gpu, x, weight, out, tile, layout)


def fp8_gemm(
    gpu: Gpu, x: Fp8Activations, weight: Weight, block_scales: Tensor, out: GemmOutput, tile: GemmTile
) -> None:
    """Launches the GEMM for block-FP8 weights, with their scales from `quantize.find_block_scales`."""
    num_k_blocks = tile.stage_k_blocks
    layout = _WeightLayout(
        kernel_name="gemv_fp8_kernel",
        half_dtype=x.dtype,
        split_k=1,
        maps=[
            swizzled_map(weight.data, tile.features, num_k_blocks),
            plain_map(block_scales, num_k_blocks, _STAGE_SCALES),
            plain_map(x.scales, num_k_blocks, tile.tokens),
        ],
        stage_parts=[
            num_k_blocks * size for size in (tile.features * K_BLOCK_BYTES, tile.tokens * 4, _STAGE_SCALES * 4)
        ],
        constants={"IS_ROW_MAJOR": True, "IS_FP8": True},
        wgmmas=(Wgmma(tile.tokens, torch.float8_e4m3fn),),
        spare_bytes=_overrun_bytes(tile),
    )
    _launch(gpu, x.values, weight, out, tile, layout)


def dequantizing_gemm(gpu: Gpu, x: Tensor, weight: Weight, out: GemmOutput, tile: GemmTile) -> None:
    """Launches the GEMM for 4-bit integers, or for a format that block_decoder.cuh decodes."""
    assert weight.scales is not None
    format = weight.format
    num_panels = tile.features // PANEL_ROWS
    stage_k = tile.stage_k_blocks * K_BLOCK_BYTES // x.itemsize

    def panel_map(tensor: Tensor, row_bytes: int) -> bytes:
        return plain_map(tensor.flatten(1).view(torch.int64), num_panels, row_bytes // 8)

    constants: dict[str, int | str] = {"GROUP_SIZE": weight.group_size, "HAS_ZEROS": format.has_zeros}
    stage_groups = cdiv(stage_k, weight.group_size)
    zero_bytes = stage_groups * PANEL_ROWS
    if has_decoder(format):
        constants = decoder_constants(weight)
        stage_groups = stage_groups if constants["GROUP_SIZE"] else 1
        zero_bytes = stage_k // FRAGMENT_COLUMNS * PANEL_ROWS * max(format.num_sub_scales, 1)

    box_k = stage_k if format.bits <= 4 else _WIDE_BOX_K
    weight_bytes = stage_k * PANEL_ROWS * format.bits // 8
    scale_bytes = stage_groups * weight.scales[0, 0].nbytes
    uses_wgmma = tile.tokens > _MAX_MMA_SYNC_TOKENS
    layout = _WeightLayout(
        kernel_name=f"gemm_{format.name.lower()}_kernel" if has_decoder(format) else "gemm_int4_kernel",
        half_dtype=x.dtype,
        split_k=choose_split_k(weight),
        maps=[
            panel_map(weight.data, weight_bytes * box_k // stage_k),
            panel_map(weight.scales, scale_bytes),
            NO_TENSOR_MAP if weight.zeros is None else panel_map(weight.zeros, zero_bytes),
        ],
        stage_parts=[num_panels * num_bytes for num_bytes in (weight_bytes, scale_bytes, zero_bytes)],
        constants={"IS_ROW_MAJOR": False, **constants},
        wgmmas=(Wgmma(tile.tokens, x.dtype, a_in_registers=True),) if uses_wgmma else (),
        table_bytes=int(constants.get("TABLE_BYTES", 0)),
    )
    _launch(gpu, x, weight, out, tile, layout)


def _overrun_bytes(tile: GemmTile) -> int:
    """Returns how far wgmma reads past a stage, from a tile of row-major weights that is narrower than it."""
    rows_of_x = tile.stage_k_blocks * tile.tokens
    return max(0, WGMMA_M - tile.features - rows_of_x) * K_BLOCK_BYTES


def _launch(gpu: Gpu, x: Tensor, weight: Weight, out: GemmOutput, tile: GemmTile, layout: _WeightLayout) -> None:
    stage_parts = [tile.stage_k_blocks * tile.tokens * K_BLOCK_BYTES, *layout.stage_parts]
    num_consumer_warps = max(cdiv(tile.features, PANEL_ROWS), WARPGROUP_WARPS)
    num_lora_warps = 0  # a block that dequantises has too many warps already
    lora_bytes = 0
    if out.lora:
        num_lora_warps = num_consumer_warps if layout.constants["IS_ROW_MAJOR"] else 0
        lora_bytes = storage_bytes(out.lora.lora, tile.tokens, num_lora_warps * PANEL_ROWS)
    spare_bytes = max(layout.spare_bytes, lora_bytes)
    spare_bytes += layout.table_bytes
    num_stages = count_stages(stage_parts, tile, spare_bytes)
    constants = {
        **common_constants(weight, out, tile, layout.half_dtype, num_consumer_warps),
        **layout.constants,
        "NUM_STAGES": num_stages,
        "TABLE_BYTES": layout.table_bytes,
        "LORA_WARPS": num_lora_warps,
        "SPLIT_K": layout.split_k,
        "PARALLEL_SPLIT_K": tile.parallel_split_k,
    }
    spec = KernelSpec(
        name=layout.kernel_name,
        file="gemm_swapped.cu",
        constants=tuple(constants.items()),
        wgmmas=layout.wgmmas,
        num_threads=count_threads(num_consumer_warps, tile) + num_lora_warps * WARP_SIZE,
        shared_bytes=count_shared_bytes(ring_bytes(stage_parts, num_stages) + spare_bytes, tile),
        cluster_size=tile.cluster_size,
    )

    cluster_n = 1 if tile.parallel_split_k else tile.cluster_size
    num_m_tiles = cdiv(len(x), tile.tokens)
    num_n_tiles = cdiv(weight.out_features, tile.features * cluster_n)
    if tile.parallel_split_k:  # such a cluster takes only one tile
        num_blocks = num_m_tiles * num_n_tiles * tile.cluster_size
    else:
        num_blocks = persistent_blocks(gpu, num_m_tiles, num_n_tiles, tile)

    x_map = swizzled_map(x, tile.tokens, tile.stage_k_blocks // cluster_n)
    launch(gpu, spec, num_blocks, [b"".join([x_map, *layout.maps]), pack_arguments(x, weight, out)])
