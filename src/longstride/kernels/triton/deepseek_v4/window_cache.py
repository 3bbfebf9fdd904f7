"""The window cache: a ring buffer of each slot's latest tokens, where position p lies at index p % its length.

A kernel reads its own row's tokens from the step, and earlier ones from the cache. The cache is written by a launch of
its own, after all that read it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, to_float32
from longstride.kernels.triton.tensors import ensure_aligned
from longstride.kernels.triton.work_lists import load_num_spans, load_span, work_lists


class RecentTokensArg(NamedTuple):
    """The vectors of the step's tokens, and the window cache of those before them, as one kernel argument."""

    step_ptr: Tensor
    step_stride: int
    cache_ptr: Tensor
    cache_slot_stride: int
    cache_token_stride: int
    CACHE_LENGTH: tl.constexpr


def recent_tokens_arg(x: Tensor, window_cache: Tensor) -> RecentTokensArg:
    x = ensure_aligned(x)
    return RecentTokensArg(
        step_ptr=x,
        step_stride=x.stride(0),
        cache_ptr=window_cache,
        cache_slot_stride=window_cache.stride(0),
        cache_token_stride=window_cache.stride(1),
        CACHE_LENGTH=tl.constexpr(window_cache.shape[1]),
    )


@device_function
def recent_token_ptr(recent, slot, row_first_token, row_position, position):
    """Returns the address of a slot's vector at a position, given where the slot's row starts."""
    token = row_first_token + position - row_position
    step_ptr = recent.step_ptr + token.to(tl.int64) * recent.step_stride
    return tl.where(position >= row_position, step_ptr, _cached_token_ptr(recent, slot, position))


@device_function
def load_recent_token(recent, span, offset_in_row, distance, offs_d, mask):
    """Loads in float32 the vector that lies `distance` positions before a span, or zeros if there is none."""
    position = span.position - distance
    row_first_token = span.first_token - offset_in_row
    ptr = recent_token_ptr(recent, span.slot, row_first_token, span.position - offset_in_row, position)
    return to_float32(tl.load(ptr + offs_d, mask & (position >= 0), 0.0))


@device_function
def _cached_token_ptr(recent, slot, position):
    index = (position.to(tl.uint32) % recent.CACHE_LENGTH).to(tl.int32)
    return recent.cache_ptr + slot.to(tl.int64) * recent.cache_slot_stride + index * recent.cache_token_stride


def write_window_cache(gpu: Gpu, x: Tensor, window_cache: Tensor, layout: Layout) -> None:
    """Copies each row's last tokens, as many as fit, to its slot's window cache."""
    max_tokens, width = x.shape
    block_d = triton.next_power_of_2(width)
    block_t = gpu.block_size(max(1, 2048 // block_d), interpreted=gpu.items_per_program(max_tokens, block_d))
    gpu.launch(
        write_window_cache_kernel,
        (triton.cdiv(max_tokens, block_t),),
        recent_tokens_arg(x, window_cache),
        work_lists(layout).tokens,
        WIDTH=width,
        BLOCK_T=block_t,
        BLOCK_D=block_d,
    )


@triton.jit
def write_window_cache_kernel(recent, tokens, WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr):
    """Copies a block of tokens, but for those whose place a later token of their row takes."""
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    is_token = token < load_num_spans(tokens)
    span = load_span(tokens, tl.where(is_token, token, 0))
    mask = is_token & (span.num_remaining <= recent.CACHE_LENGTH) & (offs_d < WIDTH)

    pdl_begin()
    x = tl.load(recent.step_ptr + token.to(tl.int64) * recent.step_stride + offs_d, mask)
    tl.store(_cached_token_ptr(recent, span.slot, span.position) + offs_d, x, mask)
