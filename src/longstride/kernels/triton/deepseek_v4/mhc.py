"""The operations on several residual streams. Each kernel has one tile for all tiers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.hyper_connections import HyperConnection, HyperConnectionOps, NgramHash
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.deepseek_v4.mhc_gates import Mixing, gate_sums, simple_gates, store_mix
from longstride.kernels.triton.primitives import pdl_begin, sigmoid, sum_per_item, to_float32
from longstride.kernels.triton.rms_norm import inverse_rms
from longstride.kernels.triton.tensors import empty_aligned, head_ptr, heads_arg
from longstride.kernels.triton.work_lists import load_num_spans, load_span

_COLUMNS = 1024  # of a program that takes a token's streams together


class TritonHyperConnectionOps(TritonBase, HyperConnectionOps):
    def mhc_reduce(self, streams: Tensor, reads: Tensor, live: Tensor) -> Tensor:
        return self._read(streams, reads, None, live)

    def mhc_pre(
        self, streams: Tensor, mixer: HyperConnection, live: Tensor, reads: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        mixing = gate_sums(self.gpu, streams, mixer, live, exact=self.dtype == torch.float32)
        return self._read(streams, reads, mixing, live), mixing.gates

    def mhc_post(self, streams: Tensor, y: Tensor, gates: Tensor, live: Tensor) -> Tensor:
        out = streams.new_empty(streams.shape)
        grid, shape = self._tiles(streams)
        self.gpu.launch(
            _write_streams, grid, heads_arg(streams), heads_arg(y[:, None]), gates, gates.stride(0), out, live, *shape
        )
        return out

    def hash_ngrams(self, hash: NgramHash, layout: Layout) -> Tensor:
        out, tile = layout.rows.new_empty(layout.max_tokens, len(hash.primes)), self.gpu.block_size(4, interpreted=256)
        self.gpu.launch(
            _hash_ngrams, (triton.cdiv(len(out), tile),),
            hash.codes, hash.padding, hash.multipliers, hash.primes, hash.offsets, out,
            layout.sequences.tokens, layout.sequences.max_model_len, layout.backend_metadata.tokens,
            len(hash.multipliers), out.shape[1], tile, triton.next_power_of_2(out.shape[1]),
        )  # fmt: skip
        return out

    def engram_gate(self, streams: Tensor, offer: Tensor, weight: Tensor, eps: float, live: Tensor) -> Tensor:
        out, (tokens, many, width) = streams.new_empty(streams.shape), streams.shape
        block = triton.next_power_of_2(width)
        tile = self.gpu.items_per_program(tokens * many, block)
        self.gpu.launch(
            _gate_streams, (triton.cdiv(tokens * many, tile),),
            heads_arg(streams), heads_arg(offer), weight, float(eps), out, live, many, width, tile, block,
            num_warps=min(16, max(4, block // 512)),
        )  # fmt: skip
        return out

    def _read(self, streams: Tensor, reads: Tensor | None, mixing: Mixing | None, live: Tensor) -> Tensor:
        out = empty_aligned(len(streams), streams.shape[2], torch.float32, self.device)
        (tiles, blocks), shape = self._tiles(streams)
        given = None if reads is None else (reads, reads.stride(0))
        mixes = int(mixing is not None and mixing.gates.shape[1] > streams.shape[1])
        self.gpu.launch(
            _read_streams, (tiles, mixes + blocks), heads_arg(streams), given, mixing, out, live, mixes, *shape
        )
        return out

    def _tiles(self, streams: Tensor) -> tuple[tuple[int, int], tuple[int, ...]]:
        tokens, many, width = streams.shape
        lanes, block = triton.next_power_of_2(many), min(_COLUMNS, triton.next_power_of_2(width))
        tile = self.gpu.items_per_program(tokens, lanes * block)
        return (triton.cdiv(tokens, tile), triton.cdiv(width, block)), (many, width, tile, lanes, block)


@triton.jit
def _read_streams(
    streams, given, mixing, out, live, MIXES: tl.constexpr,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A mix takes longest, so it has programs of its own: each token's first."""
    pdl_begin()
    token, block = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None, None], tl.program_id(1) - MIXES
    counted = token < tl.load(live)
    if block >= 0:
        column = block * BLOCK + tl.arange(0, BLOCK)[None, None, :]
        inside = counted & (column < WIDTH)
        x = [tl.load(head_ptr(streams, token, 0) + column, inside)]
        for stream in tl.static_range(1, STREAMS):
            x += (tl.load(head_ptr(streams, token, stream) + column, inside),)
        lane = tl.arange(0, 2 * LANES)[None, None, :]
        if mixing is not None:
            reads = simple_gates(mixing, token, counted, block == 0, STREAMS, LANES)
        if given is not None:
            reads = tl.load(given[0] + token * given[1] + lane, counted & (lane < STREAMS))
        total = tl.full((TOKENS, 1, BLOCK), 0, tl.float32)
        for stream in tl.static_range(STREAMS):  # a scalar has no layout, which Triton might impose on the streams
            total = tl.fma(x[stream], sum_per_item(tl.where(lane == stream, reads, 0)), total)
        tl.store(out + token.to(tl.int64) * WIDTH + column, total, inside)
    elif MIXES:
        store_mix(mixing, token, counted, STREAMS, LANES)


