"""The per-layer embedding (PLE): rows of a hashed n-gram table, which are gated into the streams as in Engram.

Unlike Engram it also adds a dilated convolution of the gated values, and its n-grams stop at an end-of-text token.
"""

import math
from itertools import accumulate, islice

import torch
from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.ops.deepseek_v4 import SparseMlaOps
from longstride.kernels.ops.hyper_connections import HyperConnectionOps, NgramHash
from longstride.kernels.ops.qwen4 import Qwen4Ops, RecentTokens
from longstride.models.layers.base import ForwardContext, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.ngram_table import MAX_INT64, NgramTable, primes_from

_MAX_TABLE_ROWS = 2**31 - 1


class PerLayerEmbedding:
    """One layer's PLE, whose table has a part of each of these prime sizes. Every rank runs it all."""

    def __init__(self, builder: ModelBuilder, name: str, primes: list[int]) -> None:
        config = builder.config
        loader = builder.loader
        self.hidden_size = builder.hidden_size
        self.eps = builder.eps
        embedding_size = config.get_size("ple_embed_dim", builder.hidden_size, multiple_of=len(primes))

        table_name = f"{name}.ple_embedding.ngram_embedding"
        row_multiple = config.get_size("make_ngram_vocab_size_divisible_by", 128)
        num_rows = math.ceil(sum(primes) / row_multiple) * row_multiple
        table = loader.sharded_host_table(table_name, num_rows, embedding_size // len(primes))
        self.ngram_table = NgramTable(_load_hash(builder, f"{name}.ple_embedding", primes), table)

        # It gives a key for each stream, and one value.
        kv_projections = {f"{name}.key_proj": builder.residual_size, f"{name}.value_proj": builder.hidden_size}
        self.kv_proj = loader.linear(kv_projections, embedding_size)
        if table.shards[0].dtype == torch.float8_e4m3fn:
            self.kv_proj.output_scale *= loader.float_tensor(f"{table_name}.weight_scale", 1).item()

        qk_weight = builder.load_norm(f"{name}.norm_query").weight * builder.load_norm(f"{name}.norm_key").weight
        self.qk_weight = qk_weight.view(-1, builder.hidden_size)

        kernel_size = config.get_size("ple_conv_kernel_size", 4)
        self.dilation = _read_ngram_size(config)
        self.conv_norm = builder.load_norm(f"{name}.norm_conv")
        conv_weight = loader.float_tensor(f"{name}.conv1d.weight", builder.residual_size, 1, kernel_size)
        self.conv_weight = conv_weight[:, 0].T.contiguous()
        window_size = (kernel_size - 1) * self.dilation + 1
        window_dtype = loader.kernels.activation_dtype
        self.window_index = builder.cache_spec.add_window_cache(window_size, builder.residual_size, window_dtype)

    def __call__(self, streams: Tensor, embeddings: Tensor, ctx: ForwardContext) -> Tensor:
        """Returns the streams with the `embeddings` from `ngram_table` added."""
        kernels = ctx.kernels
        ops = kernels.require(Qwen4Ops)
        kv = split_heads(kernels.linear(embeddings, self.kv_proj, ctx.num_tokens), self.hidden_size)
        values = kernels.require(HyperConnectionOps).engram_gate(
            streams, kv, self.qk_weight, self.eps, ctx.num_tokens, add_streams=False
        )

        normalized = ops.group_rms_norm(values, self.conv_norm, ctx.num_tokens)
        conv_input = RecentTokens(normalized, ctx.cache.states[self.window_index])
        streams = ops.add_dilated_conv1d(streams, values, conv_input, self.conv_weight, self.dilation, ctx.layout)
        kernels.require(SparseMlaOps).write_window_cache(normalized, conv_input.window_cache, ctx.layout)
        return streams


def load_per_layer_embeddings(builder: ModelBuilder, layers_name: str) -> dict[int, PerLayerEmbedding]:
    """Loads a model's PLE modules, keyed by the index of the layer before which each runs."""
    config = builder.config
    layer_numbers = config.get_indices("ple_layer_ids", config.get_size("num_hidden_layers") + 1)
    if 0 in layer_numbers:
        raise config.error_for("ple_layer_ids", "layers that are counted from 1")

    num_columns = (_read_ngram_size(config) - 1) * config.get_size("heads_per_ngram", 8)
    min_rows = config.get_size("ngram_vocab_size_base", 20_000_000)
    if 2 * min_rows * num_columns > _MAX_TABLE_ROWS:
        raise config.error_for("ngram_vocab_size_base", f"at most {_MAX_TABLE_ROWS // (2 * num_columns)}")

    unused_primes = primes_from(builder.loader.hash_table_size(min_rows))
    modules = {}
    for index in sorted({number - 1 for number in layer_numbers}):
        primes = list(islice(unused_primes, num_columns))
        modules[index] = PerLayerEmbedding(builder, f"{layers_name}.{index}.ple", primes)
    return modules


def _load_hash(builder: ModelBuilder, name: str, primes: list[int]) -> NgramHash:
    config = builder.config
    loader = builder.loader
    device = loader.kernels.device
    vocab_size = config.get_size("vocab_size")
    offsets = list(accumulate(primes[:-1], initial=0))
    _check_stored_copy(loader, f"{name}.ngram_heads_vocab_sizes", primes)
    _check_stored_copy(loader, f"{name}.ngram_heads_offsets", offsets)

    shape = (_read_ngram_size(config),)
    multipliers = loader.checkpoint.read_index_table(f"{name}.layer_multipliers", shape, MAX_INT64 // vocab_size + 1)
    return NgramHash(
        token_map=torch.arange(vocab_size, dtype=torch.int32, device=device),
        pad_id=_read_eos_token_id(config),
        multipliers=multipliers.to(device),
        primes=torch.tensor(primes, dtype=torch.int32, device=device),
        offsets=torch.tensor(offsets, dtype=torch.int32, device=device),
        stops_at_pad=True,
    )


def _check_stored_copy(loader: Loader, name: str, expected: list[int]) -> None:
    """Checks a tensor that repeats what the config implies."""
    checkpoint = loader.checkpoint
    if checkpoint.has(name):
        stored = loader.indices(name, len(expected)).tolist()
        if stored != expected and not checkpoint.tensors.is_preview:
            raise checkpoint.tensors.error_for(name, "does not follow from ngram_vocab_size_base")


def _read_ngram_size(config: ModelConfig) -> int:
    ngram_size = config.get_size("ngram_size", 3)
    if ngram_size < 2:
        raise config.error_for("ngram_size", "at least 2")
    return ngram_size


def _read_eos_token_id(config: ModelConfig) -> int:
    """Reads the end-of-text token, which is the first if there is a list."""
    if not isinstance(config.get("eos_token_id"), list) or not config.get("eos_token_id"):
        return config.get_token_id("eos_token_id")
    return config.get_indices("eos_token_id", config.get_size("vocab_size"))[0]
