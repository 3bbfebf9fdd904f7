"""Qwen4's gated residual streams: mixing them into a sublayer's input, and adding its output to each of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin, sigmoid, store_rounded, to_float32
from longstride.kernels.triton.rms_norm import inverse_rms
from longstride.kernels.triton.tensors import ensure_aligned, head_ptr, heads_arg, tile_offsets
from longstride.kernels.weights import RMSNorm


def mix_streams(gpu: Gpu, x: Tensor, gate_logits: Tensor, num_tokens: Tensor) -> Tensor:
    max_tokens, num_streams, hidden_size = x.shape
    out = x.new_empty(max_tokens, hidden_size)
    block_m = gpu.block_size(1, interpreted=128)
    block_n = min(512, triton.next_power_of_2(hidden_size))
    gpu.launch(
        mix_streams_kernel,
        (triton.cdiv(max_tokens, block_m), triton.cdiv(hidden_size, block_n)),
        heads_arg(x),
        heads_arg(gate_logits),
        out,
        num_tokens,
        NUM_STREAMS=num_streams,
        HIDDEN_SIZE=hidden_size,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    return out


@triton.jit
def mix_streams_kernel(
    x,
    gate_logits,
    out_ptr,
    num_tokens_ptr,
    NUM_STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Mixes a tile of tokens and channels."""
    pdl_begin()
    token, offs_n = tile_offsets(BLOCK_M, BLOCK_N)
    mask = (token < tl.load(num_tokens_ptr)) & (offs_n < HIDDEN_SIZE)

    mixed = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for stream in tl.static_range(NUM_STREAMS):
        gates = sigmoid(to_float32(tl.load(head_ptr(gate_logits, token, stream) + offs_n, mask, 0.0)))
        mixed += gates * to_float32(tl.load(head_ptr(x, token, stream) + offs_n, mask, 0.0))
    store_rounded(out_ptr + token * HIDDEN_SIZE + offs_n, mixed, mask)


def inject_and_norm(
    gpu: Gpu,
    streams: Tensor,
    layer_output: Tensor,
    gate_logits: Tensor,
    norm: RMSNorm,
    num_tokens: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    max_tokens, num_streams, hidden_size = streams.shape
    layer_output = ensure_aligned(layer_output)
    new_streams = streams.new_empty(streams.shape)
    out = streams.new_empty(max_tokens, num_streams * hidden_size, dtype=dtype)
    block_m = gpu.block_size(1, interpreted=128)
    block_n = triton.next_power_of_2(hidden_size)
    gpu.launch(
        inject_and_norm_kernel,
        (triton.cdiv(max_tokens, block_m) * num_streams,),
        heads_arg(streams),
        layer_output,
        layer_output.stride(0),
        gate_logits,
        gate_logits.stride(0),
        norm.weight,
        float(norm.eps),
        new_streams,
        out,
        num_tokens,
        NUM_STREAMS=num_streams,
        HIDDEN_SIZE=hidden_size,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=min(max(block_n // 512, 1), 8),
    )
    return new_streams, out


@triton.jit
def inject_and_norm_kernel(
    streams,
    layer_output_ptr,
    layer_output_stride,
    gate_logits_ptr,
    gate_logits_stride,
    weight_ptr,
    eps,
    new_streams_ptr,
    out_ptr,
    num_tokens_ptr,
    NUM_STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Updates and normalizes one stream of a block of tokens. Their streams run side by side, to share the L2 cache."""
    token = (tl.program_id(0) // NUM_STREAMS).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    stream = tl.program_id(0) % NUM_STREAMS
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    weight = tl.load(weight_ptr + stream * HIDDEN_SIZE + offs_n, offs_n < HIDDEN_SIZE, 0.0)  # no kernel writes it
    pdl_begin()

    is_token = token < tl.load(num_tokens_ptr)
    mask = is_token & (offs_n < HIDDEN_SIZE)
    gate = 2 * sigmoid(to_float32(tl.load(gate_logits_ptr + token * gate_logits_stride + stream, is_token, 0.0)))
    x = tl.load(head_ptr(streams, token, stream) + offs_n, mask, 0.0)
    x += gate * tl.load(layer_output_ptr + token * layer_output_stride + offs_n, mask, 0.0)

    offs_out = (token * NUM_STREAMS + stream) * HIDDEN_SIZE + offs_n
    tl.store(new_streams_ptr + offs_out, x, mask)
    store_rounded(out_ptr + offs_out, x * inverse_rms(x, HIDDEN_SIZE, eps) * weight, mask)
