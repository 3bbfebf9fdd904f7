"""The embedding overlay, and multimodal RoPE (M-RoPE; Wang et al., "Qwen2-VL", 2024)."""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import NUM_ROPE_AXES, Layout
from longstride.kernels.ops.multimodal import MultimodalOps
from longstride.kernels.triton.attention.rope import store_cos_sin
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.primitives import pdl_begin
from longstride.kernels.triton.row_fields import ROW_SLOT
from longstride.kernels.triton.tensors import tile_offsets

_OVERLAY_BLOCK_N = 1024


class TritonMultimodalOps(TritonBase, MultimodalOps):
    """Implements the ops that bring images into a step."""

    def overlay_embeddings(self, embeddings: Tensor, overlay: Tensor, indices: Tensor, num_tokens: Tensor) -> None:
        max_tokens, width = embeddings.shape
        block_m = self.gpu.block_size(1, interpreted=64)
        self.gpu.launch(
            overlay_embeddings_kernel,
            (triton.cdiv(max_tokens, block_m), triton.cdiv(width, _OVERLAY_BLOCK_N)),
            embeddings_ptr=embeddings,
            stride_em=embeddings.stride(0),
            overlay_ptr=overlay,
            stride_om=overlay.stride(0),
            indices_ptr=indices,
            num_tokens_ptr=num_tokens,
            N=width,
            BLOCK_M=block_m,
            BLOCK_N=_OVERLAY_BLOCK_N,
        )

    def mrope_cos_sin(self, inv_freq: Tensor, axes: Tensor, scale: float, layout: Layout) -> Tensor:
        num_freqs = len(inv_freq)
        cos_sin = inv_freq.new_empty(layout.max_tokens, 2, num_freqs)
        block_t = self.gpu.block_size(4, interpreted=256)
        self.gpu.launch(
            mrope_cos_sin_kernel,
            (triton.cdiv(layout.max_tokens, block_t),),
            inv_freq_ptr=inv_freq,
            axes_ptr=axes,
            scale=float(scale),
            positions_ptr=layout.positions,
            token_row_ptr=layout.token_row,
            rows_ptr=layout.rows,
            slot_offsets_ptr=layout.sequences.rope_offsets,
            token_offsets_ptr=layout.images.rope_offsets if layout.images else None,
            cos_sin_ptr=cos_sin,
            max_tokens=layout.max_tokens,
            max_rows=layout.max_rows,
            NUM_AXES=NUM_ROPE_AXES,
            NUM_FREQS=num_freqs,
            BLOCK_T=block_t,
            BLOCK_F=triton.next_power_of_2(num_freqs),
        )
        return cos_sin


@triton.jit
def overlay_embeddings_kernel(
    embeddings_ptr,
    stride_em,
    overlay_ptr,
    stride_om,
    indices_ptr,
    num_tokens_ptr,
    N,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    pdl_begin()
    offs_m, offs_n = tile_offsets(BLOCK_M, BLOCK_N)
    is_real = offs_m < tl.load(num_tokens_ptr)
    indices = tl.load(indices_ptr + offs_m, is_real, -1).to(tl.int64)

    mask = (indices >= 0) & (offs_n < N)
    rows = tl.load(overlay_ptr + indices * stride_om + offs_n, mask)
    tl.store(embeddings_ptr + offs_m * stride_em + offs_n, rows, mask)


@triton.jit(do_not_specialize=["max_tokens", "max_rows"])
def mrope_cos_sin_kernel(
    inv_freq_ptr,
    axes_ptr,
    scale,
    positions_ptr,
    token_row_ptr,
    rows_ptr,
    slot_offsets_ptr,
    token_offsets_ptr,
    cos_sin_ptr,
    max_tokens,
    max_rows,
    NUM_AXES: tl.constexpr,
    NUM_FREQS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_F: tl.constexpr,
):
    """Computes the cosines and sines of a block of tokens, with the arithmetic of `rope_cos_sin_kernel`."""
    pdl_begin()
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    offs_f = tl.arange(0, BLOCK_F)[None, :]
    mask = (token < max_tokens) & (offs_f < NUM_FREQS)

    row = tl.load(token_row_ptr + token, token < max_tokens, -1)
    slot = tl.load(rows_ptr + ROW_SLOT * max_rows + row, row >= 0, 0)
    positions = tl.load(positions_ptr + token, row >= 0, 0) + tl.load(slot_offsets_ptr + slot, row >= 0, 0)
    if token_offsets_ptr is not None:
        axes = tl.load(axes_ptr + offs_f, offs_f < NUM_FREQS, 0)
        positions = positions + tl.load(token_offsets_ptr + token * NUM_AXES + axes, mask, 0)

    angles = positions.to(tl.float32) * tl.load(inv_freq_ptr + offs_f, offs_f < NUM_FREQS, 0)
    store_cos_sin(cos_sin_ptr, angles, scale, token, offs_f, mask, NUM_FREQS)
