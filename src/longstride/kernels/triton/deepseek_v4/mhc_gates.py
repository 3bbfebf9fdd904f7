"""The gates of hyper-connections: a long product with few outputs, and then Sinkhorn's rounds.

The inputs are cut into runs, so that even one token occupies the card. A program keeps one run's weights and passes
tokens through them. For tensor cores each float32 number is the sum of two in bfloat16, which holds 17 of its bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.hyper_connections import HyperConnection
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, dot, pdl_begin, round_to, sigmoid, to_float32
from longstride.kernels.triton.tensors import empty_aligned, head_ptr, heads_arg

_SUMS = tl.constexpr(32)  # room for every gate's sum, and last for the sum of squares


class Mixing(NamedTuple):
    """A mixer with its sums and its result, as one argument."""

    sums: Tensor  # [tokens, RUNS, _SUMS]
    scales: Tensor
    biases: Tensor
    norm_eps: float
    eps: float
    gates: Tensor
    stride: int
    GATES: Any
    INPUTS: Any
    RUNS: Any
    ROUNDS: Any


def gate_sums(gpu: Gpu, streams: Tensor, mixer: HyperConnection, live: Tensor, exact: bool) -> Mixing:
    (tokens, _, width), (gates, inputs) = streams.shape, mixer.weight.shape
    run = min(
        triton.next_power_of_2(inputs),
        gpu.block_size(64 if exact else 256 if gpu.fits_hopper_tiles else 128, interpreted=2048),
    )
    runs, tile = triton.cdiv(inputs, run), gpu.block_size(16, interpreted=64)
    sums, out = (
        streams.new_empty(tokens, runs, _SUMS.value),
        empty_aligned(tokens, gates, torch.float32, streams.device),
    )
    gpu.launch(
        _gate_sums, (runs, *gpu.persistent_grid(triton.cdiv(tokens, tile), 2, second_axis=runs)),
        heads_arg(streams), mixer.weight, sums, live, gates, inputs, width, exact, tile, run, enable_fp_fusion=False,
    )  # fmt: skip
    constants = map(tl.constexpr, (gates, inputs, runs, mixer.sinkhorn_iterations))
    numbers = (float(mixer.norm_eps), float(mixer.eps))
    return Mixing(sums, mixer.scales, mixer.biases, *numbers, out, out.stride(0), *constants)


@triton.jit
def _gate_sums(
    streams, weight, sums, live, GATES: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr,
    EXACT: tl.constexpr, TOKENS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Of 16 rows of weights, 8 are high parts and 8 their low parts, which puts both products in one thread."""
    row, column = tl.arange(0, 2 * _SUMS)[:, None], tl.program_id(0) * RUN + tl.arange(0, RUN)[None, :]
    owner = row // 16 * 8 + row % 8
    w = tl.load(weight + owner * INPUTS + column, (owner < GATES) & (column < INPUTS), 0.0)  # no kernel writes it
    w = tl.where(row % 16 < 8, w, 0) if EXACT else round_to(tl.where(row % 16 < 8, w, _low_part(w)), tl.bfloat16)
    pdl_begin()
    count, gate = tl.load(live), tl.arange(0, _SUMS)[None, :]
    for first in tl.range(tl.program_id(1) * TOKENS, count, tl.num_programs(1) * TOKENS, num_stages=3):
        token = first + tl.arange(0, TOKENS)[:, None]
        x = tl.load(
            head_ptr(streams, token, column // WIDTH) + column % WIDTH, (token < count) & (column < INPUTS), 0.0
        )
        if EXACT:
            total = dot(w, tl.trans(x))
        else:
            total = dot(w, tl.trans(round_to(x, tl.bfloat16)), dot(w, tl.trans(round_to(_low_part(x), tl.bfloat16))))
        total = tl.reshape(tl.sum(tl.reshape(total, (_SUMS // 8, 2, 8, TOKENS)), 1), (_SUMS, TOKENS))
        place = sums + (token * tl.num_programs(0) + tl.program_id(0)) * _SUMS
        tl.store(place + gate, tl.trans(total), (token < count) & (gate < GATES))
        tl.store(place + _SUMS - 1, tl.sum(x * x, 1, keep_dims=True), token < count)


@device_function
def _low_part(x):
    return x - to_float32(round_to(x, tl.bfloat16))


@device_function
def simple_gates(mixing, token, counted, kept, STREAMS: tl.constexpr, LANES: tl.constexpr):
    """The read and write gates of [tokens, 1, 1], as [tokens, 1, 2 * LANES]. They are also stored if `kept`."""
    gate = tl.arange(0, 2 * LANES)[None, None, :]
    real = (gate < 2 * STREAMS) & (gate < mixing.GATES)
    odds = sigmoid(_raw(mixing, token, counted, gate, real))
    gates = tl.where(gate < STREAMS, odds + mixing.eps, 2 * odds)
    tl.store(mixing.gates + token * mixing.stride + gate, gates, counted & real & kept)
    return gates


@device_function
def store_mix(mixing, token, counted, STREAMS: tl.constexpr, LANES: tl.constexpr):
    cell = tl.arange(0, LANES * LANES)[None, None, :]
    gate, real = (2 + cell // LANES) * STREAMS + cell % LANES, (cell // LANES < STREAMS) & (cell % LANES < STREAMS)
    raw = _raw(mixing, token, counted, gate, real)
    mix = _sinkhorn(tl.reshape(raw, (token.shape[0], LANES, LANES)), mixing, STREAMS)
    tl.store(mixing.gates + token * mixing.stride + gate, tl.reshape(mix, raw.shape), counted & real)


@device_function
def _raw(mixing, token, counted, gate, real):
    run = tl.arange(0, triton.next_power_of_2(mixing.RUNS))[None, :, None]
    place, mask = mixing.sums + (token * mixing.RUNS + run) * _SUMS, counted & (run < mixing.RUNS)
    squares, sums = tl.load(place + _SUMS - 1, mask, 0.0), tl.load(place + gate, mask & real, 0.0)
    scales, biases = tl.load(mixing.scales + gate, real, 0.0), tl.load(mixing.biases + gate, real, 0.0)
    unit = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / mixing.INPUTS + mixing.norm_eps)
    return tl.sum(sums, 1, keep_dims=True) * unit * scales + biases


@device_function
def _sinkhorn(raw, mixing, STREAMS: tl.constexpr):
    """Lanes past the streams form a block of their own, which no real row or column meets."""
    lane = tl.arange(0, raw.shape[1])
    joined = (lane[None, :, None] < STREAMS) == (lane[None, None, :] < STREAMS)
    raw = tl.where(joined, raw, -float("inf"))
    mix = tl.exp(raw - tl.max(raw, 2, keep_dims=True))
    mix = tl.where(joined, mix / tl.sum(mix, 2, keep_dims=True) + mixing.eps, 0)
    mix /= tl.sum(mix, 1, keep_dims=True) + mixing.eps
    for _ in range(mixing.ROUNDS - 1):
        mix /= tl.sum(mix, 2, keep_dims=True) + mixing.eps
        mix /= tl.sum(mix, 1, keep_dims=True) + mixing.eps
    return mix
