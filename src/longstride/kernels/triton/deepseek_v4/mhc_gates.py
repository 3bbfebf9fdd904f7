"""The gates of manifold-constrained hyper-connections (mHC; Xie et al., 2025).

With S streams, a token has S pre gates, and then perhaps S post gates and an S by S comb matrix. Their logits are a
GEMM of all its streams with few outputs, scaled by the streams' inverse RMS.

1. `mhc_gemm_kernel` is a split-K GEMM, so that even one token occupies the GPU. A program keeps one split's weights and
   passes tokens through them. A split is the same columns of every stream, so the program can first add the previous
   sublayer's output to them. For the tensor cores each float32 number is the sum of two in bfloat16, which holds 17
   of its bits.
2. The device functions that `mhc_reduce_kernel` calls add up the splits of the pre and post gates.
3. `mhc_comb_kernel` does that for the comb matrix, and makes it doubly stochastic by the Sinkhorn-Knopp iteration. That
   takes longest, and is needed only after the sublayer, so it has a launch of its own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.hyper_connections import MAX_STREAMS, HyperConnection
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import (
    device_function,
    dot,
    load_before_wait,
    pdl_begin,
    round_to,
    sigmoid,
    to_float32,
)
from longstride.kernels.triton.tensors import empty_aligned, head_ptr, heads_arg

_NUM_SUMS = tl.constexpr(32)  # a split has room for every gate's sum, and last for the sum of squares
_MAX_STREAMS = tl.constexpr(MAX_STREAMS)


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


class _Selection(NamedTuple):
    """Some of a token's gates and their parameters, each as [1, 1, gates]."""

    gate: tl.tensor
    is_gate: tl.tensor
    scales: tl.tensor
    biases: tl.tensor


class PostUpdate(NamedTuple):
    """The arguments and the result of an `mhc_post` that is fused into the GEMM."""

    layer_output: Tensor
    gates: Tensor
    new_streams: Tensor  # dense


