"""Launches the kernels of prefill_attention.cu, decode_attention.cu and decode_attention_fp8.cu."""

import struct

import torch
from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper.compiler import KernelSpec, ring_bytes
from longstride.kernels.hopper.driver import K_BLOCK_BYTES, launch, swizzled_map
from longstride.kernels.hopper.wgmma import Wgmma
from longstride.kernels.hopper.work_list import RECORD_CONSTANTS
from longstride.kernels.layout import Layout
from longstride.kernels.triton.attention.arguments import AttentionArgs
from longstride.kernels.triton.attention.decode import PARTITION_SIZE, AttentionSplits, num_kv_splits
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.work_lists import work_lists

PAGE_SIZE = 64
_NUM_CONSUMERS = 2  # warpgroups
_HEADS_PER_ITEM = _NUM_CONSUMERS
_MAX_QUERIES = 128  # of a decode item
_FP8_QUERY_WIDTHS = (8, 32, 96)  # as in decode_attention_fp8.cu
_NUM_THREADS = 384
_MAX_SHARED_BYTES = 227 * 1024
_STAGES_BY_HEAD_DIM = {64: 8, 128: 8, 256: 5}


def supports_prefill(args: AttentionArgs) -> bool:
    return _is_supported(args) and not args.is_fp8_cache and args.group_size % _HEADS_PER_ITEM == 0


def supports_decode(args: AttentionArgs) -> bool:
    if args.is_fp8_cache:
        return _is_supported(args) and args.group_size <= max(_FP8_QUERY_WIDTHS) and args.head_dim >= K_BLOCK_BYTES
    return _is_supported(args) and args.group_size <= _MAX_QUERIES


def _is_supported(args: AttentionArgs) -> bool:
    """Checks what both kernels require. The result depends on the model alone, and never on the step."""
    mask = args.mask
    is_plain_causal = bool(mask.CAUSAL.value and not mask.SLIDING_WINDOW.value and mask.DCP_SIZE.value == 1)
    has_dense_heads = args.q.head_stride == args.head_dim
    return is_plain_causal and has_dense_heads and not args.is_float32 and args.head_dim in _STAGES_BY_HEAD_DIM


def prefill_attention(gpu: Gpu, args: AttentionArgs, layout: Layout, out: Tensor) -> None:
    """Writes the prefill tokens' part of the dense [tokens, heads, head_dim] `out`."""
    head_k_blocks = args.head_dim * out.itemsize // K_BLOCK_BYTES
    maps = [
        swizzled_map(args.q.data.flatten(1), PAGE_SIZE, _HEADS_PER_ITEM * head_k_blocks),
        swizzled_map(args.kv.k_ptr.flatten(0, 2), PAGE_SIZE, head_k_blocks),
        swizzled_map(args.kv.v_ptr.flatten(0, 2), PAGE_SIZE, head_k_blocks),
    ]
    gate = args.gate
    arguments = struct.pack(
        "PPPPPiiiiif",
        out.data_ptr(),
        gate.data.data_ptr() if gate else 0,
        0 if args.sinks is None else args.sinks.data_ptr(),
        work_lists(layout).prefill_chunks.data_ptr(),
        args.kv.page_table_ptr.data_ptr(),
        args.kv.page_table_stride,
        gate.token_stride if gate else 0,
        gate.head_stride if gate else 0,
        args.num_heads,
        args.num_kv_heads,
        args.qk_scale,
    )
    num_items = cdiv(len(out), PAGE_SIZE) * args.num_heads // _HEADS_PER_ITEM  # more if rows are short
    spec = _prefill_spec(args.head_dim, out.dtype, has_gate=gate is not None)
    launch(gpu, spec, min(num_items, gpu.num_sms), [*maps, arguments])


