"""The gates of manifold-constrained hyper-connections (mHC; Xie et al., 2025).

With S streams, a token has S pre gates, and then perhaps S post gates and an S by S comb matrix. Their logits are a
GEMM of all its streams with few outputs, scaled by the streams' inverse RMS.

1. `mhc_gemm_kernel` is a split-K GEMM, so that even one token occupies the GPU. A program keeps one split's weights and
   passes tokens through them. For the tensor cores each float32 number is the sum of two in bfloat16, which holds 17
   of its bits.
2. The device functions, which `mhc_reduce_kernel` calls, add up the splits and compute the gates. The comb matrix is
   made doubly stochastic by the Sinkhorn-Knopp iteration.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.hyper_connections import HyperConnection
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, dot, pdl_begin, round_to, sigmoid, to_float32
from longstride.kernels.triton.tensors import empty_aligned, head_ptr, heads_arg

_NUM_SUMS = tl.constexpr(32)  # a split has room for every gate's sum, and last for the sum of squares


class GatesArg(NamedTuple):
    """The GEMM's partial sums, the parameters that turn them into gates, and the gates, as one kernel argument."""

    partial_sums_ptr: Tensor  # [tokens, NUM_SPLITS, _NUM_SUMS]
    scales_ptr: Tensor
    biases_ptr: Tensor
    norm_eps: float
    eps: float
    out_ptr: Tensor  # [tokens, NUM_GATES]
    out_stride: int
    NUM_GATES: tl.constexpr
    IN_FEATURES: tl.constexpr
    NUM_SPLITS: tl.constexpr
    SINKHORN_ITERATIONS: tl.constexpr


def mhc_gemm(gpu: Gpu, streams: Tensor, connection: HyperConnection, num_tokens: Tensor, is_float32: bool) -> GatesArg:
    """Computes the gates' partial sums and allocates the gates. For a model that `is_float32`, nothing is rounded."""
    max_tokens, _, hidden_size = streams.shape
    num_gates, in_features = connection.weight.shape
    block_k = min(triton.next_power_of_2(in_features), _max_split_size(gpu, is_float32))
    block_t = gpu.block_size(16, interpreted=64)
    num_splits = triton.cdiv(in_features, block_k)
    partial_sums = streams.new_empty(max_tokens, num_splits, _NUM_SUMS.value)
    gates = empty_aligned(max_tokens, num_gates, torch.float32, streams.device)

    (num_programs,) = gpu.persistent_grid(triton.cdiv(max_tokens, block_t), programs_per_sm=2, second_axis=num_splits)
    gpu.launch(
        mhc_gemm_kernel,
        (num_splits, num_programs),
        heads_arg(streams),
        connection.weight,
        partial_sums,
        num_tokens,
        NUM_GATES=num_gates,
        IN_FEATURES=in_features,
        HIDDEN_SIZE=hidden_size,
        IS_FLOAT32=is_float32,
        BLOCK_T=block_t,
        BLOCK_K=block_k,
        enable_fp_fusion=False,
    )
    return GatesArg(
        partial_sums_ptr=partial_sums,
        scales_ptr=connection.scales,
        biases_ptr=connection.biases,
        norm_eps=float(connection.norm_eps),
        eps=float(connection.eps),
        out_ptr=gates,
        out_stride=gates.stride(0),
        NUM_GATES=tl.constexpr(num_gates),
        IN_FEATURES=tl.constexpr(in_features),
        NUM_SPLITS=tl.constexpr(num_splits),
        SINKHORN_ITERATIONS=tl.constexpr(connection.sinkhorn_iterations),
    )


def _max_split_size(gpu: Gpu, is_float32: bool) -> int:
    if is_float32:
        split_size = 64
    elif gpu.fits_hopper_tiles:
        split_size = 256
    else:
        split_size = 128
    return gpu.block_size(split_size, interpreted=2048)


