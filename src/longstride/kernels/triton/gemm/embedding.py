"""Copies chosen rows of a matrix to float32: the embedding of each token, or the stream of each output."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.fp8 import from_fp8
from longstride.kernels.triton.gemm.dequantize import load_tile
from longstride.kernels.triton.gemm.matrix import as_matrix
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin, to_float32
from longstride.kernels.triton.tensors import empty_aligned
from longstride.kernels.weights import Weight


def gather(gpu: Gpu, table: Tensor, indices: Tensor, live: Tensor) -> Tensor:
    """Rows past `live[0]` are zeros."""
    out = empty_aligned(len(indices), table.shape[1], torch.float32, table.device)
    rows = gpu.block_size(1, interpreted=64)
    grid = (triton.cdiv(len(out), rows), triton.cdiv(out.shape[1], 1024))
    gpu.launch(
        _gather, grid, table, table.stride(0), indices, live, len(out), out, out.stride(0), out.shape[1], rows, 1024
    )
    return out


def embed(gpu: Gpu, table: Weight, ids: Tensor, live: Tensor, first: int) -> Tensor:
    out = empty_aligned(len(ids), table.in_features, torch.float32, ids.device)
    rows = gpu.block_size(1, interpreted=32)
    grid = (triton.cdiv(len(out), rows), triton.cdiv(table.in_features, 256))
    gpu.launch(_embed, grid, as_matrix(gpu, table), ids, live, first, len(out), out, out.stride(0), rows, 256)
    return out


@triton.jit(do_not_specialize=["rows"])
def _gather(table, stride, indices, live, rows, out, out_stride, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    pdl_begin()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    index = tl.where(row < tl.load(live), tl.load(indices + row, row < rows), -1).to(tl.int64)
    values = tl.load(table + index * stride + column, (index >= 0) & (column < width), 0.0)
    tl.store(out + row * out_stride + column, to_float32(values), (row < rows) & (column < width))


@triton.jit(do_not_specialize=["first", "rows"])
def _embed(w, ids, live, first, rows, out, out_stride, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    pdl_begin()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    index = tl.load(ids + row, row < rows, 0) - first
    found = (row < tl.load(live)) & (index >= 0) & (index < w.outputs)
    index = tl.where(found, index, 0).to(tl.int64)
    if w.BITS:
        strips = load_tile(w, index[:, :, None] // 16, tl.program_id(1) * BLOCK, BLOCK, False, tl.float32)
        wanted = tl.arange(0, 16)[None, :, None] == index[:, :, None] % 16
        values = tl.sum(tl.where(wanted, tl.reshape(strips, (ROWS, 16, BLOCK)), 0), 1)
    else:
        values = tl.load(w.data + index * w.inputs + column, column < w.inputs)
        if w.scales is None:
            values = to_float32(values)
        else:
            size = w.GROUP if w.GROUP else w.inputs
            place = (index // 16 * (w.inputs // size) + column // size) * 16 + index % 16
            values = from_fp8(values, tl.float32) * tl.load(w.scales + place, column < w.inputs)
    tl.store(out + row * out_stride + column, tl.where(found, values * w.gain, 0), (row < rows) & (column < w.inputs))
