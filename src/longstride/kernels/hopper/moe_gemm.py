"""Launches the grouped GEMM of moe_gemm.cu, and chooses its tiles. A tile decides its speed and never its bits."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.kernels.hopper.activation import activation_constants
from longstride.kernels.hopper.compiler import KernelSpec, ring_bytes
from longstride.kernels.hopper.driver import (
    K_BLOCK_BYTES,
    NO_TENSOR_MAP,
    launch,
    pack_pointers,
    padded_rows_map,
    plain_map,
)
from longstride.kernels.hopper.wgmma import WARP_SIZE, Wgmma
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.gemm.packing import FRAGMENT_COLUMNS, PANEL_ROWS
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.moe.grouped_gemm import ExpertGemm
from longstride.kernels.triton.moe.routing import Routing
from longstride.kernels.triton.tensors import ensure_aligned
from longstride.kernels.weights import Weight, WeightFormat

LONE_BLOCK_BYTES = 114 * 1024  # no SM gets two blocks of this size; one that did would finish twice as late
_FORMATS = (WeightFormat.BFLOAT16, WeightFormat.MXFP4)
_K_BLOCK = K_BLOCK_BYTES // 2
_NUM_PRODUCER_WARPS = 4
_ROW_STEP = 16
_MAX_STAGES = 8
_MAX_SHARED_BYTES = 227 * 1024
_PROJECTION_BYTES = 320  # of the struct `Projection`
_MIN_TALL_ROWS = 128  # such a tile's consumers take the producers' registers
_REGISTERS = {192: (152, 56), 256: (104, 64)}  # of a consumer and a producer, by a tall tile's features


class MoeTile(NamedTuple):
    rows: int
    features: int
    stage_k_blocks: int


def choose_tile(max_tokens: int, num_pairs: int, weight: Weight) -> MoeTile:
    """Chooses by the rows of the average expert, as measured on an H200."""
    is_mxfp4 = weight.format is WeightFormat.MXFP4
    mean_rows = num_pairs / weight.num_experts
    if mean_rows <= 48:
        rows = next((rows for rows in (16, 32) if rows >= max_tokens), 64)
        return MoeTile(rows, 192, 3) if is_mxfp4 else MoeTile(rows, 128, 2)
    if is_mxfp4:
        return MoeTile(176, 192, 2)
    return MoeTile(192, 192, 1) if mean_rows <= 256 else MoeTile(128, 256, 1)


def supports(moe: MoEWeights, dtype: torch.dtype, *, with_shared: bool) -> bool:
    """Whether the kernel covers a layer's routed experts, and perhaps its shared one."""
    shared_gate_up, shared_down = moe.shared_expert if moe.shared_expert and with_shared else (moe.gate_up, moe.down)
    return (
        dtype == torch.bfloat16
        and _supports_projection(moe.gate_up, shared_gate_up)
        and _supports_projection(moe.down, shared_down)
    )


def _supports_projection(routed: Weight, shared: Weight) -> bool:
    def is_covered(weight: Weight) -> bool:
        return (
            weight.format is routed.format
            and weight.in_features % _K_BLOCK == 0
            and weight.out_features % PANEL_ROWS == 0
            and weight.halves is None
            and weight.input_permutation is None
            and activation_constants(weight) == activation_constants(routed)
        )

    return routed.format in _FORMATS and is_covered(routed) and is_covered(shared)