@triton.jit
def mhc_gemm_kernel(
    streams,
    weight_ptr,
    partial_sums_ptr,
    num_tokens_ptr,
    NUM_GATES: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    IS_FLOAT32: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Computes one split's sums for every gate, and its sum of squares. An item is a block of tokens.

    Of every 16 rows of the weight tile, 8 are the high parts of 8 gates and 8 their low parts. That puts both of a
    gate's products in one thread.
    """
    offs_m = tl.arange(0, 2 * _NUM_SUMS)[:, None]
    offs_k = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    gate = offs_m // 16 * 8 + offs_m % 8
    weight_ptrs = weight_ptr + gate * IN_FEATURES + offs_k
    weight = tl.load(weight_ptrs, (gate < NUM_GATES) & (offs_k < IN_FEATURES), 0.0)  # no kernel writes it
    is_high_part = offs_m % 16 < 8
    if IS_FLOAT32:
        weight = tl.where(is_high_part, weight, 0)
    else:
        weight = round_to(tl.where(is_high_part, weight, _low_part(weight)), tl.bfloat16)

    pdl_begin()
    num_tokens = tl.load(num_tokens_ptr)
    offs_gate = tl.arange(0, _NUM_SUMS)[None, :]
    for start_t in tl.range(tl.program_id(1) * BLOCK_T, num_tokens, tl.num_programs(1) * BLOCK_T, num_stages=3):
        token = start_t + tl.arange(0, BLOCK_T)[:, None]
        x_ptrs = head_ptr(streams, token, offs_k // HIDDEN_SIZE) + offs_k % HIDDEN_SIZE
        is_token = token < num_tokens
        x = tl.load(x_ptrs, is_token & (offs_k < IN_FEATURES), 0.0)

        if IS_FLOAT32:
            acc = dot(weight, tl.trans(x))
        else:
            x_high = tl.trans(round_to(x, tl.bfloat16))
            x_low = tl.trans(round_to(_low_part(x), tl.bfloat16))
            acc = dot(weight, x_high, dot(weight, x_low))
        by_weight_part = tl.reshape(acc, (_NUM_SUMS // 8, 2, 8, BLOCK_T))
        sums = tl.reshape(tl.sum(by_weight_part, 1), (_NUM_SUMS, BLOCK_T))

        sums_ptr = partial_sums_ptr + (token * tl.num_programs(0) + tl.program_id(0)) * _NUM_SUMS
        tl.store(sums_ptr + offs_gate, tl.trans(sums), is_token & (offs_gate < NUM_GATES))
        tl.store(sums_ptr + _NUM_SUMS - 1, tl.sum(x * x, 1, keep_dims=True), is_token)


@device_function
def _low_part(x):
    """Returns what rounding to bfloat16 loses."""
    return x - to_float32(round_to(x, tl.bfloat16))


@device_function
def compute_pre_and_post_gates(gates, token, is_token, should_store, NUM_STREAMS: tl.constexpr, BLOCK_S: tl.constexpr):
    """Returns the pre and post gates of tokens [BLOCK_T, 1, 1] as [BLOCK_T, 1, 2 * BLOCK_S], and may store them."""
    gate = tl.arange(0, 2 * BLOCK_S)[None, None, :]
    is_gate = (gate < 2 * NUM_STREAMS) & (gate < gates.NUM_GATES)
    activations = sigmoid(_gate_logits(gates, token, is_token, gate, is_gate))
    values = tl.where(gate < NUM_STREAMS, activations + gates.eps, 2 * activations)
    tl.store(gates.out_ptr + token * gates.out_stride + gate, values, is_token & is_gate & should_store)
    return values


@device_function
def store_comb_matrix(gates, token, is_token, NUM_STREAMS: tl.constexpr, BLOCK_S: tl.constexpr):
    """Computes and stores the comb matrices of tokens [BLOCK_T, 1, 1]."""
    element = tl.arange(0, BLOCK_S * BLOCK_S)[None, None, :]
    source = element // BLOCK_S
    first_gate = (2 + source) * NUM_STREAMS  # after the pre and post gates
    target = element % BLOCK_S
    gate = first_gate + target
    is_gate = (source < NUM_STREAMS) & (target < NUM_STREAMS)

    logits = _gate_logits(gates, token, is_token, gate, is_gate)
    comb = _sinkhorn(tl.reshape(logits, (token.shape[0], BLOCK_S, BLOCK_S)), gates, NUM_STREAMS)
    tl.store(gates.out_ptr + token * gates.out_stride + gate, tl.reshape(comb, logits.shape), is_token & is_gate)


@device_function
def _gate_logits(gates, token, is_token, gate, is_gate):
    """Adds up the splits of some gates, and applies the inverse RMS, the scales and the biases."""
    split = tl.arange(0, triton.next_power_of_2(gates.NUM_SPLITS))[None, :, None]
    sums_ptr = gates.partial_sums_ptr + (token * gates.NUM_SPLITS + split) * _NUM_SUMS
    mask = is_token & (split < gates.NUM_SPLITS)
    sums_of_squares = tl.load(sums_ptr + _NUM_SUMS - 1, mask, 0.0)
    sums = tl.load(sums_ptr + gate, mask & is_gate, 0.0)
    scales = tl.load(gates.scales_ptr + gate, is_gate, 0.0)
    biases = tl.load(gates.biases_ptr + gate, is_gate, 0.0)

    mean_square = tl.sum(sums_of_squares, 1, keep_dims=True) / gates.IN_FEATURES
    inv_rms = tl.rsqrt(mean_square + gates.norm_eps)
    return tl.sum(sums, 1, keep_dims=True) * inv_rms * scales + biases


@device_function
def _sinkhorn(logits, gates, NUM_STREAMS: tl.constexpr):
    """Takes the softmax of each row of [BLOCK_T, BLOCK_S, BLOCK_S], and then normalizes columns and rows in turn.

    The padding past the streams forms a diagonal block of its own, which no real row or column meets.
    """
    stream = tl.arange(0, logits.shape[1])
    is_in_block = (stream[None, :, None] < NUM_STREAMS) == (stream[None, None, :] < NUM_STREAMS)
    logits = tl.where(is_in_block, logits, -float("inf"))
    comb = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    comb = tl.where(is_in_block, comb / tl.sum(comb, 2, keep_dims=True) + gates.eps, 0)

    comb /= tl.sum(comb, 1, keep_dims=True) + gates.eps
    for _ in range(gates.SINKHORN_ITERATIONS - 1):
        comb /= tl.sum(comb, 2, keep_dims=True) + gates.eps
        comb /= tl.sum(comb, 1, keep_dims=True) + gates.eps
    return comb
