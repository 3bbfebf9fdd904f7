"""The causal convolution of a Gated DeltaNet layer."""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.metadata import STRETCH, count, drafting, offset_in_row, piece
from longstride.kernels.triton.primitives import (
    device_function,
    load_before_wait,
    pdl_exit,
    pdl_launch_dependents,
    pdl_wait,
    silu,
    store_rounded,
    to_float32,
)
from longstride.kernels.triton.tensors import empty_aligned, ensure_aligned


def convolve(gpu: Gpu, x: Tensor, taps: Tensor, state: Tensor, layout: Layout) -> Tensor:
    x, (tokens, channels) = ensure_aligned(x), x.shape
    out = empty_aligned(tokens, channels, x.dtype, x.device)
    block = gpu.block_size(256, interpreted=512)
    blocks = triton.cdiv(channels, block)
    (programs,) = gpu.persistent_grid(max(layout.max_rows, tokens // STRETCH.value), 16, second_axis=blocks)
    gpu.launch(
        _convolve, (programs, blocks),
        x, x.stride(0), taps, state, state.stride(0), out, out.stride(0), layout.backend_metadata.stretches,
        channels, block, min(triton.next_power_of_2(tokens), STRETCH.value), enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit
def _convolve(
    x, stride, taps, state, state_stride, out, out_stride, work,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, LONGEST: tl.constexpr,
):  # fmt: skip
    """Only a row's first stretch reads its state, so that one also writes it. A thread keeps to its own channels."""
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    taps += channel
    weights = [tl.load(taps + tap * CHANNELS, inside) for tap in (0, 1, 2, 3)]  # no kernel writes them
    pdl_launch_dependents()
    for item in range(tl.program_id(0), count(work), tl.num_programs(0)):
        start, position, remaining, slot = piece(work, item)
        offset = offset_in_row(work, item)
        here = x + start.to(tl.int64) * stride + channel
        saved = state + slot.to(tl.int64) * state_stride + channel
        drafts, accepted = drafting(work, item)
        oldest, resumed = saved + accepted * CHANNELS, inside & (offset == 0) & (position > 0)
        before = [load_before_wait(oldest + age * CHANNELS, resumed, 0.0) for age in (0, 1, 2)]
        tl.debug_barrier()  # the new state overwrites those
        pdl_wait()
        source, result = (here, stride, inside), (out + start.to(tl.int64) * out_stride + channel, out_stride)
        earlier = [tl.load(here + (age - 3) * stride, inside & (offset > 0), 0.0) for age in (0, 1, 2)]
        inputs = [tl.where(offset > 0, to_float32(earlier[age]), before[age]) for age in (0, 1, 2)]
        kept = tl.where(offset == 0, remaining - drafts - 3, remaining)  # the first token that goes into the state
        saved -= kept * CHANNELS
        if remaining == 1:
            _stretch(source, inputs, weights, result, saved, kept, remaining, CHANNELS, 1)
        else:
            _stretch(source, inputs, weights, result, saved, kept, remaining, CHANNELS, LONGEST)
            for token in range(tl.maximum(kept, STRETCH), remaining):
                tl.store(saved + token * CHANNELS, to_float32(tl.load(here + token * stride, inside)), inside)
    pdl_exit()


@device_function
def _stretch(source, inputs, weights, result, saved, kept, length, CHANNELS: tl.constexpr, TOKENS: tl.constexpr):
    """`inputs` are the three before it. All loads come before the first store, which they would have to wait for."""
    here, stride, inside = source
    for token in tl.static_range(TOKENS):
        inputs += (to_float32(tl.load(here + token * stride, inside & (token < length), 0.0)),)
    for token in tl.static_range(TOKENS):
        total = inputs[token] * weights[0]
        for tap in tl.static_range(1, 4):
            total = tl.fma(inputs[token + tap], weights[tap], total)
        store_rounded(result[0] + token * result[1], silu(total), inside & (token < length))
    for token in tl.static_range(-3, TOKENS):
        tl.store(saved + token * CHANNELS, inputs[token + 3], inside & ((token >= kept) & (token < length)))
