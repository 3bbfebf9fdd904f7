"""Looks up rows of a table that stays on the host, which gathers their bytes. The card decodes them."""

import resource
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from longstride.kernels.ops.hyper_connections import HostTable
from longstride.kernels.triton.fp8 import from_fp8
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.offload.host_callback import Crossings, from_host
from longstride.kernels.triton.primitives import pdl_begin, store_rounded, to_float32

Bytes = NDArray[np.uint8]

_GROUP = tl.constexpr(32)  # values that share a scale
_READERS = 16  # more than many hosts have cores: a row that is not in memory keeps its thread waiting for the disk
_LEAST = 1024  # rows that are worth a thread


def look_up(gpu: Gpu, crossings: Crossings, table: HostTable, rows: Tensor, live: Tensor, out: Tensor) -> Tensor:
    (tokens, columns), width = rows.shape, out.shape[1]
    planes = [table.values] if table.scales is None else [table.values.view(torch.uint8), table.scales]
    buffers = crossings.buffers(tokens, (columns, torch.int32), *((columns * x.shape[1], x.dtype) for x in planes))
    count, wanted, values, *scales = buffers
    pairs = [(_bytes(x, len(x)), _bytes(to, tokens * columns)) for x, to in zip(planes, buffers[2:], strict=True)]
    crossings.send((live, rows), buffers)
    crossings.answer(partial(_readers().gather, pairs, wanted.numpy(), count.numpy()))
    # With fewer groups than a program has threads, Triton would fetch a scale across the bus for each value.
    tile, groups = gpu.block_size(1, interpreted=64), gpu.block_size(128, interpreted=16)
    gpu.launch(
        _decode, (triton.cdiv(tokens, tile), triton.cdiv(width, groups * _GROUP.value)),
        values, scales[0] if scales else None, live, out, out.stride(0), width, tile, groups,
    )  # fmt: skip
    return out


def _bytes(x: Tensor, rows: int) -> Bytes:
    return x.view(-1).view(torch.uint8).view(rows, -1).numpy()


class _Readers:
    """Threads that share a gather if it is large, or if the last one had to wait for the disk."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_READERS, "look-up")
        self._cold = False

    def gather(self, pairs: list[tuple[Bytes, Bytes]], wanted: NDArray[np.int32], count: NDArray[np.int32]) -> None:
        rows, faults = wanted[: count[0]].ravel(), _faults()

        def take(start: int, stop: int) -> None:
            for table, out in pairs:
                table.take(rows[start:stop], 0, out[start:stop], "clip")  # in its default mode it copies twice

        if (shares := min(_READERS, len(rows) // (1 if self._cold else _LEAST))) < 2:
            take(0, len(rows))
        else:
            ends = [len(rows) * share // shares for share in range(shares + 1)]
            list(self._pool.map(take, ends, ends[1:]))
        self._cold = _faults() > faults + 2


_readers = cache(_Readers)


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


@triton.jit
def _decode(values, scales, live, out, stride, WIDTH: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr):
    pdl_begin()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[None, :, None]
    column = group * _GROUP + tl.arange(0, _GROUP)[None, None, :]
    counted = row < tl.load(live)
    mask = counted & (column < WIDTH)
    found = from_host(values + row * WIDTH + column, mask)
    if scales is None:
        result = to_float32(found)
    else:
        power = from_host(scales + row * (WIDTH // _GROUP) + group, counted & (group < WIDTH // _GROUP)).to(tl.int32)
        result = from_fp8(found, tl.float32) * tl.where(power > 0, power << 23, 1 << 22).to(tl.float32, bitcast=True)
    store_rounded(out + row * stride + column, result, mask)
