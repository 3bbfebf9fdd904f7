"""The depthwise causal convolution, of width 4 and followed by SiLU, that comes before a recurrent layer's scan.

A program keeps the weights of a block of channels, and takes the step's token blocks one at a time. The three inputs
before a token block come from its row, or at the row's start from the slot's conv state. Only a row's first block
reads that state, so the same block writes the new one: the three inputs before the row's drafts, and then the drafts'.
"""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.launch import Gpu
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
from longstride.kernels.triton.work_lists import (
    TOKEN_BLOCK_SIZE,
    load_draft_counts,
    load_num_spans,
    load_offset_in_row,
    load_span,
    work_lists,
)

# The kernel also spells these out as tuples, because Triton's comprehensions take no range.
_CONV_WIDTH = tl.constexpr(4)
_NUM_PREVIOUS = tl.constexpr(3)  # the inputs before a token that it depends on


def causal_conv1d(
    gpu: Gpu, x: Tensor, weight: Tensor, bias: Tensor | None, conv_state: Tensor, layout: Layout
) -> Tensor:
    """Returns SiLU of the convolution along each row, and updates the rows' conv states."""
    x = ensure_aligned(x)
    max_tokens, num_channels = x.shape
    out = empty_aligned(max_tokens, num_channels, x.dtype, x.device)

    block_c = gpu.block_size(256, interpreted=512)
    num_channel_blocks = triton.cdiv(num_channels, block_c)
    num_items = max(layout.max_rows, max_tokens // TOKEN_BLOCK_SIZE.value)
    (num_programs,) = gpu.persistent_grid(num_items, programs_per_sm=16, second_axis=num_channel_blocks)
    gpu.launch(
        causal_conv1d_kernel,
        (num_programs, num_channel_blocks),
        x,
        x.stride(0),
        weight,
        bias,
        conv_state,
        conv_state.stride(0),
        out,
        out.stride(0),
        work_lists(layout).token_blocks,
        NUM_CHANNELS=num_channels,
        BLOCK_T=min(triton.next_power_of_2(max_tokens), TOKEN_BLOCK_SIZE.value),
        BLOCK_C=block_c,
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def causal_conv1d_kernel(
    x_ptr,
    x_stride,
    weight_ptr,
    bias_ptr,
    conv_state_ptr,
    conv_state_stride,
    out_ptr,
    out_stride,
    token_blocks,
    NUM_CHANNELS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    """Convolves a block of channels. An item is a token block, and each thread keeps to its own channels."""
    offs_c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    mask = offs_c < NUM_CHANNELS
    weight_ptrs = weight_ptr + offs_c
    weights = [tl.load(weight_ptrs + i * NUM_CHANNELS, mask) for i in (0, 1, 2, 3)]  # no kernel writes them
    bias = None if bias_ptr is None else tl.load(bias_ptr + offs_c, mask)
    pdl_launch_dependents()

    for item in range(tl.program_id(0), load_num_spans(token_blocks), tl.num_programs(0)):
        span = load_span(token_blocks, item)
        offset_in_row = load_offset_in_row(token_blocks, item)
        x_ptrs = x_ptr + span.first_token.to(tl.int64) * x_stride + offs_c
        state_ptrs = conv_state_ptr + span.slot.to(tl.int64) * conv_state_stride + offs_c
        num_drafts, num_accepted = load_draft_counts(token_blocks, item)

        # Each accepted draft moves the three latest inputs one place along the state.
        latest_ptrs = state_ptrs + num_accepted * NUM_CHANNELS
        starts_row = offset_in_row == 0
        state_mask = mask & starts_row & (span.position > 0)
        from_state = [load_before_wait(latest_ptrs + i * NUM_CHANNELS, state_mask, 0.0) for i in (0, 1, 2)]
        tl.debug_barrier()  # the new state overwrites those

        pdl_wait()
        out_ptrs = out_ptr + span.first_token.to(tl.int64) * out_stride + offs_c
        from_row = [_load_previous(x_ptrs, x_stride, i, mask, offset_in_row) for i in (0, 1, 2)]
        previous = [tl.where(offset_in_row > 0, to_float32(from_row[i]), from_state[i]) for i in (0, 1, 2)]

        # Tokens from `first_saved` on, counted from the span's first, go into the new state.
        first_saved = tl.where(starts_row, span.num_remaining - num_drafts - _NUM_PREVIOUS, span.num_remaining)
        saved_ptrs = state_ptrs - first_saved * NUM_CHANNELS
        length = span.num_remaining
        if length == 1:  # plain decoding takes the shortest code
            inputs = _append_inputs(previous, x_ptrs, x_stride, mask, length, 1)
            _convolve(inputs, weights, bias, out_ptrs, out_stride, mask, length, 1)
            _save_inputs(inputs, saved_ptrs, first_saved, mask, length, NUM_CHANNELS, 1)
        else:
            block_inputs = _append_inputs(previous, x_ptrs, x_stride, mask, length, BLOCK_T)
            _convolve(block_inputs, weights, bias, out_ptrs, out_stride, mask, length, BLOCK_T)
            _save_inputs(block_inputs, saved_ptrs, first_saved, mask, length, NUM_CHANNELS, BLOCK_T)
            for t in range(tl.maximum(first_saved, TOKEN_BLOCK_SIZE), length):  # those of the row's later blocks
                tl.store(saved_ptrs + t * NUM_CHANNELS, to_float32(tl.load(x_ptrs + t * x_stride, mask)), mask)
    pdl_exit()


@device_function
def _load_previous(x_ptrs, x_stride, INDEX: tl.constexpr, mask, offset_in_row):
    """Loads one of the three inputs before a token block, oldest first, unless the block starts its row."""
    return tl.load(x_ptrs + (INDEX - _NUM_PREVIOUS) * x_stride, mask & (offset_in_row > 0), 0.0)


@device_function
def _append_inputs(inputs, x_ptrs, x_stride, mask, length, BLOCK_T: tl.constexpr):
    """Loads a token block's inputs after the three before it. A load that came after a store would wait for it."""
    for t in tl.static_range(BLOCK_T):
        x = tl.load(x_ptrs + t * x_stride, mask & (t < length), 0.0)
        inputs += (to_float32(x),)
    return inputs


@device_function
def _convolve(inputs, weights, bias, out_ptrs, out_stride, mask, length, BLOCK_T: tl.constexpr):
    for t in tl.static_range(BLOCK_T):
        acc = inputs[t] * weights[0]
        for i in tl.static_range(1, _CONV_WIDTH):
            acc = tl.fma(inputs[t + i], weights[i], acc)
        if bias is not None:
            acc += bias
        store_rounded(out_ptrs + t * out_stride, silu(acc), mask & (t < length))


@device_function
def _save_inputs(inputs, saved_ptrs, first_saved, mask, length, NUM_CHANNELS: tl.constexpr, BLOCK_T: tl.constexpr):
    """Writes the inputs from `first_saved` on to the conv state. They may begin before the token block."""
    for t in tl.static_range(-_NUM_PREVIOUS, BLOCK_T):
        ptrs = saved_ptrs + t * NUM_CHANNELS
        is_saved = (t >= first_saved) & (t < length)
        tl.store(ptrs, inputs[t + _NUM_PREVIOUS], mask & is_saved)
