"""The per-layer embedding (PLE): rows of a hashed n-gram table, which are gated into the streams as in Engram.

Unlike Engram it also adds a dilated convolution of the gated values, and its n-grams stop at an end-of-text token.
"""

import math
from itertools import islice

import torch
from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.ops.deepseek_v4 import SparseMlaOps
from longstride.kernels.ops.hyper_connections import HostTable, HyperConnectionOps
from longstride.kernels.ops.qwen4 import Qwen4Ops, RecentTokens
from longstride.models.layers.base import ForwardContext, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.ngram_table import NgramTable, primes_from
from longstride.models.qwen4.ngram_hash import count_columns, load_ngram_hash, read_min_column_rows, read_ngram_size


class PerLayerEmbedding:
    """One layer's PLE, whose table has a column of each of these prime sizes. Every rank runs it all."""

    def __init__(self, builder: ModelBuilder, name: str, primes: list[int]) -> None:
        loader = builder.loader
        self.hidden_size = builder.hidden_size
        self.eps = builder.eps

        embedding_size = builder.config.get_size("ple_embed_dim", self.hidden_size, multiple_of=len(primes))
        embedding_name = f"{name}.ple_embedding"
        self.ngram_table = _load_table(builder, embedding_name, primes, embedding_size)

        # It gives a key for each stream, and one value.
        kv_projections = {
            f"{name}.key_proj": builder.residual_size,
            f"{name}.value_proj": self.hidden_size,
        }
        self.kv_proj = loader.linear(kv_projections, embedding_size)
        self.kv_proj.output_scale *= _load_table_scale(loader, embedding_name, self.ngram_table.table)

        self.qk_weight = _load_qk_weight(builder, name)
        self.conv = _DilatedConv(builder, name)

    def __call__(self, streams: Tensor, embeddings: Tensor, ctx: ForwardContext) -> Tensor:
        """Returns the streams with the `embeddings` from `ngram_table` added."""
        ops = ctx.kernels.require(HyperConnectionOps)
        kv = ops.linear(embeddings, self.kv_proj, ctx.num_tokens)
        kv = split_heads(kv, self.hidden_size)
        values = ops.engram_gate(
            streams,
            kv,
            weight=self.qk_weight,
            eps=self.eps,
            num_tokens=ctx.num_tokens,
            add_streams=False,
        )
        return self.conv(streams, values, ctx)


class _DilatedConv:
    """Adds the gated values to the streams, together with a causal convolution of their norm.

    Its inputs lie as many positions apart as the longest n-gram has tokens. A window cache holds the earlier ones.
    """

    def __init__(self, builder: ModelBuilder, name: str) -> None:
        loader = builder.loader
        num_channels = builder.residual_size
        kernel_size = builder.config.get_size("ple_conv_kernel_size", 4)
        self.dilation = read_ngram_size(builder.config)
        self.norm = builder.load_norm(f"{name}.norm_conv")

        stored_weight = loader.float_tensor(f"{name}.conv1d.weight", num_channels, 1, kernel_size)
        self.weight = stored_weight[:, 0].T.contiguous()

        window_size = (kernel_size - 1) * self.dilation + 1
        self.window_index = builder.cache_spec.add_window_cache(
            window_size, num_channels, loader.kernels.activation_dtype
        )

    def __call__(self, streams: Tensor, values: Tensor, ctx: ForwardContext) -> Tensor:
        ops = ctx.kernels.require(Qwen4Ops)
        window_cache = ctx.cache.states[self.window_index]

        normalized = ops.group_rms_norm(values, self.norm, ctx.num_tokens)
        inputs = RecentTokens(normalized, window_cache)
        streams = ops.add_dilated_conv1d(streams, values, inputs, self.weight, self.dilation, ctx.layout)

        window_ops = ctx.kernels.require(SparseMlaOps)
        window_ops.write_window_cache(normalized, window_cache, ctx.layout)
        return streams


def load_per_layer_embeddings(builder: ModelBuilder, layers_name: str) -> dict[int, PerLayerEmbedding]:
    """Loads a model's PLE modules, keyed by the index of the layer before which each runs."""
    config = builder.config
    layer_indices = _read_layer_indices(config)
    min_rows = builder.loader.hash_table_size(read_min_column_rows(config))
    unused_primes = primes_from(min_rows)

    modules = {}
    for index in layer_indices:
        primes = list(islice(unused_primes, count_columns(config)))
        modules[index] = PerLayerEmbedding(builder, f"{layers_name}.{index}.ple", primes)
    return modules


def _read_layer_indices(config: ModelConfig) -> list[int]:
    """Returns the layers that have a PLE, in order. The config counts them from 1."""
    num_layers = config.get_size("num_hidden_layers")
    layer_numbers = config.get_indices("ple_layer_ids", num_layers + 1)
    if 0 in layer_numbers:
        raise config.error_for("ple_layer_ids", "layers that are counted from 1")
    return sorted({number - 1 for number in layer_numbers})


def _load_table(builder: ModelBuilder, name: str, primes: list[int], embedding_size: int) -> NgramTable:
    """Maps the table, in which the columns lie one below the other, and are followed by padding."""
    row_multiple = builder.config.get_size("make_ngram_vocab_size_divisible_by", 128)
    num_rows = math.ceil(sum(primes) / row_multiple) * row_multiple
    width = embedding_size // len(primes)

    table = builder.loader.sharded_host_table(f"{name}.ngram_embedding", num_rows, width)
    ngram_hash = load_ngram_hash(builder.config, builder.loader, name, primes)
    return NgramTable(ngram_hash, table)


def _load_table_scale(loader: Loader, name: str, table: HostTable) -> float:
    """Returns the one scale of an FP8 table. The projection of its rows applies it."""
    if table.shards[0].dtype != torch.float8_e4m3fn:
        return 1.0
    scale = loader.float_tensor(f"{name}.ngram_embedding.weight_scale", 1)
    return scale.item()


def _load_qk_weight(builder: ModelBuilder, name: str) -> Tensor:
    """A stream meets its key only in their dot product, so the weights of their two norms can be one."""
    query_norm = builder.load_norm(f"{name}.norm_query")
    key_norm = builder.load_norm(f"{name}.norm_key")
    weight = query_norm.weight * key_norm.weight
    return weight.view(-1, builder.hidden_size)
