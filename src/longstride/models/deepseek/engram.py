"""Engram: a token's last few ids are hashed into large host tables, whose rows are gated into the residual streams."""

from functools import lru_cache
from itertools import accumulate, islice
from pathlib import Path

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, normalizers
from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.errors import LongstrideError
from longstride.kernels.ops.hyper_connections import HyperConnectionOps, NgramHash
from longstride.models.deepseek.config import read_num_streams
from longstride.models.layers.base import ForwardContext
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.ngram_table import MAX_INT64, NgramTable, primes_from

_MULTIPLIER_SEED_STEP = 10007


class Engram:
    """One layer's n-gram memory. Every rank runs it all.

    The hash reaches only the first `num_used_rows` of the table's `num_rows`.
    """

    def __init__(
        self, builder: ModelBuilder, prefix: str, ngram_hash: NgramHash, num_rows: int, num_used_rows: int
    ) -> None:
        loader = builder.loader
        hidden_size = builder.hidden_size
        num_streams = read_num_streams(builder.config)
        head_dim = builder.config.get_size("engram_head_dim", multiple_of=16)
        self.eps = builder.eps
        table = loader.host_table(f"{prefix}.embed", num_rows, head_dim, num_used_rows)
        self.ngram_table = NgramTable(ngram_hash, table)

        # It gives a key for each stream, and one value.
        num_columns = len(ngram_hash.primes)
        self.kv_proj = loader.linear({f"{prefix}.wkv": (num_streams + 1) * hidden_size}, num_columns * head_dim)

        q_weight = loader.float_tensor(f"{prefix}.q_weight", num_streams, hidden_size)
        k_weight = loader.float_tensor(f"{prefix}.k_weight", num_streams, hidden_size)
        self.qk_weight = q_weight * k_weight

    def __call__(self, streams: Tensor, embeddings: Tensor, ctx: ForwardContext) -> Tensor:
        """Returns the streams with the `embeddings` from `ngram_table` gated into them."""
        ops = ctx.kernels.require(HyperConnectionOps)
        max_tokens, _, hidden_size = streams.shape
        kv = ops.linear(embeddings, self.kv_proj, ctx.num_tokens)
        kv = kv.view(max_tokens, -1, hidden_size)
        return ops.engram_gate(streams, kv, self.qk_weight, self.eps, ctx.num_tokens)


def load_engrams(builder: ModelBuilder) -> dict[int, Engram]:
    """Loads a model's Engram modules, keyed by the index of the layer before which each runs."""
    config = builder.config
    loader = builder.loader
    device = loader.kernels.device
    layer_indices = config.get_indices("engram_layer_ids", config.get_size("num_hidden_layers"))
    if not layer_indices:
        return {}

    max_ngram_size = config.get_size("engram_max_ngram_size")
    if max_ngram_size < 2:
        raise config.error_for("engram_max_ngram_size", "at least 2")
    num_columns = (max_ngram_size - 1) * config.get_size("engram_n_heads")
    table_sizes = _read_table_sizes(config, len(layer_indices), num_columns)

    num_ids = config.get_size("engram_compressed_vocab_size")
    token_map = loader.derived_indices(config.get_size("vocab_size"), num_ids, lambda: _read_token_map(config, num_ids))
    pad_id = int(token_map[config.get_token_id("engram_pad_token_id", 2)])
    token_map = token_map.to(device, torch.int32)

    # Each column of each layer has a part of its table whose size is a prime that no other column has.
    unused_primes = primes_from(loader.hash_table_size(config.get_size("engram_vocab_size")))
    engrams = {}
    for layer_index, num_rows in zip(layer_indices, table_sizes, strict=True):
        primes = list(islice(unused_primes, num_columns))
        *offsets, num_used_rows = accumulate(primes, initial=0)
        if num_used_rows > num_rows:
            raise config.error_for("engram_num_embeddings", f"{num_used_rows} rows for layer {layer_index}")

        ngram_hash = NgramHash(
            token_map,
            pad_id,
            multipliers=_draw_multipliers(layer_index, max_ngram_size, num_ids).to(device),
            primes=torch.tensor(primes, dtype=torch.int32, device=device),
            offsets=torch.tensor(offsets, dtype=torch.int32, device=device),
        )
        engrams[layer_index] = Engram(builder, f"layers.{layer_index}.engram", ngram_hash, num_rows, num_used_rows)
    return engrams


def _read_table_sizes(config: ModelConfig, num_tables: int, num_columns: int) -> list[int]:
    table_sizes = config.get_indices("engram_num_embeddings", 2**31)
    if len(table_sizes) != num_tables:
        raise config.error_for("engram_num_embeddings", "a size for each of engram_layer_ids")
    if config.get_size("engram_vocab_size") * num_columns > min(table_sizes):
        raise config.error_for("engram_num_embeddings", f"room for {num_columns} columns of engram_vocab_size")
    return table_sizes


def _draw_multipliers(layer_index: int, max_ngram_size: int, num_ids: int) -> Tensor:
    """Draws odd multipliers whose product with any id fits int64. The published tables depend on these very draws."""
    generator = np.random.default_rng(_MULTIPLIER_SEED_STEP * layer_index)
    bound = max(1, MAX_INT64 // num_ids // 2)
    halves = generator.integers(0, bound, max_ngram_size)
    return torch.from_numpy(2 * halves + 1)


def _read_token_map(config: ModelConfig, num_ids: int) -> Tensor:
    """Returns each token's id in the compressed vocabulary, which must have `num_ids` ids."""
    assert config.source
    mapped_ids = _compress_vocabulary(config.source.require_beside_weights("tokenizer.json"))
    num_found = max(mapped_ids, default=-1) + 1
    if num_found != num_ids:
        raise config.error_for("engram_compressed_vocab_size", f"{num_found}, as tokenizer.json has")

    # The model may have more token ids than the tokenizer. No text has those, so any mapping will do.
    vocab_size = config.get_size("vocab_size")
    padding = [0] * (vocab_size - len(mapped_ids))
    return torch.tensor(mapped_ids[:vocab_size] + padding)


@lru_cache(maxsize=1)  # a model is built twice: a dry run, then the real one
def _compress_vocabulary(tokenizer_file: Path) -> list[int]:
    """Gives one id to all tokens that differ only in case, accents and spacing. Ids count up in order of first use."""
    try:
        tokenizer = Tokenizer.from_file(str(tokenizer_file))
    except Exception as error:  # the library raises nothing narrower
        raise LongstrideError(f"cannot read {tokenizer_file}: {error}; download it again") from None

    fold = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        ]
    )
    strip = normalizers.Strip()

    def normalize(token_id: int) -> str:
        text: str = tokenizer.decode([token_id], skip_special_tokens=False)
        if "\ufffd" in text:  # the token is only a part of a character
            return str(tokenizer.id_to_token(token_id))
        folded: str = fold.normalize_str(text)
        if folded != " ":
            folded = strip.normalize_str(folded)
        return folded or text

    ids_by_text: dict[str, int] = {}
    mapped_ids = []
    for token_id in range(tokenizer.get_vocab_size()):
        text = normalize(token_id)
        if text not in ids_by_text:
            ids_by_text[text] = len(ids_by_text)
        mapped_ids.append(ids_by_text[text])
    return mapped_ids