def mhc_gemm(
    gpu: Gpu,
    streams: Tensor,
    connection: HyperConnection,
    num_tokens: Tensor,
    dtype: torch.dtype,
    update: PostUpdate | None = None,
) -> GatesArg:
    """Computes the gates' partial sums and allocates the gates. If the model's `dtype` is float32, nothing is rounded.

    With `update`, it first writes the new streams, and the gates are theirs.
    """
    max_tokens, num_streams, hidden_size = streams.shape
    num_gates, in_features = connection.weight.shape
    is_float32 = dtype == torch.float32
    block_d = min(triton.next_power_of_2(hidden_size), _max_split_columns(gpu, is_float32))
    block_t = gpu.block_size(16, interpreted=64)
    num_splits = triton.cdiv(hidden_size, block_d)
    partial_sums = streams.new_empty(max_tokens, num_splits, _NUM_SUMS.value)
    gates = empty_aligned(max_tokens, num_gates, torch.float32, streams.device)

    (num_programs,) = gpu.persistent_grid(triton.cdiv(max_tokens, block_t), programs_per_sm=3, second_axis=num_splits)
    gpu.launch(
        mhc_gemm_kernel,
        (num_splits, num_programs),
        heads_arg(streams),
        heads_arg(update.layer_output[:, None]) if update else None,
        update.gates if update else None,
        update.gates.stride(0) if update else None,
        update.new_streams if update else None,
        connection.weight,
        partial_sums,
        num_tokens,
        NUM_GATES=num_gates,
        NUM_STREAMS=num_streams,
        HIDDEN_SIZE=hidden_size,
        IS_FLOAT32=is_float32,
        BLOCK_T=block_t,
        BLOCK_D=block_d,
        num_stages=1,
        enable_fp_fusion=False,
        **gpu.register_limit(12),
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


def _max_split_columns(gpu: Gpu, is_float32: bool) -> int:
    if is_float32:
        num_columns = 16
    elif gpu.fits_hopper_tiles:
        num_columns = 64
    else:
        num_columns = 32
    return gpu.block_size(num_columns, interpreted=512)


@triton.jit
def mhc_gemm_kernel(
    streams,
    layer_output,  # this and the next three are None without an update
    old_gates_ptr,
    old_gates_stride,
    new_streams_ptr,
    weight_ptr,
    partial_sums_ptr,
    num_tokens_ptr,
    NUM_GATES: tl.constexpr,
    NUM_STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    IS_FLOAT32: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Computes one split's sums for every gate, and its sum of squares. An item is a block of tokens.

    Of every 16 rows of the weight tile, 8 are the high parts of 8 gates and 8 their low parts. That puts both of a
    gate's products in one thread.
    """
    offs_m = tl.arange(0, 2 * _NUM_SUMS)[:, None]
    offs_d = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    is_column = offs_d < HIDDEN_SIZE
    gate = offs_m // 16 * 8 + offs_m % 8
    weight_ptrs = weight_ptr + gate * (NUM_STREAMS * HIDDEN_SIZE) + offs_d
    weight_mask = (gate < NUM_GATES) & is_column
    weights = _load_streams(weight_ptrs, HIDDEN_SIZE, weight_mask, NUM_STREAMS)  # no kernel writes them
    num_tokens = load_before_wait(num_tokens_ptr)

    weight = _interleave_streams(weights)
    is_high_part = offs_m % 16 < 8
    if IS_FLOAT32:
        weight = tl.where(is_high_part, weight, 0)
    else:
        weight = round_to(tl.where(is_high_part, weight, _low_part(weight)), tl.bfloat16)

    pdl_begin()
    offs_gate = tl.arange(0, _NUM_SUMS)[None, :]
    for start_t in range(tl.program_id(1) * BLOCK_T, num_tokens, tl.num_programs(1) * BLOCK_T):
        token = start_t + tl.arange(0, BLOCK_T)[:, None]
        is_token = token < num_tokens
        mask = is_token & is_column
        tiles = _load_streams(head_ptr(streams, token, 0) + offs_d, streams.head_stride, mask, NUM_STREAMS)
        if new_streams_ptr is not None:
            output = tl.load(head_ptr(layer_output, token, 0) + offs_d, mask, 0.0)
            tiles = _mix_streams(tiles, output, old_gates_ptr + token * old_gates_stride, is_token, NUM_STREAMS)
            new_ptrs = new_streams_ptr + token.to(tl.int64) * (NUM_STREAMS * HIDDEN_SIZE) + offs_d
            for stream in tl.static_range(NUM_STREAMS):
                tl.store(new_ptrs + stream * HIDDEN_SIZE, tiles[stream], mask)
        x = _interleave_streams(tiles)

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
def _load_streams(ptrs, stream_stride, mask, NUM_STREAMS: tl.constexpr):
    """Returns one tile for each stream."""
    tiles = [tl.load(ptrs, mask, 0.0)]
    for stream in tl.static_range(1, NUM_STREAMS):
        tiles += [tl.load(ptrs + stream * stream_stride, mask, 0.0)]
    return tiles


@device_function
def _mix_streams(tiles, output, gates_ptrs, is_token, NUM_STREAMS: tl.constexpr):
    """Returns the tiles of the new streams. The post gates follow the pre gates, and the comb matrix follows them."""
    new_tiles = []
    for target in tl.static_range(NUM_STREAMS):
        post_ptrs = gates_ptrs + NUM_STREAMS + target
        acc = tl.load(post_ptrs, is_token, 0.0) * output
        for source in tl.static_range(NUM_STREAMS):
            comb = tl.load(post_ptrs + (1 + source) * NUM_STREAMS, is_token, 0.0)
            acc = tl.fma(comb, tiles[source], acc)
        new_tiles += [acc]
    return new_tiles


@device_function
def _interleave_streams(tiles):
    """Returns [rows, columns * MAX_STREAMS], with zeros for absent streams. No value leaves its thread."""
    NUM_ROWS: tl.constexpr = tiles[0].shape[0]
    NUM_COLUMNS: tl.constexpr = tiles[0].shape[1]
    for _ in tl.static_range(len(tiles), _MAX_STREAMS):
        tiles += [tl.full((NUM_ROWS, NUM_COLUMNS), 0, tl.float32)]
    joined = tl.join(tl.join(tiles[0], tiles[1]), tl.join(tiles[2], tiles[3]))
    return tl.reshape(joined, (NUM_ROWS, NUM_COLUMNS * _MAX_STREAMS))


@device_function
def _low_part(x):
    """Returns what rounding to bfloat16 loses."""
    return x - to_float32(round_to(x, tl.bfloat16))


@device_function
def select_pre_and_post_gates(gates, NUM_STREAMS: tl.constexpr, BLOCK_S: tl.constexpr):
    gate = tl.arange(0, 2 * BLOCK_S)[None, None, :]
    return _select_gates(gates, gate, (gate < 2 * NUM_STREAMS) & (gate < gates.NUM_GATES))


@device_function
def _select_gates(gates, gate, is_gate):
    """No kernel writes the parameters, and they are seldom in a cache, so this should come before `pdl_wait`."""
    scales = tl.load(gates.scales_ptr + gate, is_gate, 0.0)
    biases = tl.load(gates.biases_ptr + gate, is_gate, 0.0)
    return _Selection(gate, is_gate, scales, biases)


@device_function
def compute_pre_and_post_gates(gates, selection, token, is_token, should_store, NUM_STREAMS: tl.constexpr):
    """Returns the pre and post gates of tokens [BLOCK_T, 1, 1] as [BLOCK_T, 1, 2 * BLOCK_S], and may store them."""
    activations = sigmoid(_gate_logits(gates, selection, token, is_token))
    values = tl.where(selection.gate < NUM_STREAMS, activations + gates.eps, 2 * activations)
    out_ptrs = gates.out_ptr + token * gates.out_stride + selection.gate
    tl.store(out_ptrs, values, is_token & selection.is_gate & should_store)
    return values


def mhc_comb(gpu: Gpu, gates: GatesArg, num_streams: int, num_tokens: Tensor) -> Tensor:
    """Computes the comb matrix, if the connection has one, and returns the tensor of all the gates."""
    max_tokens, num_gates = gates.out_ptr.shape
    if num_gates > num_streams:
        block_t = gpu.items_per_program(max_tokens, gates.partial_sums_ptr[0].numel())
        gpu.launch(
            mhc_comb_kernel,
            (triton.cdiv(max_tokens, block_t),),
            gates,
            num_tokens,
            NUM_STREAMS=num_streams,
            BLOCK_T=block_t,
            BLOCK_S=triton.next_power_of_2(num_streams),
        )
    return gates.out_ptr


@triton.jit
def mhc_comb_kernel(gates, num_tokens_ptr, NUM_STREAMS: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_S: tl.constexpr):
    """Computes and stores the comb matrices of a block of tokens."""
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None, None]
    is_token = token < load_before_wait(num_tokens_ptr)
    element = tl.arange(0, BLOCK_S * BLOCK_S)[None, None, :]
    source = element // BLOCK_S
    first_gate = (2 + source) * NUM_STREAMS  # after the pre and post gates
    target = element % BLOCK_S
    selection = _select_gates(gates, first_gate + target, (source < NUM_STREAMS) & (target < NUM_STREAMS))
    pdl_begin()

    logits = _gate_logits(gates, selection, token, is_token)
    comb = _sinkhorn(tl.reshape(logits, (BLOCK_T, BLOCK_S, BLOCK_S)), gates, NUM_STREAMS)
    out_ptrs = gates.out_ptr + token * gates.out_stride + selection.gate
    tl.store(out_ptrs, tl.reshape(comb, logits.shape), is_token & selection.is_gate)


@device_function
def _gate_logits(gates, selection, token, is_token):
    """Adds up the splits of some gates, and applies the inverse RMS, the scales and the biases."""
    split = tl.arange(0, triton.next_power_of_2(gates.NUM_SPLITS))[None, :, None]
    sums_ptr = gates.partial_sums_ptr + (token * gates.NUM_SPLITS + split) * _NUM_SUMS
    mask = is_token & (split < gates.NUM_SPLITS)
    sums_of_squares = tl.load(sums_ptr + _NUM_SUMS - 1, mask, 0.0)
    sums = tl.load(sums_ptr + selection.gate, mask & selection.is_gate, 0.0)

    mean_square = tl.sum(sums_of_squares, 1, keep_dims=True) / gates.IN_FEATURES
    inv_rms = tl.rsqrt(mean_square + gates.norm_eps)
    return tl.sum(sums, 1, keep_dims=True) * inv_rms * selection.scales + selection.biases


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
