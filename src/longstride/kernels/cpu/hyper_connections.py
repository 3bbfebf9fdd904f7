"""Hyper-connections (mHC) and Engram on the CPU (mhc.cpp and engram.cpp in csrc/kernels/deepseek_v4)."""

import torch
from torch import Tensor

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.checks import DIM_MULTIPLE, require
from longstride.kernels.cpu.recording import FLOAT_FORMATS, Recording
from longstride.kernels.layout import Layout
from longstride.kernels.ops.hyper_connections import HostTable, HyperConnection, HyperConnectionOps, NgramHash
from longstride.kernels.weights import GROUP_SIZE


class CpuHyperConnectionOps(CpuBase, HyperConnectionOps):
    def mhc_reduce(self, streams: Tensor, pre_gates: Tensor, num_tokens: Tensor) -> Tensor:
        max_tokens, num_streams, width = streams.shape
        with self._record() as rec:
            out = rec.new_output(max_tokens, width)
            rec.program.mhc_reduce(
                streams=convert_streams(rec, streams),
                pre_gates=rec.tensor(pre_gates, max_tokens, num_streams),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                out=rec.output(out),
            )
        return out

    def mhc_pre(
        self,
        streams: Tensor,
        connection: HyperConnection,
        num_tokens: Tensor,
        pre_gates: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        max_tokens, num_streams, width = streams.shape
        with self._record() as rec:
            out = rec.new_output(max_tokens, width)
            gates = rec.new_output(max_tokens, len(connection.weight))
            rec.program.mhc_pre(
                streams=convert_streams(rec, streams),
                connection=_convert_connection(rec, connection, num_streams, width),
                pre_gates=rec.optional_tensor(pre_gates, max_tokens, num_streams),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                gates=rec.output(gates),
                out=rec.output(out),
            )
        return out, gates

    def mhc_post(self, streams: Tensor, layer_output: Tensor, gates: Tensor, num_tokens: Tensor) -> Tensor:
        max_tokens, num_streams, width = streams.shape
        with self._record() as rec:
            out = rec.new_output(max_tokens, num_streams, width)
            rec.program.mhc_post(
                streams=convert_streams(rec, streams),
                layer_output=rec.tensor(layer_output, max_tokens, width),
                gates=rec.tensor(gates, max_tokens, _count_all_gates(num_streams)),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                out=rec.output(out),
            )
        return out

    def hash_ngrams(self, ngram_hash: NgramHash, layout: Layout) -> Tensor:
        num_columns = len(ngram_hash.primes)
        with self._record() as rec:
            native_hash = _convert_ngram_hash(rec, ngram_hash)
            out = rec.new_output(layout.max_tokens, num_columns).view(torch.int32)
            rec.program.hash_ngrams(
                ngram_hash=native_hash,
                layout=rec.layout(layout),
                out=rec.index_matrix(out, layout.max_tokens, num_columns),
            )
        return out

    def host_embedding(self, table: HostTable, indices: Tensor, num_tokens: Tensor) -> Tensor:
        max_tokens, num_columns = indices.shape
        with self._record() as rec:
            out = rec.new_output(max_tokens, num_columns, table.width)
            rec.program.host_embedding(
                table=_convert_table(rec, table),
                indices=rec.address(indices, torch.int32, max_tokens, num_columns),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                out=rec.output(out),
            )
        return out.flatten(1)

    def engram_gate(
        self, streams: Tensor, kv: Tensor, weight: Tensor, eps: float, num_tokens: Tensor, *, add_streams: bool = True
    ) -> Tensor:
        max_tokens, num_streams, width = streams.shape
        with self._record() as rec:
            out = rec.new_output(max_tokens, num_streams, width)
            rec.program.engram_gate(
                streams=convert_streams(rec, streams),
                kv=rec.tensor(kv, max_tokens, num_streams + 1, width),
                weight=rec.address(weight, torch.float32, num_streams, width),
                eps=eps,
                add_streams=add_streams,
                num_tokens=rec.row_count(num_tokens, max_tokens),
                out=rec.output(out),
            )
        return out


def _count_all_gates(num_streams: int) -> int:
    """Counts the pre gates, the post gates and the elements of the comb matrix."""
    return 2 * num_streams + num_streams**2


def convert_streams(rec: Recording, streams: Tensor) -> _native.Tensor:
    max_tokens, num_streams, width = streams.shape
    require(0 < num_streams <= _native.MAX_MHC_STREAMS, f"one to {_native.MAX_MHC_STREAMS} residual streams")
    require(width > 0 and width % DIM_MULTIPLE == 0, f"residual streams whose width is a multiple of {DIM_MULTIPLE}")
    return rec.tensor(streams, max_tokens, num_streams, width)


def _convert_connection(
    rec: Recording,
    connection: HyperConnection,
    num_streams: int,
    width: int,
) -> _native.HyperConnection:
    num_gates = len(connection.weight)
    valid_counts = (num_streams, _count_all_gates(num_streams))
    require(num_gates in valid_counts, "a hyper-connection with only the pre gates, or with all gates")

    return _native.HyperConnection(
        weight=rec.address(connection.weight, torch.float32, num_gates, num_streams * width),
        scales=rec.address(connection.scales, torch.float32, num_gates),
        biases=rec.address(connection.biases, torch.float32, num_gates),
        norm_eps=connection.norm_eps,
        eps=connection.eps,
        sinkhorn_iterations=connection.sinkhorn_iterations,
    )


def _convert_ngram_hash(rec: Recording, ngram_hash: NgramHash) -> _native.NgramHash:
    max_ngram_size = len(ngram_hash.multipliers)
    num_columns = len(ngram_hash.primes)
    vocab_size = len(ngram_hash.token_map)
    num_ngram_sizes = max_ngram_size - 1
    require(num_ngram_sizes > 0 and num_columns % num_ngram_sizes == 0, "as many primes for each n-gram size from 2 on")
    require(num_columns > 0 and ngram_hash.primes.numpy().min() > 0, "positive primes")

    return _native.NgramHash(
        token_map=rec.address(ngram_hash.token_map, torch.int32, vocab_size),
        primes=rec.address(ngram_hash.primes, torch.int32, num_columns),
        offsets=rec.address(ngram_hash.offsets, torch.int32, num_columns),
        multipliers=rec.address(ngram_hash.multipliers, torch.int64, max_ngram_size),
        vocab_size=vocab_size,
        pad_id=ngram_hash.pad_id,
        max_ngram_size=max_ngram_size,
        stops_at_pad=ngram_hash.stops_at_pad,
    )


def _convert_table(rec: Recording, table: HostTable) -> _native.HostTable:
    shards = table.shards
    rows_per_shard, width = shards[0].shape
    dtype = shards[0].dtype
    is_fp8 = dtype == torch.float8_e4m3fn
    encoding = table.encoding
    if encoding:
        require(encoding.bits in (4, 5, 8) and table.scales is None, "blocks of 4, 5 or 8 bits, with no other scales")
        require(dtype == torch.uint8 and width % encoding.block_bytes == 0, "a table whose rows are whole blocks")
    elif table.scales is None:
        require(is_fp8 or dtype in FLOAT_FORMATS, "a table of float32, bfloat16, float16 or e4m3")
    else:
        require(is_fp8 and width % GROUP_SIZE == 0, f"a table with scales to be e4m3 in groups of {GROUP_SIZE}")
    require(0 < len(shards[-1]) <= rows_per_shard, "a table whose last shard has rows, but no more than the others")

    addresses = [rec.address(shard, dtype, rows_per_shard, width) for shard in shards[:-1]]
    addresses.append(rec.address(shards[-1], dtype, len(shards[-1]), width))
    num_rows = sum(len(shard) for shard in shards)
    return _native.HostTable(
        shards=rec.address(torch.tensor(addresses), torch.int64, len(shards)),
        scales=rec.optional_address(table.scales, torch.uint8, num_rows, width // GROUP_SIZE),
        num_rows=num_rows,
        rows_per_shard=rows_per_shard,
        width=table.width,
        format=FLOAT_FORMATS.get(dtype, _native.Format.FP8),
        levels=rec.address(encoding.levels, torch.float32, 2**encoding.bits) if encoding else 0,
        code_bits=encoding.bits if encoding else 0,
        has_minimum=bool(encoding and encoding.has_minimum),
    )
