"""Launches the kernel of prefill_attention.cu."""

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
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.work_lists import work_lists

PAGE_SIZE = 64
_HEADS_PER_ITEM = 2
_NUM_THREADS = 384
_STAGES_BY_HEAD_DIM = {64: 8, 128: 8, 256: 5}


def supports_attention(args: AttentionArgs) -> bool:
    """Whether the kernel takes these arguments. It depends on the model alone, and never on the step."""
    q = args.q
    is_plain_causal = args.mask.CAUSAL.value and not args.mask.SLIDING_WINDOW.value and args.mask.DCP_SIZE.value == 1
    return (
        bool(is_plain_causal)
        and not (args.is_float32 or args.is_fp8_cache)
        and args.group_size % _HEADS_PER_ITEM == 0
        and args.head_dim in _STAGES_BY_HEAD_DIM
        and q.head_stride == args.head_dim
    )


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
        "PPPPiiiiif",
        out.data_ptr(),
        gate.data.data_ptr() if gate else 0,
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
    spec = attention_spec(args.head_dim, out.dtype, has_gate=gate is not None)
    launch(gpu, spec, min(num_items, gpu.num_sms), [*maps, arguments])


def attention_spec(head_dim: int, dtype: torch.dtype, *, has_gate: bool) -> KernelSpec:
    num_stages = _STAGES_BY_HEAD_DIM[head_dim]
    tile_bytes = PAGE_SIZE * head_dim * dtype.itemsize
    constants = {
        "IS_BFLOAT16": dtype == torch.bfloat16,
        "HEAD_DIM": head_dim,
        "NUM_STAGES": num_stages,
        "HAS_GATE": has_gate,
        **RECORD_CONSTANTS,
    }
    return KernelSpec(
        name="prefill_attention_hopper_kernel",
        file="prefill_attention.cu",
        constants=tuple(constants.items()),
        wgmmas=(Wgmma(PAGE_SIZE, dtype), Wgmma(head_dim, dtype, a_in_registers=True, transposes_b=True)),
        num_threads=_NUM_THREADS,
        shared_bytes=ring_bytes([_HEADS_PER_ITEM * tile_bytes], 1) + ring_bytes([tile_bytes], num_stages),
    )