@triton.jit
def _write_streams(
    streams, y, gates, gates_stride, out, live,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pdl_begin()
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    stream, counted = tl.arange(0, LANES)[None, :, None], token < tl.load(live)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    inside, real = counted & (column < WIDTH), counted & (stream < STREAMS)
    gates += token * gates_stride + STREAMS + stream
    total = tl.load(gates, real) * tl.load(head_ptr(y, token, 0) + column, inside)
    for source in tl.static_range(STREAMS):
        share = tl.load(gates + (1 + source) * STREAMS, real)
        total = tl.fma(share, tl.load(head_ptr(streams, token, source) + column, inside), total)
    tl.store(out + (token.to(tl.int64) * STREAMS + stream) * WIDTH + column, total, inside & real)


@triton.jit(do_not_specialize=["padding", "context"])
def _hash_ngrams(
    codes, padding, multipliers, primes, offsets, out, tokens, context, work,
    LONGEST: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, column = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, BLOCK)[None, :]
    counted = token < load_num_spans(work)
    _token, position, _remaining, slot = load_span(work, tl.where(counted, token, 0))
    pdl_begin()
    mixed = tl.full((TOKENS, BLOCK), 0, tl.int64)
    for back in tl.static_range(LONGEST):
        known = counted & (position >= back)
        token_id = tl.load(tokens + slot.to(tl.int64) * context + position - back, known, 0)
        term = tl.where(known, tl.load(codes + token_id), padding).to(tl.int64) * tl.load(multipliers + back)
        mixed ^= tl.where(back <= 1 + column // (COLUMNS // (LONGEST - 1)), term, 0)
    inside = column < COLUMNS
    result = (mixed % tl.load(primes + column, inside, 1)).to(tl.int32) + tl.load(offsets + column, inside)
    tl.store(out + token * COLUMNS + column, result, counted & inside)


@triton.jit
def _gate_streams(
    streams, offer, weight, eps, out, live,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A row is one stream of one token."""
    pdl_begin()
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    token, stream = row // STREAMS, row % STREAMS
    mask = (token < tl.load(live)) & (column < WIDTH)
    x = tl.load(head_ptr(streams, token, stream) + column, mask, 0.0)
    key = to_float32(tl.load(head_ptr(offer, token, stream) + column, mask, 0.0))
    value = to_float32(tl.load(head_ptr(offer, token, STREAMS) + column, mask))
    match = tl.sum(x * key * tl.load(weight + stream * WIDTH + column, mask, 0.0), 1, keep_dims=True)
    match *= inverse_rms(x, WIDTH, eps) * inverse_rms(key, WIDTH, eps) * WIDTH**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(match), 1e-6))
    tl.store(out + row.to(tl.int64) * WIDTH + column, x + sigmoid(tl.where(match < 0, -root, root)) * value, mask)
