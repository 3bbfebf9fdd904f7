"""Hyper-connections (mHC) and Engram tables."""

import torch
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.hyper_connections import (
    BlockEncoding,
    HostTable,
    HyperConnection,
    HyperConnectionOps,
    NgramHash,
)
from longstride.kernels.reference.common import iterate_rows, unweighted_rms_norm, zero_padding
from longstride.kernels.weights import E8M0_BIAS


class ReferenceHyperConnectionOps(HyperConnectionOps):
    def mhc_reduce(self, streams: Tensor, pre_gates: Tensor, num_tokens: Tensor) -> Tensor:
        return (pre_gates[..., None] * streams).sum(1)

    def mhc_pre(
        self, streams: Tensor, connection: HyperConnection, num_tokens: Tensor, pre_gates: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        num_streams = streams.shape[1]
        x = unweighted_rms_norm(streams.flatten(1), connection.norm_eps)
        logits = x @ connection.weight.T * connection.scales + connection.biases
        pre_logits, post_logits, comb_logits = _split_gates(logits, num_streams)

        own_pre_gates = pre_logits.sigmoid() + connection.eps
        gates = [own_pre_gates]
        if logits.shape[1] > num_streams:
            post_gates = 2 * post_logits.sigmoid()
            comb = _sinkhorn(comb_logits.view(-1, num_streams, num_streams), connection)
            gates += [post_gates, comb.flatten(1)]

        if pre_gates is None:
            pre_gates = own_pre_gates
        return self.mhc_reduce(streams, pre_gates, num_tokens), torch.cat(gates, dim=1)

    def mhc_post(self, streams: Tensor, layer_output: Tensor, gates: Tensor, num_tokens: Tensor) -> Tensor:
        num_streams = streams.shape[1]
        _, post_gates, comb = _split_gates(gates, num_streams)
        comb = comb.view(-1, num_streams, num_streams)
        return post_gates[..., None] * layer_output[:, None] + comb.mT @ streams

    def hash_ngrams(self, ngram_hash: NgramHash, layout: Layout) -> Tensor:
        max_ngram_size = len(ngram_hash.multipliers)
        num_columns = len(ngram_hash.primes)
        num_heads = num_columns // (max_ngram_size - 1)
        padding = torch.full((max_ngram_size - 1,), ngram_hash.pad_id)

        indices = torch.zeros(layout.max_tokens, num_columns, dtype=torch.int32)
        for row, tokens in iterate_rows(layout):
            token_ids = layout.sequences.tokens[row.slot, : row.position + row.length]
            mapped_ids = torch.cat([padding, ngram_hash.token_map[token_ids]])
            newest_first = mapped_ids[row.position :].unfold(0, max_ngram_size, 1).flip(1)
            if ngram_hash.stops_at_pad:
                earlier_ids = newest_first[:, 1:]
                earlier_ids[(earlier_ids == ngram_hash.pad_id).cumsum(1) > 0] = ngram_hash.pad_id

            # After the running xor, column n - 1 is the hash of the n-gram.
            hashes = newest_first * ngram_hash.multipliers
            for column in range(1, max_ngram_size):
                hashes[:, column] ^= hashes[:, column - 1]

            by_head = hashes[:, 1:].repeat_interleave(num_heads, dim=1)
            indices[tokens] = by_head % ngram_hash.primes + ngram_hash.offsets
        return indices

    def host_embedding(self, table: HostTable, indices: Tensor, num_tokens: Tensor) -> Tensor:
        indices = zero_padding(indices, num_tokens)
        rows_per_shard, width = table.shards[0].shape
        embeddings = torch.zeros(*indices.shape, width)
        for number, shard in enumerate(table.shards):
            is_in_shard = indices // rows_per_shard == number
            embeddings[is_in_shard] = shard[indices[is_in_shard] % rows_per_shard].float()
        if table.encoding:
            embeddings = _decode_blocks(embeddings.byte(), table.encoding)
        if table.scales is not None:
            scales = torch.exp2(table.scales[indices].float() - E8M0_BIAS)
            embeddings *= scales.repeat_interleave(32, dim=2)
        return embeddings.flatten(1)

    def engram_gate(
        self, streams: Tensor, kv: Tensor, weight: Tensor, eps: float, num_tokens: Tensor, *, add_streams: bool = True
    ) -> Tensor:
        hidden_size = streams.shape[2]
        q = unweighted_rms_norm(streams, eps)
        k = unweighted_rms_norm(kv[:, :-1], eps)
        v = kv[:, -1:]

        scores: Tensor = (q * k * weight).sum(2, keepdim=True) / hidden_size**0.5
        signed_root = scores.abs().clamp_min(1e-6).sqrt().copysign(scores)
        gated_values = signed_root.sigmoid() * v
        return streams + gated_values if add_streams else gated_values


def _decode_blocks(stored: Tensor, encoding: BlockEncoding) -> Tensor:
    """Decodes the bytes along the last dimension."""
    blocks = stored.view(*stored.shape[:-1], -1, encoding.block_bytes)
    header = blocks[..., :4].contiguous().view(torch.float16).float()
    minimum = header[..., 1:] if encoding.has_minimum else 0

    if encoding.bits == 8:
        codes = blocks[..., -32:]
    else:
        codes = torch.cat([blocks[..., -16:] % 16, blocks[..., -16:] // 16], dim=-1)
    if encoding.bits == 5:
        high_bits = blocks[..., -20:-16].contiguous().view(torch.int32) >> torch.arange(32)
        codes = codes + 16 * (high_bits & 1)
    values: Tensor = encoding.levels[codes.long()] * header[..., :1] + minimum
    return values.flatten(-2)


def _split_gates(gates: Tensor, num_streams: int) -> tuple[Tensor, ...]:
    """Splits each token's gates into pre, post and comb. The last two may be empty."""
    return gates.tensor_split([num_streams, 2 * num_streams], dim=1)


def _sinkhorn(logits: Tensor, connection: HyperConnection) -> Tensor:
    """Makes each token's matrix nearly doubly stochastic."""
    eps = connection.eps

    def normalize(matrix: Tensor, dim: int) -> Tensor:
        return matrix / (matrix.sum(dim, keepdim=True) + eps)

    comb = normalize(logits.softmax(2) + eps, dim=1)
    for _ in range(connection.sinkhorn_iterations - 1):
        comb = normalize(comb, dim=2)
        comb = normalize(comb, dim=1)
    return comb
