"""Engram: a token's last few ids are hashed into large tables on the host, whose rows are gated into the streams."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate, count, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.schemes import EXPONENTS
from longstride.errors import LongstrideError
from longstride.kernels.ops.hyper_connections import HostTable, NgramHash
from longstride.models.deepseek.hyper_connections import stream_count
from longstride.models.layers import ForwardContext, ModelBuilder

RANDOM_ROWS = 2**12  # in each column of a table of random weights, which no file holds
SCALED = 32  # numbers that share a scale


class Engram:
    """It keeps no state: a token's history is its slot's tokens. Every rank runs all of it."""

    def __init__(self, build: ModelBuilder, name: str, hash: NgramHash, rows: int) -> None:
        streams, width = stream_count(build), build.config.size("engram_head_dim", multiple_of=16)
        self.hash, self.eps, self.table = hash, build.eps, _table(build, f"{name}.embed", rows, width)
        self.project = build.loader.linear({f"{name}.wkv": (streams + 1) * build.hidden_size}, len(hash.primes) * width)
        q, k = (build.loader.float_tensor(f"{name}.{part}_weight", streams, build.hidden_size) for part in "qk")
        self.weight = q * k

    def __call__(self, step: ForwardContext) -> Callable[[Tensor], Tensor]:
        """The rows are fetched first, while a GPU has nothing to wait for."""
        kernels, live = step.kernels, step.layout.num_tokens
        found = kernels.host_embedding(self.table, kernels.hash_ngrams(self.hash, step.layout), live)

        def feed(streams: Tensor) -> Tensor:
            offer = kernels.linear(found, self.project, live).view(len(streams), -1, streams.shape[2])
            return kernels.engram_gate(streams, offer, self.weight, self.eps, live)

        return feed


def load_engrams(build: ModelBuilder) -> dict[int, Engram]:
    """By the layer before which each runs."""
    config, device, random = build.config, build.loader.kernels.device, build.loader.checkpoint.random
    layers = config.integers("engram_layer_ids", config.size("num_hidden_layers"))
    if not layers:
        return {}
    if (longest := config.size("engram_max_ngram_size")) < 2:
        raise config.refuse("engram_max_ngram_size", "at least 2")
    columns, heights = (longest - 1) * config.size("engram_n_heads"), config.integers("engram_num_embeddings", 2**31)
    if len(heights) != len(layers):
        raise config.refuse("engram_num_embeddings", "a size for each of engram_layer_ids")
    if (least := config.size("engram_vocab_size")) * columns > min(heights):
        raise config.refuse("engram_num_embeddings", f"room for {columns} columns of engram_vocab_size")
    kinds = config.size("engram_compressed_vocab_size")
    codes = torch.arange(config.size("vocab_size")) % kinds if random else _read_codes(config, kinds)
    padding, codes = int(codes[config.token("engram_pad_token_id", 2)]), codes.to(device, torch.int32)

    engrams, coming = {}, _primes(min(least, RANDOM_ROWS) if random else least)
    for layer, height in zip(layers, heights, strict=True):
        sizes = list(islice(coming, columns))
        if sum(sizes) > height and not random:
            raise config.refuse("engram_num_embeddings", f"{sum(sizes)} rows for layer {layer}")
        # The published tables are addressed by these draws.
        odd = np.random.default_rng(10007 * layer).integers(0, max(1, (2**63 - 1) // kinds // 2), longest) * 2 + 1
        primes, offsets = torch.tensor([sizes, [0, *accumulate(sizes[:-1])]], dtype=torch.int32, device=device)
        hash = NgramHash(codes, padding, torch.from_numpy(odd).to(device), primes, offsets)
        engrams[layer] = Engram(build, f"layers.{layer}.engram", hash, sum(sizes) if random else height)
    return engrams


def _table(build: ModelBuilder, name: str, rows: int, width: int) -> HostTable:
    checkpoint, weight = build.loader.checkpoint, f"{name}.weight"
    if f"{name}.scale" not in checkpoint.tensors.entries:
        return HostTable(checkpoint.mapped(weight, (rows, width)))
    build.config.size("engram_head_dim", multiple_of=SCALED)
    values = checkpoint.mapped(weight, (rows, width), ("F8_E4M3",))
    return HostTable(values, checkpoint.mapped(f"{name}.scale", (rows, width // SCALED), EXPONENTS))


def _primes(least: int) -> Iterator[int]:
    return (n for n in count(max(least, 2)) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))


def _read_codes(config: ModelConfig, kinds: int) -> Tensor:
    assert config.source
    codes, vocabulary = _codes(config.source.require_own("tokenizer.json")), config.size("vocab_size")
    if (found := max(codes, default=-1) + 1) != kinds:
        raise config.refuse("engram_compressed_vocab_size", f"{found}, as tokenizer.json has")
    return torch.tensor((codes + [0] * vocabulary)[:vocabulary])  # no text has the ids that the tokenizer lacks


@lru_cache(maxsize=1)  # a model is built twice
def _codes(file: Path) -> list[int]:
    """Tokens share a code if they differ only in case, accents and spacing. Codes count up in order of first use."""
    from tokenizers import Regex, Tokenizer, normalizers

    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing narrower
        raise LongstrideError(f"cannot read {file}: {error}; download it again") from None
    steps = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    fold, strip = normalizers.Sequence([*steps, normalizers.Replace(Regex(r"[ \t\r\n]+"), " ")]), normalizers.Strip()

    def key(token: int) -> str:
        text: str = tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:  # a part of a character
            return str(tokenizer.id_to_token(token))
        folded = fold.normalize_str(text)
        return (folded if folded == " " else strip.normalize_str(folded)) or text

    known: dict[str, int] = {}
    return [known.setdefault(key(token), len(known)) for token in range(tokenizer.get_vocab_size())]
