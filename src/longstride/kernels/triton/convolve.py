"""The causal convolution of a Gated DeltaNet layer."""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.launch import Card
from longstride.kernels.triton.locate import STRETCH, count, drafting, offset_in_row, piece
from longstride.kernels.triton.primitives import (
    admit_next,
    await_previous,
    device_function,
    leave,
    settled,
    silu,
    store,
    widen,
)
from longstride.kernels.triton.tensors import aligned, new_rows


def convolve(card: Card, x: Tensor, taps: Tensor, state: Tensor, layout: Layout) -> Tensor:
    x, (tokens, channels) = aligned(x), x.shape
    out = new_rows(tokens, channels, x.dtype, x.device)
    block = 512
    blocks = triton.cdiv(channels, block)
    (programs,) = card.grid(max(layout.max_rows, tokens // STRETCH.value), 16, shared_by=blocks)
    card.launch(
        _convolve, (programs, blocks),
        x, x.stride(0), taps, state, state.stride(0), out, out.stride(0), layout.plan.stretches,
        channels, block, card.size(4, interpreted=STRETCH.value),
    )  # fmt: skip
    return out


@triton.jit
def _convolve(
    x, stride, taps, state, state_stride, out, out_stride, work,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Only a row's first stretch reads its state, so that one also writes it."""
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = channel < CHANNELS
    taps += channel
    tap0, tap1 = tl.load(taps, inside), tl.load(taps + CHANNELS, inside)  # no kernel writes them
    tap2, tap3 = tl.load(taps + 2 * CHANNELS, inside), tl.load(taps + 3 * CHANNELS, inside)
    admit_next()
    for item in range(tl.program_id(0), count(work), tl.num_programs(0)):
        start, position, remaining, slot = piece(work, item)
        offset = offset_in_row(work, item)
        here = x + start.to(tl.int64) * stride + channel
        saved = state + slot.to(tl.int64) * state_stride + channel
        drafts, accepted = drafting(work, item)
        oldest, resumed = saved + accepted * CHANNELS, inside & (offset == 0) & (position > 0)
        old0, old1 = settled(oldest, resumed, 0.0), settled(oldest + CHANNELS, resumed, 0.0)
        source = (here, stride, old0, old1, settled(oldest + 2 * CHANNELS, resumed, 0.0), offset, inside)
        tl.debug_barrier()  # the new state overwrites those
        await_previous()
        length = tl.minimum(remaining, STRETCH)
        for step in range(0, length, TOKENS):
            token = step + tl.arange(0, TOKENS)[:, None]
            live = token < length
            total = _input(source, token - 3, live) * tap0
            total = tl.fma(_input(source, token - 2, live), tap1, total)
            total = tl.fma(_input(source, token - 1, live), tap2, total)
            total = tl.fma(_input(source, token, live), tap3, total)
            store(out + (start + token).to(tl.int64) * out_stride + channel, silu(total), live & inside)
        if offset == 0:
            for first in range(0, 3 + drafts, 4):
                age = first + tl.arange(0, 4)[:, None]
                last = _input(source, remaining - drafts - 3 + age, age < 3 + drafts)
                tl.store(saved + age * CHANNELS, last, (age < 3 + drafts) & inside)
    leave()


@device_function
def _input(source, token, live):
    """Inputs counted from the stretch's start. Those before the row come from the state."""
    here, stride, old0, old1, old2, offset, inside = source
    old = offset + token < 0
    fresh = widen(tl.load(here + token.to(tl.int64) * stride, live & ~old & inside, 0.0))
    return tl.where(old, tl.where(token == -3, old0, tl.where(token == -2, old1, old2)), fresh)
