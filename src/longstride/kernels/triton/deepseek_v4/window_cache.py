"""A slot's recent tokens: keeping them in a ring, finding them again, and pooling them into groups."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, pdl_exit, pdl_launch_dependents, pdl_wait
from longstride.kernels.triton.tensors import ensure_aligned
from longstride.kernels.triton.work_lists import TOKEN_BLOCK_SIZE, load_num_spans, load_offset_in_row, load_span


class History(NamedTuple):
    """The step's tokens and the ring of those before, as one argument."""

    step: Tensor
    step_stride: int
    ring: Tensor
    slot_stride: int
    ring_stride: int
    LENGTH: Any


def as_history(x: Tensor, ring: Tensor) -> History:
    x = ensure_aligned(x)
    return History(x, x.stride(0), ring, ring.stride(0), ring.stride(1), tl.constexpr(ring.shape[1]))


@device_function
def recall(history, slot, query_start_loc, row_position, position):
    """The address of what a row's request had at a position."""
    own = history.step + (query_start_loc + position - row_position).to(tl.int64) * history.step_stride
    return tl.where(position >= row_position, own, _in_ring(history, slot, position))


@device_function
def _in_ring(history, slot, position):
    index = (position.to(tl.uint32) % history.LENGTH).to(tl.int32)
    return history.ring + slot.to(tl.int64) * history.slot_stride + index * history.ring_stride


def remember(gpu: Gpu, x: Tensor, ring: Tensor, layout: Layout) -> None:
    block = triton.next_power_of_2(x.shape[1])
    tile = gpu.block_size(max(1, 2048 // block), interpreted=gpu.items_per_program(len(x), block))
    gpu.launch(
        _remember,
        (triton.cdiv(len(x), tile),),
        as_history(x, ring),
        layout.backend_metadata.tokens,
        x.shape[1],
        tile,
        block,
    )


@triton.jit
def _remember(history, work, WIDTH: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr):
    token, column = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, BLOCK)[None, :]
    counted = token < load_num_spans(work)
    _token, position, remaining, slot = load_span(work, tl.where(counted, token, 0))
    mask = counted & (remaining <= history.LENGTH) & (column < WIDTH)
    pdl_begin()
    values = tl.load(history.step + token.to(tl.int64) * history.step_stride + column, mask)
    tl.store(_in_ring(history, slot, position) + column, values, mask)


def compress_kv(gpu: Gpu, x: Tensor, ring: Tensor, bias: Tensor, size: int, layout: Layout) -> Tensor:
    out, ratio, halves = x.new_empty(len(x), size), len(bias), bias.shape[1] // size
    groups, members = (triton.next_power_of_2(n) for n in (triton.cdiv(TOKEN_BLOCK_SIZE.value, ratio), halves * ratio))
    block = min(triton.next_power_of_2(size), gpu.block_size(max(16, 2048 // (groups * members)), interpreted=512))
    blocks = triton.cdiv(size, block)
    (programs,) = gpu.persistent_grid(layout.max_rows + len(x) // TOKEN_BLOCK_SIZE.value, 16, second_axis=blocks)
    gpu.launch(
        _pool_groups, (programs, blocks),
        as_history(x, ring), bias, bias.stride(0), out, layout.backend_metadata.token_blocks,
        size, ratio, halves, groups, members, block, enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit
def _pool_groups(
    history, bias, bias_stride, out, work, SIZE: tl.constexpr, RATIO: tl.constexpr, HALVES: tl.constexpr,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """An item is a stretch. The axes are the groups that end in it, their members, and channels."""
    pdl_launch_dependents()
    lane, member = tl.arange(0, TOKEN_BLOCK_SIZE)[:, None, None], tl.arange(0, MEMBERS)[None, :, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    column, real = member // RATIO * SIZE + channel, (member < HALVES * RATIO) & (channel < SIZE)
    for item in range(tl.program_id(0), load_num_spans(work), tl.num_programs(0)):
        start, position, remaining, slot = load_span(work, item)
        offset, length = load_offset_in_row(work, item), tl.minimum(remaining, TOKEN_BLOCK_SIZE)
        results = out + start.to(tl.int64) * SIZE + channel
        first = RATIO - 1 - position % RATIO
        pdl_wait()
        if first < length:
            last = first + tl.arange(0, GROUPS)[:, None, None] * RATIO
            source = position + last + 1 - HALVES * RATIO + member
            mask = (last < length) & (source >= 0) & real
            place = recall(history, slot, start - offset, position - offset, source) + column
            values, scores = tl.load(place, mask, 0.0), tl.load(place + HALVES * SIZE, mask, -float("inf"))
            scores += tl.load(bias + member % RATIO * bias_stride + column, real, 0.0)
            odds = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
            mean = tl.sum(odds * values, 1, keep_dims=True) / tl.sum(odds, 1, keep_dims=True)
            tl.store(results + last * SIZE, mean, (last < length) & (channel < SIZE))
        tl.store(results + lane * SIZE, 0.0, (lane < length) & ((position + lane + 1) % RATIO != 0) & (channel < SIZE))
    pdl_exit()
