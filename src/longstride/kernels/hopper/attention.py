"""Launches the kernels of prefill_attention.cu, decode_attention.cu, decode_attention_fp8.cu and merge_attention.cu."""

import struct

import torch
from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper.attention_blocks import (
    HEAD_DIMS,
    DecodeBlock,
    MergeBlock,
    PrefillBlock,
    decode_block,
    merge_block,
    prefill_block,
)
from longstride.kernels.hopper.compiler import KernelSpec, ring_bytes
from longstride.kernels.hopper.driver import K_BLOCK_BYTES, launch, pack_pointers, swizzled_map
from longstride.kernels.hopper.wgmma import WARP_SIZE, WARPGROUP_SIZE, WGMMA_M, Wgmma
from longstride.kernels.hopper.work_list import RECORD_CONSTANTS
from longstride.kernels.layout import Layout
from longstride.kernels.triton.attention.arguments import AttentionArgs
from longstride.kernels.triton.attention.decode import PARTITION_SIZE, AttentionSplits
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.qwen4.block_masks import BlockMasks
from longstride.kernels.triton.work_lists import work_lists

PAGE_SIZE = 64
_MAX_SLICE_DIM = 256  # as in attention.cuh
_FP8_QUERY_WIDTHS = (8, 32, 96)  # as in decode_attention_fp8.cu
_MERGE_WARPS = 4
_MAX_SHARED_BYTES = 227 * 1024


def supports_prefill(args: AttentionArgs) -> bool:
    """Like `supports_decode`, it depends on the model alone, and never on the step."""
    mask = args.mask
    return (
        bool(mask.CAUSAL.value and mask.DCP_SIZE.value == 1)
        and args.q.head_stride == args.head_dim
        and not args.is_float32
        and args.head_dim in HEAD_DIMS
        and args.head_dim * args.kv.k_ptr.itemsize >= K_BLOCK_BYTES
    )


def supports_decode(args: AttentionArgs) -> bool:
    if args.is_fp8_cache and _num_slices(args) > 1:
        return False
    return supports_prefill(args) and args.group_size <= WGMMA_M


def prefill_attention(
    gpu: Gpu, args: AttentionArgs, layout: Layout, out: Tensor, masks: BlockMasks | None = None
) -> None:
    """Writes the prefill tokens' part of the dense [tokens, heads, head_dim] `out`.

    With `masks` a token sees only some blocks, and one that lies past their pages is left out.
    """
    block = prefill_block(args)
    heads_per_item = block.num_consumers // _num_slices(args)
    q_k_blocks = heads_per_item * args.head_dim * out.itemsize // K_BLOCK_BYTES
    maps = [swizzled_map(args.q.data.flatten(1), PAGE_SIZE, q_k_blocks), *_cache_maps(args)]

    arguments = _pack_output(args, out) + struct.pack(
        "PPiffP",
        work_lists(layout).prefill_chunks.data_ptr(),
        args.kv.page_table_ptr.data_ptr(),
        args.kv.page_table_stride,
        args.qk_scale,
        _value_scale(args),
        masks.words.data_ptr() if masks else 0,
    )
    items_per_chunk = args.num_kv_heads * cdiv(args.group_size, heads_per_item)
    num_items = cdiv(len(out), PAGE_SIZE) * items_per_chunk  # more if rows are short
    launch(gpu, _prefill_spec(args, block, masks), min(num_items, gpu.num_sms), [*maps, arguments])


