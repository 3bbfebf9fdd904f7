"""Launches the grouped GEMMs of moe_gemm.cu, and chooses their tiles, which decide their speed and never their bits."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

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
from longstride.kernels.hopper.wgmma import WARP_SIZE, WGMMA_M, Wgmma
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.gemm.packing import FRAGMENT_COLUMNS, PANEL_ROWS
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.moe.fused_moe import Projection
from longstride.kernels.triton.moe.grouped_gemm import ExpertGemm
from longstride.kernels.triton.moe.routing import Routing
from longstride.kernels.triton.tensors import ensure_aligned
from longstride.kernels.weights import GROUP_SIZES, Activation, Weight, WeightFormat

LONE_BLOCK_BYTES = 114 * 1024  # no SM gets two blocks of this size; one that did would finish twice as late
INT4_FORMATS = (WeightFormat.INT4, WeightFormat.INT4_ZEROS, WeightFormat.INT4_AFFINE)
_KERNEL_NAMES = {
    WeightFormat.BFLOAT16: "moe_gemm_half_kernel",
    WeightFormat.MXFP4: "moe_gemm_mxfp4_kernel",
    **dict.fromkeys(INT4_FORMATS, "moe_gemm_int4_kernel"),
}
_K_BLOCK = K_BLOCK_BYTES // 2
_NUM_PRODUCER_WARPS = 4
_ROW_STEP = 16
_MAX_STAGES = 8
_MAX_SHARED_BYTES = 227 * 1024
_PROJECTION_BYTES = 448  # of the struct `Projection`
_MAX_BOX_K = 256  # as in moe_gemm_weights.cuh
_MIN_TALL_ROWS = 128  # such a tile's consumers take the producers' registers
_REGISTERS = {192: (152, 56), 256: (104, 64)}  # of a consumer and a producer, by a tall tile's features


class MoeTile(NamedTuple):
    rows: int
    features: int
    stage_k_blocks: int
    num_slots: int = 3  # the tiles that a block holds at a time; with fewer, the blocks finish closer together
    mma_sync_rows: int = 16  # more rows of 4-bit weights take wgmma

    @property
    def stage_k(self) -> int:
        return self.stage_k_blocks * _K_BLOCK


def choose_tile(max_tokens: int, num_pairs: int, weight: Weight) -> MoeTile:
    """Chooses by the rows of the average expert of a gate and up projection, as measured on an H200."""
    mean_rows = num_pairs / weight.num_experts
    is_mxfp4 = weight.format is WeightFormat.MXFP4
    rows = next((rows for rows in (16, 32) if rows >= max_tokens), 64)
    if not weight.format.quantized:
        if mean_rows <= 48:
            return MoeTile(rows, 128, 2)
        return MoeTile(192, 192, 1) if mean_rows <= 256 else MoeTile(128, 256, 1)

    if mean_rows <= 12:  # dequantizing limits the speed, and a long stage takes the fewest instructions
        if is_mxfp4 and weight.in_features % (5 * _K_BLOCK) == 0:
            return MoeTile(min(rows, 32), 192, 5, num_slots=2, mma_sync_rows=8)
        return MoeTile(min(rows, 32), 256, 4)
    if mean_rows <= 48:
        return MoeTile(rows, 192, 3) if is_mxfp4 else MoeTile(rows, 256, 2)
    return MoeTile(176 if is_mxfp4 else 160, 192, 2)


def _half_shared_tile(tile: MoeTile) -> MoeTile:
    """Returns the tile of a bfloat16 shared expert beside 4-bit ones. With few rows a wide one would finish late."""
    if tile.rows >= _MIN_TALL_ROWS:
        return tile._replace(stage_k_blocks=1)
    return tile._replace(features=WGMMA_M, stage_k_blocks=tile.stage_k_blocks * tile.features // (4 * WGMMA_M))


def supports(moe: MoEWeights, dtype: torch.dtype, *, with_shared: bool) -> bool:
    """Whether the kernel covers a layer's routed experts, and perhaps its shared one."""
    shared_gate_up, shared_down = moe.shared_expert if moe.shared_expert and with_shared else (moe.gate_up, moe.down)
    return (
        dtype == torch.bfloat16
        and moe.gate_up.format in _KERNEL_NAMES
        and moe.down.activation is Activation.IDENTITY
        and _is_stored_alike(moe.gate_up, moe.down)
        and _is_stored_alike(shared_gate_up, shared_down)
        and (_is_stored_alike(moe.gate_up, shared_gate_up) or shared_gate_up.format is WeightFormat.BFLOAT16)
        and _supports_projection(moe.gate_up, shared_gate_up)
        and _supports_projection(moe.down, shared_down)
    )


