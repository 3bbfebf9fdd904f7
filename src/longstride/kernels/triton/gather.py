"""Copies chosen rows of a matrix to float32: the embedding of each token, or the stream of each output."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.dequantize import load_tile
from longstride.kernels.triton.launch import Card
from longstride.kernels.triton.primitives import begin, widen
from longstride.kernels.triton.tensors import new_rows
from longstride.kernels.weights import Weight


def gather(card: Card, table: Tensor, indices: Tensor, live: Tensor) -> Tensor:
    """Rows past `live[0]` are zeros."""
    out = new_rows(len(indices), table.shape[1], torch.float32, table.device)
    rows = card.size(1, interpreted=64)
    grid = (triton.cdiv(len(out), rows), triton.cdiv(out.shape[1], 1024))
    card.launch(
        _gather, grid, table, table.stride(0), indices, live, len(out), out, out.stride(0), out.shape[1], rows, 1024
    )
    return out


def embed(card: Card, table: Weight, ids: Tensor, live: Tensor) -> Tensor:
    if table.scales is None:
        return gather(card, table.data, ids, live)
    out = new_rows(len(ids), table.inputs, torch.float32, ids.device)
    rows = card.size(1, interpreted=32)
    card.launch(
        _gather_packed, (triton.cdiv(len(out), rows), triton.cdiv(table.inputs, 256)),
        table.data, table.scales.view(torch.int32), ids, live, len(out), out, table.inputs,
        table.format.bits, rows, 256,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _gather(table, stride, indices, live, rows, out, out_stride, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    begin()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    index = tl.where(row < tl.load(live), tl.load(indices + row, row < rows), -1).to(tl.int64)
    values = tl.load(table + index * stride + column, (index >= 0) & (column < width), 0.0)
    tl.store(out + row * out_stride + column, widen(values), (row < rows) & (column < width))


@triton.jit(do_not_specialize=["rows"])
def _gather_packed(
    words, scales, ids, live, rows, out, width, BITS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    begin()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    index = tl.where(row < tl.load(live), tl.load(ids + row, row < rows), 0).to(tl.int64)[:, None, None]
    group = tl.program_id(1) * (BLOCK // 32) + tl.arange(0, BLOCK // 32)[None, :, None]
    strips = load_tile(words, scales, index // 16 * (width // 32) + group, group < width // 32, BITS, tl.float32)
    wanted = tl.arange(0, 16)[None, :, None] == index % 16
    values = tl.sum(tl.where(wanted, tl.reshape(strips, (ROWS, 16, BLOCK)), 0), 1)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out + row[:, None] * width + column, values, (row[:, None] < rows) & (column < width))