def grouped_gemm(
    gpu: Gpu,
    routing: Routing,
    num_tokens: Tensor,
    routed: ExpertGemm,
    shared: ExpertGemm | None = None,
    *,
    follows_grouped_gemm: bool = False,
) -> None:
    """Does what Triton's `grouped_gemm` does."""
    weight = routed.weight
    max_tokens = len(routing.expert_pairs)
    num_pairs = len(routed.out)
    tile = choose_tile(max_tokens, num_pairs, weight)
    is_mxfp4 = weight.format is WeightFormat.MXFP4
    num_panels = tile.features // PANEL_ROWS
    consumer_registers, producer_registers = _REGISTERS[tile.features] if tile.rows >= _MIN_TALL_ROWS else (0, 0)
    num_stages, shared_bytes = _fit_stages(tile, weight)

    constants = {
        **activation_constants(weight),
        "IS_BFLOAT16": True,
        "IS_MXFP4": is_mxfp4,
        "IS_DOWN": follows_grouped_gemm,
        "NUM_EXPERTS": weight.num_experts,
        "HAS_SHARED": shared is not None,
        "PAIRS_PER_X_ROW": num_pairs // len(routed.x),
        "TILE_M": tile.rows,
        "ROW_STEP": _ROW_STEP,
        "NUM_PANELS": num_panels,
        "STAGE_K_BLOCKS": tile.stage_k_blocks,
        "NUM_STAGES": num_stages,
        "CONSUMER_REGISTERS": consumer_registers,
        "PRODUCER_REGISTERS": producer_registers,
    }
    widths = [8, *range(_ROW_STEP, tile.rows + 1, _ROW_STEP)]
    spec = KernelSpec(
        name="moe_gemm_mxfp4_kernel" if is_mxfp4 else "moe_gemm_half_kernel",
        file="moe_gemm.cu",
        constants=tuple(constants.items()),
        wgmmas=tuple(Wgmma(width, torch.bfloat16, a_in_registers=is_mxfp4) for width in widths),
        num_threads=(num_panels + _NUM_PRODUCER_WARPS) * WARP_SIZE,
        shared_bytes=shared_bytes,
    )

    # These are the members of `MoeGemmArguments`.
    gemms = [gemm._replace(x=ensure_aligned(gemm.x)) for gemm in (routed, shared or routed)]
    projections = b"".join(_pack_projection(gemm, tile) for gemm in gemms)
    pointers = pack_pointers(routing.expert_pairs, routing.expert_counts, num_tokens)
    arguments = projections + pointers + struct.pack("i36x", max_tokens)
    launch(gpu, spec, gpu.num_sms, [arguments])


def _fit_stages(tile: MoeTile, weight: Weight) -> tuple[int, int]:
    """Returns the number of stages, and bytes that hold the kernel's `Storage` with that many."""
    stage_k = tile.stage_k_blocks * _K_BLOCK
    stage_parts = [2 * tile.rows * stage_k, tile.features * stage_k * weight.format.bits // 8]
    if weight.format.quantized:
        stage_parts.append(tile.features * stage_k // FRAGMENT_COLUMNS)

    transposed_bytes = 32 * tile.features
    tile_ring_bytes = 3 * (8 * tile.rows + 40)
    other_bytes = transposed_bytes + tile_ring_bytes + 4 * (weight.num_experts + WARP_SIZE)
    other_bytes += -other_bytes % 1024

    num_stages = _MAX_STAGES
    while ring_bytes(stage_parts, num_stages) + other_bytes > _MAX_SHARED_BYTES:
        num_stages -= 1
    return num_stages, max(ring_bytes(stage_parts, num_stages) + other_bytes, LONE_BLOCK_BYTES)


def _pack_projection(gemm: ExpertGemm, tile: MoeTile) -> bytes:
    weight = gemm.weight
    if weight.scales is None:
        maps = padded_rows_map(weight.data.view(weight.num_experts, -1, weight.in_features), tile.features)
        maps += NO_TENSOR_MAP
    else:
        num_panels = tile.features // PANEL_ROWS
        stage_k = tile.stage_k_blocks * _K_BLOCK
        maps = plain_map(weight.data.flatten(1).view(torch.int64), num_panels, stage_k)
        maps += plain_map(weight.scales.flatten(1).view(torch.int64), num_panels, 2 * stage_k // FRAGMENT_COLUMNS)

    sizes = (gemm.x.stride(0), gemm.out.stride(0), weight.in_features, weight.out_features)
    members = maps + pack_pointers(gemm.x, gemm.out, weight.bias) + struct.pack("iiiif", *sizes, weight.output_scale)
    return members.ljust(_PROJECTION_BYTES, b"\0")
