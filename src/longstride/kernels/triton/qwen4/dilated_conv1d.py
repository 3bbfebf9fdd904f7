"""The depthwise, dilated causal convolution that ends Qwen4's per-layer embedding (PLE)."""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.qwen4 import RecentTokens
from longstride.kernels.triton.deepseek_v4.window_cache import load_recent_token, recent_tokens_arg
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin, silu
from longstride.kernels.triton.tensors import head_ptr, heads_arg
from longstride.kernels.triton.work_lists import load_num_spans, load_offset_in_row, load_span, work_lists


def add_dilated_conv1d(
    gpu: Gpu, streams: Tensor, values: Tensor, x: RecentTokens, weight: Tensor, dilation: int, layout: Layout
) -> Tensor:
    max_tokens, num_streams, hidden_size = streams.shape
    out = streams.new_empty(streams.shape)
    block_t = gpu.block_size(1, interpreted=128)
    block_n = min(1024, triton.next_power_of_2(hidden_size))
    gpu.launch(
        dilated_conv1d_kernel,
        (triton.cdiv(max_tokens, block_t), triton.cdiv(hidden_size, block_n), num_streams),
        heads_arg(streams),
        heads_arg(values),
        recent_tokens_arg(x.step, x.window_cache),
        weight,
        out,
        work_lists(layout).tokens,
        KERNEL_SIZE=len(weight),
        DILATION=dilation,
        NUM_STREAMS=num_streams,
        HIDDEN_SIZE=hidden_size,
        BLOCK_T=block_t,
        BLOCK_N=block_n,
    )
    return out


@triton.jit
def dilated_conv1d_kernel(
    streams,
    values,
    recent,
    weight_ptr,
    out_ptr,
    tokens,
    KERNEL_SIZE: tl.constexpr,
    DILATION: tl.constexpr,
    NUM_STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Updates a tile of one stream's tokens and channels."""
    NUM_CHANNELS: tl.constexpr = NUM_STREAMS * HIDDEN_SIZE
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    stream = tl.program_id(2)
    channel = stream * HIDDEN_SIZE + offs_n
    is_token = token < load_num_spans(tokens)
    span = load_span(tokens, tl.where(is_token, token, 0))
    offset_in_row = load_offset_in_row(tokens, tl.where(is_token, token, 0))
    mask = is_token & (offs_n < HIDDEN_SIZE)
    pdl_begin()

    sums = tl.full((BLOCK_T, BLOCK_N), 0, tl.float32)
    for tap in tl.static_range(KERNEL_SIZE):
        x = load_recent_token(recent, span, offset_in_row, (KERNEL_SIZE - 1 - tap) * DILATION, channel, mask)
        sums += x * tl.load(weight_ptr + tap * NUM_CHANNELS + channel, offs_n < HIDDEN_SIZE, 0.0)

    update = tl.load(head_ptr(values, token, stream) + offs_n, mask, 0.0) + silu(sums)
    updated = tl.load(head_ptr(streams, token, stream) + offs_n, mask, 0.0) + update
    tl.store(out_ptr + token.to(tl.int64) * NUM_CHANNELS + channel, updated, mask)
