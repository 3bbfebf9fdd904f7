"""Hyper-connections and n-gram tables."""

import torch
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.hyper_connections import HostTable, HyperConnection, HyperConnectionOps, NgramHash
from longstride.kernels.reference.rows import live_rows, normalize
from longstride.kernels.weights import RMSNorm


class ReferenceStreams(HyperConnectionOps):
    def mhc_reduce(self, streams: Tensor, reads: Tensor, live: Tensor) -> Tensor:
        return (reads[..., None] * streams).sum(1)

    def mhc_pre(
        self, streams: Tensor, mixer: HyperConnection, live: Tensor, reads: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        count = streams.shape[1]
        raw = _unit(streams.flatten(1), mixer.norm_eps) @ mixer.weight.T * mixer.scales + mixer.biases
        gates = [raw[:, :count].sigmoid() + mixer.eps]
        if raw.shape[1] > count:
            mix = raw[:, 2 * count :].view(-1, count, count).softmax(2) + mixer.eps
            for along in [1, *[2, 1] * (mixer.sinkhorn_iterations - 1)]:
                mix = mix / (mix.sum(along, keepdim=True) + mixer.eps)
            gates += [2 * raw[:, count : 2 * count].sigmoid(), mix.flatten(1)]
        return self.mhc_reduce(streams, gates[0] if reads is None else reads, live), torch.cat(gates, dim=1)

    def mhc_post(self, streams: Tensor, y: Tensor, gates: Tensor, live: Tensor) -> Tensor:
        count = streams.shape[1]
        mix = gates[:, 2 * count :].view(-1, count, count)
        return gates[:, count : 2 * count, None] * y[:, None] + mix.mT @ streams

    def hash_ngrams(self, hash: NgramHash, layout: Layout) -> Tensor:
        result, longest = torch.zeros(layout.max_tokens, len(hash.primes), dtype=torch.int32), len(hash.multipliers)
        for row, span in live_rows(layout):
            codes = hash.codes[layout.sequences.tokens[row.slot, : row.position + row.length]]
            codes = torch.cat([torch.full((longest - 1,), hash.padding), codes])[row.position :]
            mixed = codes.unfold(0, longest, 1).flip(1) * hash.multipliers
            for back in range(1, longest):
                mixed[:, back] ^= mixed[:, back - 1]
            heads = len(hash.primes) // (longest - 1)
            result[span] = mixed[:, 1:].repeat_interleave(heads, dim=1) % hash.primes + hash.offsets
        return result

    def host_embedding(self, table: HostTable, rows: Tensor, live: Tensor) -> Tensor:
        rows = rows.where(torch.arange(len(rows))[:, None] < live, 0)
        found = table.values[rows].float()
        if table.scales is not None:
            found *= torch.exp2(table.scales[rows].float() - 127).repeat_interleave(32, dim=2)
        return found.flatten(1)

    def engram_gate(self, streams: Tensor, offer: Tensor, weight: Tensor, eps: float, live: Tensor) -> Tensor:
        match = (_unit(streams, eps) * _unit(offer[:, :-1], eps) * weight).sum(2, keepdim=True)
        match /= streams.shape[2] ** 0.5
        return streams + match.abs().clamp_min(1e-6).sqrt().copysign(match).sigmoid() * offer[:, -1:]


def _unit(x: Tensor, eps: float) -> Tensor:
    return normalize(x, RMSNorm(torch.ones(1), eps))