def _prefill_spec(args: AttentionArgs, block: PrefillBlock, masks: BlockMasks | None) -> KernelSpec:
    tile_bytes = _tile_bytes(args)
    shared_bytes = ring_bytes([block.num_consumers * tile_bytes], block.num_query_stages)
    shared_bytes += ring_bytes([tile_bytes], block.num_stages)
    if args.is_fp8_cache:
        shared_bytes += ring_bytes([tile_bytes // 2], block.num_fp8_stages)

    constants = {
        **_layer_constants(args),
        **_block_constants(block),
        "HAS_GATE": args.gate is not None,
        "NUM_MASK_PAGES": masks.num_pages if masks else 0,
        "MASK_BLOCK_SIZE": masks.block_size if masks else PAGE_SIZE,
    }
    return KernelSpec(
        name="prefill_attention_hopper_kernel",
        file="prefill_attention.cu",
        constants=tuple(constants.items()),
        wgmmas=_wgmmas(args),
        num_threads=(block.num_consumers + 1) * WARPGROUP_SIZE,
        shared_bytes=shared_bytes,
    )


def decode_attention(gpu: Gpu, args: AttentionArgs, layout: Layout, out: Tensor) -> None:
    """Writes the decode tokens' part of the dense [tokens, heads, head_dim] `out`."""
    splits = AttentionSplits.empty(args, layout)
    _compute_splits(gpu, args, layout, splits)
    _merge_splits(gpu, args, layout, splits, out)


def _compute_splits(gpu: Gpu, args: AttentionArgs, layout: Layout, splits: AttentionSplits) -> None:
    """Writes every split that holds a key which its token sees."""
    tensors = (args.q.data, splits.out, splits.lse, work_lists(layout).decode_rows, args.kv.page_table_ptr)
    arguments = struct.pack(
        "PPPPPiiff",
        *(tensor.data_ptr() for tensor in tensors),
        args.kv.page_table_stride,
        args.q.token_stride,
        args.qk_scale,
        _value_scale(args),
    )

    constants = _split_constants(args, splits)
    if args.is_fp8_cache:
        spec = _fp8_decode_spec(constants)
        max_blocks = gpu.num_sms
    else:
        block = decode_block(args)
        spec = _decode_spec(args, block, constants)
        max_blocks = block.blocks_per_sm * gpu.num_sms
    max_items = layout.max_rows * args.num_kv_heads * splits.num_splits
    launch(gpu, spec, min(max_items, max_blocks), [*_cache_maps(args), arguments])


def _decode_spec(args: AttentionArgs, block: DecodeBlock, constants: dict[str, int]) -> KernelSpec:
    max_queries = block.num_consumers // _num_slices(args) * WGMMA_M
    constants = {**constants, **_block_constants(block), "MAX_QUERIES": max_queries}
    producer_threads = WARPGROUP_SIZE if block.num_consumers > 1 else WARP_SIZE  # a whole one can give up registers
    tile_bytes = _tile_bytes(args)
    query_bytes = block.num_consumers * tile_bytes
    if block.num_query_stages:
        query_bytes = ring_bytes([tile_bytes], block.num_query_stages)
    return KernelSpec(
        name="decode_attention_hopper_kernel",
        file="decode_attention.cu",
        constants=tuple(constants.items()),
        wgmmas=_wgmmas(args),
        num_threads=block.num_consumers * WARPGROUP_SIZE + producer_threads,
        shared_bytes=query_bytes + ring_bytes([tile_bytes], block.num_stages),
    )


def _fp8_decode_spec(constants: dict[str, int]) -> KernelSpec:
    constants = {**constants, "MAX_QUERIES": max(_FP8_QUERY_WIDTHS)}
    return KernelSpec(
        name="decode_attention_fp8_hopper_kernel",
        file="decode_attention_fp8.cu",
        constants=tuple(constants.items()),
        wgmmas=tuple(Wgmma(width, torch.float16, a_in_registers=True) for width in _FP8_QUERY_WIDTHS),
        num_threads=3 * WARPGROUP_SIZE,
        shared_bytes=_MAX_SHARED_BYTES,
    )


def _merge_splits(gpu: Gpu, args: AttentionArgs, layout: Layout, splits: AttentionSplits, out: Tensor) -> None:
    block = merge_block(args, layout.max_outputs)
    constants = {**_split_constants(args, splits), **_block_constants(block), "HAS_GATE": args.gate is not None}
    spec = KernelSpec(
        name="merge_attention_hopper_kernel",
        file="merge_attention.cu",
        constants=tuple(constants.items()),
        wgmmas=(),
        num_threads=_MERGE_WARPS * WARP_SIZE,
        shared_bytes=0,
    )
    arguments = _pack_output(args, out) + pack_pointers(splits.out, splits.lse, work_lists(layout).decode_tokens)
    num_items = layout.max_outputs * args.num_heads * args.head_dim // (block.lane_dims * WARP_SIZE)
    launch(gpu, spec, cdiv(num_items, _MERGE_WARPS), [arguments])


def _pack_output(args: AttentionArgs, out: Tensor) -> bytes:
    """Packs the struct `AttentionOutput` of attention_shape.cuh."""
    gate = args.gate
    gate_strides = (gate.token_stride, gate.head_stride) if gate else (0, 0)
    return pack_pointers(out, args.sinks, gate.data if gate else None) + struct.pack("ii", *gate_strides)


def _split_constants(args: AttentionArgs, splits: AttentionSplits) -> dict[str, int]:
    return {**_layer_constants(args), "NUM_SPLITS": splits.num_splits, "PARTITION_SIZE": PARTITION_SIZE}


def _layer_constants(args: AttentionArgs) -> dict[str, int]:
    return {
        "IS_BFLOAT16": _operand_dtype(args) == torch.bfloat16,
        "Q_IS_BFLOAT16": args.q.data.dtype == torch.bfloat16,
        "HEAD_DIM": args.head_dim,
        "NUM_HEADS": args.num_heads,
        "NUM_KV_HEADS": args.num_kv_heads,
        "SLIDING_WINDOW": args.mask.SLIDING_WINDOW.value,
        **RECORD_CONSTANTS,
    }


def _block_constants(block: PrefillBlock | DecodeBlock | MergeBlock) -> dict[str, int]:
    return {name.upper(): value for name, value in block._asdict().items()}


def _cache_maps(args: AttentionArgs) -> list[bytes]:
    """Returns the tensor maps of the keys and the values, whose boxes are one slice of one head in a page."""
    k_blocks = _slice_dim(args) * args.kv.k_ptr.itemsize // K_BLOCK_BYTES
    return [swizzled_map(cache.flatten(0, 2), PAGE_SIZE, k_blocks) for cache in (args.kv.k_ptr, args.kv.v_ptr)]


def _wgmmas(args: AttentionArgs) -> tuple[Wgmma, ...]:
    """Returns the wgmma instructions for Q K^T and for P V."""
    dtype = _operand_dtype(args)
    return Wgmma(PAGE_SIZE, dtype), Wgmma(_slice_dim(args), dtype, a_in_registers=True, transposes_b=True)


def _operand_dtype(args: AttentionArgs) -> torch.dtype:
    """Returns the type that tensor cores multiply. FP8 converts to float16 in one instruction."""
    return torch.float16 if args.is_fp8_cache else args.q.data.dtype


def _value_scale(args: AttentionArgs) -> float:
    return 1 if args.kv.v_scale is None else args.kv.v_scale


def _slice_dim(args: AttentionArgs) -> int:
    return min(args.head_dim, _MAX_SLICE_DIM)


def _num_slices(args: AttentionArgs) -> int:
    return args.head_dim // _slice_dim(args)


def _tile_bytes(args: AttentionArgs) -> int:
    return PAGE_SIZE * _slice_dim(args) * args.q.data.itemsize