def _is_stored_alike(first: Weight, second: Weight) -> bool:
    return first.format is second.format and (not first.format.quantized or first.group_size == second.group_size)


def _supports_projection(routed: Weight, shared: Weight) -> bool:
    def is_covered(weight: Weight) -> bool:
        return (
            (not weight.format.quantized or weight.group_size in GROUP_SIZES)
            and weight.in_features % _K_BLOCK == 0
            and weight.out_features % PANEL_ROWS == 0
            and weight.halves is None
            and weight.input_permutation is None
            and activation_constants(weight) == activation_constants(routed)
        )

    return is_covered(routed) and is_covered(shared)


def grouped_gemms(gpu: Gpu, routing: Routing, num_tokens: Tensor, gate_up: Projection, down: Projection) -> None:
    """Does what Triton's `grouped_gemms` does, in one launch."""
    weight = gate_up.routed.weight
    max_tokens = len(routing.expert_pairs)
    num_pairs = len(gate_up.routed.out)
    shared_gate_up = gate_up.shared or gate_up.routed
    has_half_shared = shared_gate_up.weight.format is not weight.format
    tile = choose_tile(max_tokens, num_pairs, weight)
    shared_tile = _half_shared_tile(tile) if has_half_shared else tile
    num_panels = tile.features // PANEL_ROWS
    consumer_registers, producer_registers = _REGISTERS[tile.features] if tile.rows >= _MIN_TALL_ROWS else (0, 0)
    stage_bytes = max(_stage_bytes(tile, weight), _stage_bytes(shared_tile, shared_gate_up.weight))
    num_stages, shared_bytes = _fit_stages(tile, stage_bytes, weight.num_experts)

    constants = {
        **activation_constants(weight),
        "HAS_BIAS": weight.bias is not None or down.routed.weight.bias is not None,
        "IS_BFLOAT16": True,
        "IS_MXFP4": weight.format is WeightFormat.MXFP4,
        "IS_INT4": weight.format in INT4_FORMATS,
        "IS_AFFINE": weight.format is WeightFormat.INT4_AFFINE,
        "HAS_ZEROS": weight.zeros is not None,
        "GROUP_SIZE": weight.group_size if weight.format.quantized else _K_BLOCK,
        "NUM_EXPERTS": weight.num_experts,
        "TOP_K": num_pairs // max_tokens,
        "HAS_SHARED": gate_up.shared is not None,
        "HAS_HALF_SHARED": has_half_shared,
        "TILE_M": tile.rows,
        "ROW_STEP": _ROW_STEP,
        "NUM_PANELS": num_panels,
        "STAGE_K_BLOCKS": tile.stage_k_blocks,
        "SHARED_TILE_N": shared_tile.features,
        "SHARED_K_BLOCKS": shared_tile.stage_k_blocks,
        "NUM_STAGES": num_stages,
        "NUM_TILE_SLOTS": tile.num_slots,
        "MMA_SYNC_ROWS": tile.mma_sync_rows,
        "CONSUMER_REGISTERS": consumer_registers,
        "PRODUCER_REGISTERS": producer_registers,
    }
    widths = [8, *range(_ROW_STEP, tile.rows + 1, _ROW_STEP)]
    spec = KernelSpec(
        name=_KERNEL_NAMES[weight.format],
        file="moe_gemm.cu",
        constants=tuple(constants.items()),
        wgmmas=tuple(Wgmma(width, torch.bfloat16, in_registers) for width in widths for in_registers in (False, True)),
        num_threads=(num_panels + _NUM_PRODUCER_WARPS) * WARP_SIZE,
        shared_bytes=shared_bytes,
    )

    # These are the members of `MoeGemmArguments`.
    x = ensure_aligned(gate_up.routed.x)
    members = [
        _pack_projection(gate_up.routed._replace(x=x), tile),
        _pack_projection(shared_gate_up._replace(x=x), shared_tile),
        _pack_projection(down.routed, tile),
        _pack_projection(down.shared or down.routed, shared_tile),
        pack_pointers(routing.expert_pairs, routing.expert_counts, routing.counters, num_tokens),
        struct.pack("i28x", max_tokens),
    ]
    launch(gpu, spec, gpu.num_sms, [b"".join(members)])


