"""Looks up rows of an embedding table that stays in host memory.

The GPU sends the indices to the host, a host callback gathers the rows' bytes into pinned memory, and
`host_embedding_kernel` reads them from there and dequantizes them.
"""

import resource
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from longstride.kernels.ops.hyper_connections import HostTable
from longstride.kernels.triton.fp8 import from_fp8
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.offload.host_blocks import decode_host_blocks
from longstride.kernels.triton.offload.host_callback import BufferSpec, HostCallbacks, HostCopy, load_from_host
from longstride.kernels.triton.primitives import device_function, pdl_begin, store_rounded, to_float32
from longstride.kernels.triton.tensors import empty_aligned

_TABLE_GROUP_SIZE = tl.constexpr(32)  # values that share a scale
_NUM_THREADS = 16  # more than many hosts have cores, since a row that is not in memory makes its thread wait for disk
_MIN_ROWS_PER_THREAD = 1024  # while the table is in memory
_MAX_WARM_PAGE_FAULTS = 2


def host_embedding(
    gpu: Gpu, callbacks: HostCallbacks, table: HostTable, indices: Tensor, num_tokens: Tensor, dtype: torch.dtype
) -> Tensor:
    """Returns, for each token, the table's rows at its `indices`, side by side."""
    M, rows_per_token = indices.shape
    width = rows_per_token * table.width
    out = empty_aligned(M, width, dtype, indices.device)

    is_fp8 = table.shards[0].dtype == torch.float8_e4m3fn
    values = [shard.view(torch.uint8) if is_fp8 else shard for shard in table.shards]
    parts = [values] if table.scales is None else [values, [table.scales]]
    index_spec = BufferSpec(rows_per_token, torch.int32)
    part_specs = [BufferSpec(rows_per_token * part[0].shape[1], part[0].dtype) for part in parts]
    host_num_tokens, host_indices, *gathered = callbacks.buffers(M, index_spec, *part_specs)
    gathers = [
        Gather(
            shards=[_as_byte_rows(shard, len(shard)) for shard in part], out=_as_byte_rows(buffer, M * rows_per_token)
        )
        for part, buffer in zip(parts, gathered, strict=True)
    ]

    callbacks.send(num_tokens, host_num_tokens, [HostCopy(indices, host_indices)])
    callbacks.run_on_host(partial(shared_gatherer().gather, gathers, host_indices.numpy(), host_num_tokens.numpy()))

    if table.encoding:
        decode_host_blocks(gpu, gathered[0], table.encoding, num_tokens, out)
        return out

    block_m = gpu.block_size(1, interpreted=64)
    # With fewer groups than a program has threads, Triton would fetch a scale across the bus for each value.
    block_groups = gpu.block_size(128, interpreted=16)
    gpu.launch(
        host_embedding_kernel,
        (triton.cdiv(M, block_m), triton.cdiv(width, block_groups * _TABLE_GROUP_SIZE.value)),
        values_ptr=gathered[0],
        scales_ptr=None if table.scales is None else gathered[1],
        num_tokens_ptr=num_tokens,
        out_ptr=out,
        stride_om=out.stride(0),
        WIDTH=width,
        BLOCK_M=block_m,
        BLOCK_GROUPS=block_groups,
    )
    return out


def _as_byte_rows(x: Tensor, num_rows: int) -> NDArray[np.uint8]:
    return x.view(-1).view(torch.uint8).view(num_rows, -1).numpy()


class Gather(NamedTuple):
    """A table's values or scales, and the buffer that chosen rows of them are copied to."""

    shards: Sequence[NDArray[np.uint8]]
    out: NDArray[np.uint8]

    def copy(self, rows: NDArray[np.int32], start: int, end: int, shard_order: NDArray[np.intp] | None) -> None:
        """Copies `rows` from `start` to `end` to their places in the buffer. With shards, those count in that order."""
        if shard_order is None:
            out = self.out[start:end]
            self.shards[0].take(rows[start:end], axis=0, out=out, mode="clip")  # the default mode copies twice
            return

        places = shard_order[start:end]
        shard_numbers, rows_in_shard = np.divmod(rows[places], len(self.shards[0]))
        run_ends = (np.flatnonzero(np.diff(shard_numbers)) + 1).tolist()
        for first, last in pairwise([0, *run_ends, len(places)]):
            shard = self.shards[shard_numbers[first]]
            self.out[places[first:last]] = shard.take(rows_in_shard[first:last], axis=0, mode="clip")


class RowGatherer:
    """Gathers rows of tables. Threads share the work if there is much, or if the last gather had to wait for disk."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_NUM_THREADS, thread_name_prefix="host-embedding")
        self._is_cold = False

    def gather(self, gathers: Sequence[Gather], indices: NDArray[np.int32], num_tokens: NDArray[np.int32]) -> None:
        rows = indices[: num_tokens[0]].ravel()
        if not len(rows):
            return
        faults_before = _num_major_page_faults()

        # Each shard takes calls of its own, so a thread should meet few shards.
        shards = gathers[0].shards
        shard_order = np.argsort(rows) if len(shards) > 1 else None

        def gather_range(start: int, end: int) -> None:
            for gather in gathers:
                gather.copy(rows, start, end, shard_order)

        min_rows_per_thread = 1 if self._is_cold else _MIN_ROWS_PER_THREAD
        num_threads = min(_NUM_THREADS, len(rows) // min_rows_per_thread)
        if num_threads < 2:
            gather_range(0, len(rows))
        else:
            bounds = [len(rows) * thread // num_threads for thread in range(num_threads + 1)]
            list(self._pool.map(gather_range, bounds, bounds[1:]))  # waits for all, and raises what they raise

        self._is_cold = _num_major_page_faults() - faults_before > _MAX_WARM_PAGE_FAULTS


@cache
def shared_gatherer() -> RowGatherer:
    """Returns the one gatherer of this process."""
    return RowGatherer()


def _num_major_page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


@triton.jit
def host_embedding_kernel(
    values_ptr,
    scales_ptr,
    num_tokens_ptr,
    out_ptr,
    stride_om,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
):
    """Converts the gathered rows to the activations' type. Bytes are FP8, and only they may have scales."""
    NUM_GROUPS: tl.constexpr = WIDTH // _TABLE_GROUP_SIZE
    pdl_begin()
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None, None]
    offs_group = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[None, :, None]
    offs_n = offs_group * _TABLE_GROUP_SIZE + tl.arange(0, _TABLE_GROUP_SIZE)[None, None, :]
    is_real = offs_m < tl.load(num_tokens_ptr)
    mask = is_real & (offs_n < WIDTH)

    values = load_from_host(values_ptr + offs_m * WIDTH + offs_n, mask)
    if values.dtype == tl.uint8:  # noqa: SIM108
        values = from_fp8(values, tl.float32)
    else:
        values = to_float32(values)
    if scales_ptr is not None:
        scales = load_from_host(scales_ptr + offs_m * NUM_GROUPS + offs_group, is_real & (offs_group < NUM_GROUPS))
        values *= _from_e8m0(scales)
    store_rounded(out_ptr + offs_m * stride_om + offs_n, values, mask)


@device_function
def _from_e8m0(scales):
    """Converts scale bytes b to 2^(b - 127). For b = 0 that is a subnormal float32."""
    exponents = scales.to(tl.int32)
    return tl.where(exponents > 0, exponents << 23, 1 << 22).to(tl.float32, bitcast=True)
