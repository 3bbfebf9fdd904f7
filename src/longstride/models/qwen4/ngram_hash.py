"""The hash that finds a token's rows in a per-layer embedding's table.

It has a *column* for each hash head of each n-gram size. A column has as many rows as a prime of its own.
"""

from itertools import accumulate

import torch
from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.ops.hyper_connections import NgramHash
from longstride.models.layers.ngram_table import MAX_INT64

_MAX_TABLE_ROWS = 2**31 - 1


def read_ngram_size(config: ModelConfig) -> int:
    """Reads the length of the longest n-gram."""
    ngram_size = config.get_size("ngram_size", 3)
    if ngram_size < 2:
        raise config.error_for("ngram_size", "at least 2")
    return ngram_size


def count_columns(config: ModelConfig) -> int:
    num_ngram_sizes = read_ngram_size(config) - 1
    return num_ngram_sizes * config.get_size("heads_per_ngram", 8)


def read_min_column_rows(config: ModelConfig) -> int:
    """Reads the number from which the primes start. They stay below twice that."""
    min_rows = config.get_size("ngram_vocab_size_base", 20_000_000)
    limit = _MAX_TABLE_ROWS // (2 * count_columns(config))
    if min_rows > limit:
        raise config.error_for("ngram_vocab_size_base", f"at most {limit}")
    return min_rows


def load_ngram_hash(config: ModelConfig, loader: Loader, name: str, primes: list[int]) -> NgramHash:
    """Loads the hash of the module `name`, whose columns have these sizes."""
    offsets = list(accumulate(primes[:-1], initial=0))
    implied = {"ngram_heads_vocab_sizes": primes, "ngram_heads_offsets": offsets}
    for key, expected in implied.items():
        config.expect(key, expected)
        _check_stored_copy(loader, f"{name}.{key}", expected)

    device = loader.kernels.device
    token_ids = torch.arange(config.get_size("vocab_size"), dtype=torch.int32)
    multipliers = _load_multipliers(config, loader, name)
    return NgramHash(
        token_map=token_ids.to(device),
        pad_id=_read_eos_token_id(config),
        multipliers=multipliers.to(device),
        primes=torch.tensor(primes, dtype=torch.int32, device=device),
        offsets=torch.tensor(offsets, dtype=torch.int32, device=device),
        stops_at_pad=True,
    )


def _load_multipliers(config: ModelConfig, loader: Loader, name: str) -> Tensor:
    """A checkpoint has them as a tensor, and a GGUF file as a setting."""
    key = "layer_multipliers"
    ngram_size = read_ngram_size(config)
    limit = MAX_INT64 // config.get_size("vocab_size") + 1
    if key not in config.values:
        return loader.checkpoint.read_index_table(f"{name}.{key}", (ngram_size,), limit)

    multipliers = config.get_indices(key, limit)
    if len(multipliers) != ngram_size:
        raise config.error_for(key, f"{ngram_size} integers")
    return torch.tensor(multipliers)


def _check_stored_copy(loader: Loader, name: str, expected: list[int]) -> None:
    """Checks a tensor that repeats what the config implies."""
    if not loader.checkpoint.has(name):
        return

    tensors = loader.checkpoint.tensors
    stored = loader.indices(name, len(expected))
    if stored.tolist() != expected and not tensors.is_preview:
        raise tensors.error_for(name, "does not follow from ngram_vocab_size_base")


def _read_eos_token_id(config: ModelConfig) -> int:
    """Reads the end-of-text token, which is the first if there is a list."""
    key = "eos_token_id"
    value = config.get(key)
    if value and isinstance(value, list):
        token_ids = config.get_indices(key, config.get_size("vocab_size"))
        return token_ids[0]
    return config.get_token_id(key)