def _prefill_spec(head_dim: int, dtype: torch.dtype, *, has_gate: bool) -> KernelSpec:
    num_stages = _STAGES_BY_HEAD_DIM[head_dim]
    tile_bytes = PAGE_SIZE * head_dim * dtype.itemsize
    constants = {
        "IS_BFLOAT16": dtype == torch.bfloat16,
        "HEAD_DIM": head_dim,
        "NUM_CONSUMERS": _NUM_CONSUMERS,
        "NUM_STAGES": num_stages,
        "HAS_GATE": has_gate,
        **RECORD_CONSTANTS,
    }
    return KernelSpec(
        name="prefill_attention_hopper_kernel",
        file="prefill_attention.cu",
        constants=tuple(constants.items()),
        wgmmas=_wgmmas(head_dim, dtype),
        num_threads=_NUM_THREADS,
        shared_bytes=ring_bytes([_HEADS_PER_ITEM * tile_bytes], 1) + ring_bytes([tile_bytes], num_stages),
    )


def decode_attention(gpu: Gpu, args: AttentionArgs, layout: Layout, splits: AttentionSplits) -> None:
    """Writes every split that holds a key which its token sees."""
    kv = args.kv
    head_k_blocks = args.head_dim * kv.k_ptr.itemsize // K_BLOCK_BYTES
    maps = [swizzled_map(cache.flatten(0, 2), PAGE_SIZE, head_k_blocks) for cache in (kv.k_ptr, kv.v_ptr)]

    tensors = (args.q.data, splits.out, splits.lse, work_lists(layout).decode_rows, kv.page_table_ptr)
    arguments = struct.pack(
        "PPPPPiiff",
        *(tensor.data_ptr() for tensor in tensors),
        kv.page_table_stride,
        args.q.token_stride,
        args.qk_scale,
        1 if kv.v_scale is None else kv.v_scale,
    )
    max_items = layout.max_rows * args.num_kv_heads * num_kv_splits(args.num_kv_heads)
    spec = _fp8_decode_spec(args) if args.is_fp8_cache else _decode_spec(args)
    launch(gpu, spec, min(max_items, gpu.num_sms), [*maps, arguments])


def _decode_spec(args: AttentionArgs) -> KernelSpec:
    dtype = args.q.data.dtype
    row_bytes = args.head_dim * dtype.itemsize
    num_stages = _STAGES_BY_HEAD_DIM[args.head_dim]
    constants = {
        **_decode_constants(args),
        "IS_BFLOAT16": dtype == torch.bfloat16,
        "MAX_QUERIES": _MAX_QUERIES,
        "NUM_CONSUMERS": _NUM_CONSUMERS,
        "NUM_STAGES": num_stages,
    }
    return KernelSpec(
        name="decode_attention_hopper_kernel",
        file="decode_attention.cu",
        constants=tuple(constants.items()),
        wgmmas=_wgmmas(args.head_dim, dtype),
        num_threads=_NUM_THREADS,
        shared_bytes=_MAX_QUERIES * row_bytes + ring_bytes([PAGE_SIZE * row_bytes], num_stages),
    )


def _fp8_decode_spec(args: AttentionArgs) -> KernelSpec:
    constants = {
        **_decode_constants(args),
        "IS_BFLOAT16": False,
        "Q_IS_BFLOAT16": args.q.data.dtype == torch.bfloat16,
        "MAX_QUERIES": max(_FP8_QUERY_WIDTHS),
    }
    return KernelSpec(
        name="decode_attention_fp8_hopper_kernel",
        file="decode_attention_fp8.cu",
        constants=tuple(constants.items()),
        wgmmas=tuple(Wgmma(width, torch.float16, a_in_registers=True) for width in _FP8_QUERY_WIDTHS),
        num_threads=_NUM_THREADS,
        shared_bytes=_MAX_SHARED_BYTES,
    )


def _decode_constants(args: AttentionArgs) -> dict[str, int]:
    return {
        "HEAD_DIM": args.head_dim,
        "NUM_HEADS": args.num_heads,
        "NUM_KV_HEADS": args.num_kv_heads,
        "NUM_SPLITS": num_kv_splits(args.num_kv_heads),
        "PARTITION_SIZE": PARTITION_SIZE,
        **RECORD_CONSTANTS,
    }


def _wgmmas(head_dim: int, dtype: torch.dtype) -> tuple[Wgmma, ...]:
    """Returns the wgmma instructions for Q K^T and for P V."""
    return Wgmma(PAGE_SIZE, dtype), Wgmma(head_dim, dtype, a_in_registers=True, transposes_b=True)
