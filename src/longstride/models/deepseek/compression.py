"""An attention layer's part in filling the compressed KV: one GEMM, and the compressors that it feeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from longstride.kernels.ops.branch import Branch
from longstride.kernels.weights import RMSNorm, Weight
from longstride.models.deepseek.compressor import Compressor
from longstride.models.deepseek.indexer import Indexer
from longstride.models.layers.base import ForwardContext
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.rope import Rope


@dataclass(frozen=True)
class Compression:
    """Describes the compressed KV to which a layer attends, and the layer's part in filling and indexing it."""

    rope: Rope
    kv_source: Compressor  # writes that compressed KV; it belongs to this layer or to an earlier one
    is_sparse: bool  # whether a token attends only to the top-k entries
    compressors: tuple[Compressor, ...] = ()  # those that this layer runs; the last writes its indexer's keys
    indexer: Indexer | None = None  # a sparse layer without one reuses the top-k indices of the last that has one


@dataclass(frozen=True)
class CompressorBranches:
    """The open branches of a `CompressionProj` and of its compressors."""

    projecting: Branch[Sequence[Tensor]] | None = None
    compressing: Sequence[Branch[None]] = ()

    def join_for_indexer(self) -> Tensor:
        """Waits for the indexer's keys, and returns its head weights."""
        assert self.projecting
        if self.compressing:
            self.compressing[-1].join()
        return self.projecting.join()[-1]

    def join(self) -> None:
        for branch in self.compressing:
            branch.join()


@dataclass(frozen=True)
class CompressionProj:
    """The GEMM that gives the input of each of a layer's compressors, and then the head weights of its indexer."""

    weight: Weight
    output_sizes: list[int]
    compressors: tuple[Compressor, ...]

    def fork_compressors(self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None) -> CompressorBranches:
        kernels = ctx.kernels
        max_tokens = len(hidden_states)

        def project() -> Sequence[Tensor]:
            merged = kernels.linear(hidden_states, self.weight, ctx.num_tokens, norm=norm, out_dtype=torch.float32)
            return merged.split_with_sizes(self.output_sizes, 1)

        def compress(index: int) -> None:
            self.compressors[index](projecting.join()[index], ctx)

        projecting = kernels.fork(max_tokens, project)
        compressing = [kernels.fork(max_tokens, partial(compress, index)) for index in range(len(self.compressors))]
        return CompressorBranches(projecting, compressing)


def load_compression_proj(builder: ModelBuilder, compression: Compression | None) -> CompressionProj | None:
    """Returns None for a layer that runs neither a compressor nor an indexer."""
    if compression is None:
        return None
    consumers: list[Compressor | Indexer] = list(compression.compressors)
    if compression.indexer:
        consumers.append(compression.indexer)
    if not consumers:
        return None

    projections: dict[str, int] = {}
    output_sizes = []
    for consumer in consumers:
        projections |= consumer.projections
        output_sizes.append(sum(consumer.projections.values()))
    weight = builder.loader.linear(projections, builder.hidden_size)
    return CompressionProj(weight, output_sizes, compression.compressors)
