"""Hyper-connections and n-gram tables on the CPU."""

import torch
from torch import Tensor

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.recording import ABSENT, ELEMENTS, Recording, require
from longstride.kernels.layout import Layout
from longstride.kernels.ops.hyper_connections import HostTable, HyperConnection, HyperConnectionOps, NgramHash
from longstride.kernels.weights import GROUP


def _streams(r: Recording, streams: Tensor) -> _native.Tensor:
    _, count, width = streams.shape
    fit = 0 < count <= _native.MAX_STREAMS and width > 0 and width % 16 == 0
    require(fit, f"up to {_native.MAX_STREAMS} streams, whose width is a multiple of 16")
    return r.tensor(streams, *streams.shape)


class CpuStreams(CpuBase, HyperConnectionOps):
    def mhc_reduce(self, streams: Tensor, reads: Tensor, live: Tensor) -> Tensor:
        tokens, count, width = streams.shape
        with self._record() as r:
            out, factors = r.result(tokens, width), r.tensor(reads, tokens, count)
            r.program.mhc_reduce(_streams(r, streams), factors, r.live(live, tokens), r.tensor(out, *out.shape))
        return out

    def mhc_pre(
        self, streams: Tensor, mixer: HyperConnection, live: Tensor, reads: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        (tokens, count, width), height = streams.shape, len(mixer.weight)
        require(height in (count, count * (count + 2)), "a mixer with the read gates, or with all gates")
        with self._record() as r:
            out, gates = r.result(tokens, width), r.result(tokens, height)
            weight = r.dense(mixer.weight, torch.float32, height, count * width)
            scales, biases = (r.dense(part, torch.float32, height) for part in (mixer.scales, mixer.biases))
            r.program.mhc_pre(
                _streams(r, streams),
                _native.StreamMixer(weight, scales, biases, mixer.norm_eps, mixer.eps, mixer.sinkhorn_iterations),
                ABSENT if reads is None else r.tensor(reads, tokens, count),
                r.live(live, tokens),
                r.tensor(gates, *gates.shape),
                r.tensor(out, *out.shape),
            )
        return out, gates

    def mhc_post(self, streams: Tensor, y: Tensor, gates: Tensor, live: Tensor) -> Tensor:
        tokens, count, width = streams.shape
        with self._record() as r:
            out = r.result(*streams.shape)
            r.program.mhc_post(
                _streams(r, streams),
                r.tensor(y, tokens, width),
                r.tensor(gates, tokens, count * (count + 2)),
                r.live(live, tokens),
                r.tensor(out, *out.shape),
            )
        return out

    def hash_ngrams(self, hash: NgramHash, layout: Layout) -> Tensor:
        longest, columns, vocabulary = len(hash.multipliers), len(hash.primes), len(hash.codes)
        require(longest > 1 and columns % (longest - 1) == 0, "as many primes for each length of n-gram, from 2 on")
        require(columns > 0 and hash.primes.numpy().min() > 0, "positive primes")
        with self._record() as r:
            out = r.result(layout.max_tokens, columns).view(torch.int32)
            parts = (
                r.dense(hash.codes, torch.int32, vocabulary),
                r.dense(hash.primes, torch.int32, columns),
                r.dense(hash.offsets, torch.int32, columns),
                r.dense(hash.multipliers, torch.int64, longest),
            )
            native = _native.NgramHash(*parts, vocabulary, hash.padding, longest)
            r.program.hash_ngrams(native, r.layout(layout), r.indices(out, *out.shape))
        return out

    def host_embedding(self, table: HostTable, rows: Tensor, live: Tensor) -> Tensor:
        (tokens, columns), (height, width), dtype = rows.shape, table.values.shape, table.values.dtype
        with self._record() as r:
            if table.scales is None:
                require(dtype in ELEMENTS, "a table of float32, bfloat16 or float16, or one with scales")
                scales, format = 0, ELEMENTS[dtype]
            else:
                require(dtype == torch.float8_e4m3fn and width % GROUP == 0, f"e4m3 in groups of {GROUP} under scales")
                scales, format = r.dense(table.scales, torch.uint8, height, width // GROUP), _native.Format.FP8
            out = r.result(tokens, columns, width)
            r.program.look_up_rows(
                _native.HostTable(r.dense(table.values, dtype, height, width), scales, height, width, format),
                r.dense(rows, torch.int32, tokens, columns),
                r.live(live, tokens),
                r.tensor(out, *out.shape),
            )
        return out.flatten(1)

    def engram_gate(self, streams: Tensor, offer: Tensor, weight: Tensor, eps: float, live: Tensor) -> Tensor:
        tokens, count, width = streams.shape
        with self._record() as r:
            out = r.result(*streams.shape)
            r.program.engram_gate(
                _streams(r, streams),
                r.tensor(offer, tokens, count + 1, width),
                r.dense(weight, torch.float32, count, width),
                eps,
                r.live(live, tokens),
                r.tensor(out, *out.shape),
            )
        return out
