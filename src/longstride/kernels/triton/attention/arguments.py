"""The arguments that the prefill and decode attention kernels share."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.attention import AttentionMask, KVCache
from longstride.kernels.triton.fp8 import view_as_fp8
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.tensors import HeadsArg, heads_arg

MAX_TILE_WIDTH = 256  # of the accumulator of a prefill, which must fit in registers


class PagedKVArg(NamedTuple):
    """A layer's KV cache and the page table, as one kernel argument. A page is [KV heads, tokens, head_dim]."""

    k_ptr: Tensor
    v_ptr: Tensor
    page_table_ptr: Tensor
    page_table_stride: int
    v_scale: float | None  # None unless the cache is FP8
    NUM_HEADS: tl.constexpr
    PAGE_SIZE: tl.constexpr
    HEAD_DIM: tl.constexpr


class MaskArg(NamedTuple):
    """The constants that decide which of this rank's keys a token sees, as one kernel argument."""

    CAUSAL: tl.constexpr
    SLIDING_WINDOW: tl.constexpr  # 0 for none
    DCP_RANK: tl.constexpr
    DCP_SIZE: tl.constexpr


@dataclass(frozen=True)
class AttentionArgs:
    """The inputs of one attention call, in the form in which the kernels take them."""

    q: HeadsArg
    kv: PagedKVArg
    qk_scale: float  # the softmax scale, times log2(e) and an FP8 cache's key scale
    gate: HeadsArg | None
    sinks: Tensor | None
    mask: MaskArg
    num_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def group_size(self) -> int:
        """The number of query heads that share a KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def block_d(self) -> int:
        """The width of a tile that holds one head."""
        return int(triton.next_power_of_2(self.head_dim))

    @property
    def has_wide_heads(self) -> bool:
        """Whether a head is too wide for the usual tiles."""
        return self.block_d > MAX_TILE_WIDTH

    @property
    def is_float32(self) -> bool:
        """Whether the GEMMs are in float32, which tensor cores do not compute."""
        return self.q.data.dtype == torch.float32

    @property
    def is_fp8_cache(self) -> bool:
        return self.kv.v_scale is not None

    def block_n(self, gpu: Gpu) -> int:
        """Returns the number of keys in a tile. It shapes the sums, so it must not depend on the tier."""
        if self.is_float32:
            num_keys = 16
        elif self.has_wide_heads:
            num_keys = 32 if gpu.fits_hopper_tiles else 16
        elif gpu.fits_hopper_tiles or self.block_d < 256:
            num_keys = 64
        else:
            num_keys = 32
        return gpu.block_size(num_keys, interpreted=self.kv.PAGE_SIZE.value)


def attention_args(
    gpu: Gpu,
    q: Tensor,
    kv_cache: KVCache,
    scale: float,
    layout: Layout,
    gate: Tensor | None,
    mask: AttentionMask,
    sinks: Tensor | None,
) -> AttentionArgs:
    """Converts the arguments of `Kernels.paged_attention`."""
    _, num_heads, head_dim = q.shape
    sequences = layout.sequences

    keys = kv_cache.keys
    values = kv_cache.values
    k_scale = 1.0
    v_scale = None
    if kv_cache.scales:
        keys = view_as_fp8(gpu, keys)
        values = view_as_fp8(gpu, values)
        k_scale, v_scale = map(float, kv_cache.scales)

    page_table = sequences.page_table if kv_cache.page_table is None else kv_cache.page_table
    kv = PagedKVArg(
        k_ptr=keys,
        v_ptr=values,
        page_table_ptr=page_table,
        page_table_stride=page_table.stride(0),
        v_scale=v_scale,
        NUM_HEADS=tl.constexpr(kv_cache.num_kv_heads),
        PAGE_SIZE=tl.constexpr(keys.shape[2]),
        HEAD_DIM=tl.constexpr(head_dim),
    )
    mask_arg = MaskArg(
        CAUSAL=tl.constexpr(mask.causal),
        SLIDING_WINDOW=tl.constexpr(mask.sliding_window),
        DCP_RANK=tl.constexpr(sequences.dcp_rank),
        DCP_SIZE=tl.constexpr(sequences.dcp_size),
    )
    return AttentionArgs(
        q=heads_arg(q),
        kv=kv,
        qk_scale=scale * k_scale * math.log2(math.e),
        gate=None if gate is None else heads_arg(gate),
        sinks=sinks,
        mask=mask_arg,
        num_heads=num_heads,
        num_kv_heads=kv_cache.num_kv_heads,
        head_dim=head_dim,
    )