def _stage_bytes(tile: MoeTile, weight: Weight) -> int:
    """Bounds the size of a stage of moe_gemm_weights.cuh."""
    num_bytes = 2 * tile.rows * tile.stage_k + tile.features * tile.stage_k * weight.format.bits // 8
    if weight.format.quantized:
        bytes_per_group = 3 if weight.format in INT4_FORMATS else 1  # int4 always has room for zero points
        num_bytes += tile.features * _stage_groups(tile, weight) * bytes_per_group
    return num_bytes + -num_bytes % 1024


def _stage_groups(tile: MoeTile, weight: Weight) -> int:
    return max(tile.stage_k // weight.group_size, 1)


def _fit_stages(tile: MoeTile, stage_bytes: int, num_experts: int) -> tuple[int, int]:
    """Returns the number of stages, and bytes that hold the kernel's `Storage` with that many."""
    transposed_bytes = 32 * tile.features
    tile_ring_bytes = tile.num_slots * (8 * tile.rows + 48)
    other_bytes = transposed_bytes + tile_ring_bytes + 4 * (num_experts + WARP_SIZE)
    other_bytes += -other_bytes % 1024

    num_stages = _MAX_STAGES
    while ring_bytes([stage_bytes], num_stages) + other_bytes > _MAX_SHARED_BYTES:
        num_stages -= 1
    return num_stages, max(ring_bytes([stage_bytes], num_stages) + other_bytes, LONE_BLOCK_BYTES)


def _pack_projection(gemm: ExpertGemm, tile: MoeTile) -> bytes:
    weight = gemm.weight

    def panel_map(tensor: Tensor | None, stage_items: int) -> bytes:
        """Maps [panels, fragments or groups, ...], in elements of 8 bytes."""
        if tensor is None:
            return NO_TENSOR_MAP
        box_columns = stage_items * tensor[0, 0].nbytes // 8
        return plain_map(tensor.flatten(1).view(torch.int64), tile.features // PANEL_ROWS, box_columns)

    if weight.format.quantized:
        maps = panel_map(weight.data, tile.stage_k // FRAGMENT_COLUMNS // cdiv(tile.stage_k, _MAX_BOX_K))
        maps += panel_map(weight.scales, _stage_groups(tile, weight))
        maps += panel_map(weight.zeros, _stage_groups(tile, weight))
    else:
        maps = padded_rows_map(weight.data.view(weight.num_experts, -1, weight.in_features), tile.features)
        maps += 2 * NO_TENSOR_MAP

    sizes = (gemm.x.stride(0), gemm.out.stride(0), weight.in_features, weight.out_features)
    members = maps + pack_pointers(gemm.x, gemm.out, weight.bias) + struct.pack("iiiif", *sizes, weight.output_scale)
    return members.ljust(_PROJECTION_BYTES, b"\0")
