"""Loads tokenizer.json, with what tokenizer_config.json and special_tokens_map.json add to it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tokenizers

from longstride.checkpoint.pre_tokenizers import PRE_TOKENIZERS
from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError


@dataclass(frozen=True)
class TokenizerFiles:
    backend: Any  # a `tokenizers.Tokenizer`
    named_tokens: dict[str, str] = field(default_factory=dict)  # bos_token, eos_token and so on
    special_tokens: set[str] = field(default_factory=set)  # those that the config calls special


def load_tokenizer_files(source: ModelSource) -> TokenizerFiles:
    """Loads a model's tokenizer. Without a tokenizer.json its vocabulary is empty."""
    path = source.find("tokenizer.json")
    if not path:
        return TokenizerFiles(tokenizers.Tokenizer(tokenizers.models.BPE()))

    data = _fix_split_pattern(source.read("tokenizer.json"), source)
    try:
        backend = tokenizers.Tokenizer.from_buffer(data)
    except Exception as error:  # the library raises nothing narrower
        raise LongstrideError(f"{path} is not a tokenizer ({error}); fetch the file again") from None
    backend.no_truncation()
    backend.no_padding()

    config = source.read_json("tokenizer_config.json")
    added_tokens = _added_tokens(config)
    # Some checkpoints list added tokens in the config that tokenizer.json lacks.
    for added in added_tokens:
        if backend.token_to_id(added["content"]) is None:
            backend.add_tokens([tokenizers.AddedToken(**added)])

    if "eos_token" not in config:
        config = source.read_json("special_tokens_map.json") | config
    named_tokens = _named_tokens(config)
    special_tokens = {added["content"] for added in added_tokens if added.get("special")}
    special_tokens.update(named_tokens.values())
    special_tokens.update(_additional_special_tokens(config))
    return TokenizerFiles(backend, named_tokens, special_tokens)


def _added_tokens(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the config's added tokens in the order of their ids."""
    tokens_by_id = config.get("added_tokens_decoder", {})
    return [tokens_by_id[token] for token in sorted(tokens_by_id, key=int)]


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    named_tokens = {}
    for name, value in config.items():
        spelling = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(spelling, str):
            named_tokens[name] = spelling
    return named_tokens


def _additional_special_tokens(config: Mapping[str, Any]) -> list[str]:
    spellings = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = config.get(key)
        if isinstance(listed, list):
            spellings += [token for token in listed if isinstance(token, str)]
    return spellings


def _fix_split_pattern(data: bytes, source: ModelSource) -> bytes:
    """Mends a Qwen3.5 tokenizer.json that was saved again with Qwen2's pattern, which cuts words at combining marks."""
    qwen2_pattern = json.dumps(PRE_TOKENIZERS["qwen2"][0]).encode()
    qwen3_5_pattern = json.dumps(PRE_TOKENIZERS["qwen35"][0]).encode()
    if qwen2_pattern in data and _is_qwen3_5(source):
        return data.replace(qwen2_pattern, qwen3_5_pattern)
    return data


def _is_qwen3_5(source: ModelSource) -> bool:
    """Says whether transformers takes its Qwen3.5 tokenizer, which has its own pattern, for these files."""
    try:
        model_type = source.read_json("config.json").get("model_type")
    except LongstrideError:  # a GGUF file may hold a vocabulary and no model
        return False
    qwen4_types = ("qwen4", "qwen4_moe", "qwen4_exp", "qwen3_8_flash_next")
    if model_type in ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", *qwen4_types):
        return True

    tokenizer_class = source.read_json("tokenizer_config.json").get("tokenizer_class")
    if tokenizer_class:
        return str(tokenizer_class).startswith("Qwen3_5Tokenizer")
    return model_type in ("qwen3_5_text", "qwen4_text", "qwen4_moe_text")
