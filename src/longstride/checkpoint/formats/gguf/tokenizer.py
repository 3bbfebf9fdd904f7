"""Rebuilds tokenizer.json, tokenizer_config.json and generation_config.json from a GGUF file's metadata."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from longstride.checkpoint.formats.gguf.header import REDOWNLOAD_ADVICE, StringArray
from longstride.checkpoint.pre_tokenizers import IGNORE_MERGES_PRE_TOKENIZERS, PRE_TOKENIZERS
from longstride.checkpoint.settings import Settings
from longstride.errors import LongstrideError

_KEY_PREFIX = "tokenizer.ggml."
_ADVICE = "give the model that it was made from with --tokenizer-path"
_METASPACE = "▁"  # how SentencePiece writes a space

# GGUF's name for each special token of tokenizer_config.json.
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# The converter keeps only one of a model's stop tokens, so the others are recognized by their text.
_STOP_TOKENS = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "</s>"}
_STOP_TOKENS |= {"<|return|>", "<|call|>", "<eos>", "<turn|>", "<|tool_response>"}  # gpt-oss's and Gemma 4's
_SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


class GgufTokenizer:
    def __init__(self, metadata: dict[str, Any], file: str) -> None:
        self._metadata = metadata
        self._file = file
        self._tokens = list(self._read_strings("tokens"))
        self._token_types = self._read_per_token("token_type", default=TokenType.NORMAL)
        if self._get("model") == "gemma4":
            self._restore_gemma4_control_tokens()

    def build_generation_config(self) -> dict[str, Any]:
        stated_ids = [self._special_token_id(name) for name in ("eos", "eot", "eom")]
        stop_ids = {token_id for token_id in stated_ids if token_id is not None}
        for token_id in self._ids_of_type(TokenType.CONTROL):
            if self._tokens[token_id] in _STOP_TOKENS:
                stop_ids.add(token_id)

        sampling = {key: self._metadata.get(gguf_key) for key, gguf_key in _SAMPLING_KEYS.items()}
        suppressed_ids = np.asarray(self._get("suppress_tokens", [])).tolist()
        return {"eos_token_id": sorted(stop_ids), "suppress_tokens": suppressed_ids} | sampling

    def build_tokenizer_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {}
        for key, name in _SPECIAL_TOKENS.items():
            token_id = self._special_token_id(name)
            if token_id is not None:
                config[key] = self._tokens[token_id]

        chat_template = self._metadata.get("tokenizer.chat_template")
        config["chat_template"] = chat_template if isinstance(chat_template, str) else None
        return config

    def build_tokenizer_json(self) -> dict[str, Any]:
        """Leaves out the tokens that only pad the embedding table."""
        padding_ids = set(self._ids_of_type(TokenType.UNUSED))
        vocab = {token: token_id for token_id, token in enumerate(self._tokens) if token_id not in padding_ids}

        model = str(self._get("model"))
        pre_tokenizer = str(self._get("pre", "default"))
        if model == "gpt2":
            tokenizer = self._build_byte_level_bpe(pre_tokenizer)
        elif model == "llama":
            tokenizer = self._build_sentencepiece_bpe(self._derive_merges(vocab))
        elif model == "gemma4":
            tokenizer = self._build_sentencepiece_bpe(list(self._read_strings("merges")))
        else:
            raise LongstrideError(
                f"{self._file} has a tokenizer of the kind {model}, which is not supported; {_ADVICE}"
            )

        adds_bos_by_default = model in ("llama", "gemma4") or pre_tokenizer in IGNORE_MERGES_PRE_TOKENIZERS
        tokenizer["model"] |= {"type": "BPE", "vocab": vocab}
        tokenizer["version"] = "1.0"
        tokenizer["added_tokens"] = self._build_added_tokens()
        tokenizer["post_processor"] = self._build_post_processor(adds_bos_by_default=adds_bos_by_default)
        return tokenizer

    def _restore_gemma4_control_tokens(self) -> None:
        """The converter marks the tokens of tool calls and channels as ordinary, so that llama.cpp prints them."""
        self._token_types = self._token_types.copy()
        for token_id in self._ids_of_type(TokenType.USER_DEFINED):
            if self._tokens[token_id].startswith("<|") or self._tokens[token_id].endswith("|>"):
                self._token_types[token_id] = TokenType.CONTROL

    def _build_byte_level_bpe(self, pre_tokenizer: str) -> dict[str, Any]:
        if pre_tokenizer not in PRE_TOKENIZERS:
            raise LongstrideError(
                f"{self._file} has the pre-tokenizer {pre_tokenizer}, which is not supported; {_ADVICE}"
            )

        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in PRE_TOKENIZERS[pre_tokenizer]
        ]
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return {
            "normalizer": {"type": "NFC"} if self._get("normalizer.nfc") is True else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
            "model": {
                "merges": list(self._read_strings("merges")),
                "ignore_merges": pre_tokenizer in IGNORE_MERGES_PRE_TOKENIZERS,
            },
            "decoder": byte_level,
        }

    def _build_sentencepiece_bpe(self, merges: Sequence[str | tuple[str, str]]) -> dict[str, Any]:
        normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _METASPACE}]
        decoders: list[dict[str, Any]] = [
            {"type": "Replace", "pattern": {"String": _METASPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if self._get("add_space_prefix") is not False:
            normalizers.insert(0, {"type": "Prepend", "prepend": _METASPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "model": {"merges": merges, "byte_fallback": True},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _derive_merges(self, vocab: dict[str, int]) -> list[tuple[str, str]]:
        """In SentencePiece, any two tokens merge if they spell a third, the one with the highest score first."""
        scores = self._read_per_token("scores", default=0)
        merges = []
        for token_id in np.argsort(-scores, kind="stable"):
            token = self._tokens[token_id]
            if token not in vocab:
                continue
            for split in range(len(token) - 1, 0, -1):
                left = token[:split]
                right = token[split:]
                if left in vocab and right in vocab:
                    merges.append((left, right))
        return merges

    def _build_added_tokens(self) -> list[dict[str, Any]]:
        return [
            {
                "id": token_id,
                "content": self._tokens[token_id],
                "special": bool(self._token_types[token_id] != TokenType.USER_DEFINED),
                "single_word": False,
                "lstrip": False,
                "rstrip": False,
                "normalized": False,
            }
            for token_id in self._ids_of_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]

    def _build_post_processor(self, *, adds_bos_by_default: bool) -> dict[str, Any]:
        """Puts BOS and EOS around a text, if the file asks for them."""
        is_added = {
            "bos": self._get("add_bos_token", adds_bos_by_default) is True,
            "eos": self._get("add_eos_token") is True,
        }
        special_tokens = {}
        for name in ("bos", "eos"):
            token_id = self._special_token_id(name) if is_added[name] else None
            if token_id is not None:
                special_tokens[name] = {"id": name, "ids": [token_id], "tokens": [self._tokens[token_id]]}

        template = [{"Sequence": {"id": "A", "type_id": 0}}]
        if "bos" in special_tokens:
            template.insert(0, {"SpecialToken": {"id": "bos", "type_id": 0}})
        if "eos" in special_tokens:
            template.append({"SpecialToken": {"id": "eos", "type_id": 0}})
        return {"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": special_tokens}

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(_KEY_PREFIX + key, default)

    def _special_token_id(self, name: str) -> int | None:
        key = f"{_KEY_PREFIX}{name}_token_id"
        if key not in self._metadata or not self._tokens:
            return None
        settings = Settings({key: self._metadata[key], "vocab_size": len(self._tokens)}, self._file)
        return settings.get_token_id(key)

    def _ids_of_type(self, *token_types: TokenType) -> list[int]:
        has_type = np.isin(self._token_types, token_types)
        return [int(token_id) for token_id in np.flatnonzero(has_type)]

    def _read_strings(self, key: str) -> Iterator[str]:
        strings = self._get(key, ())
        if not isinstance(strings, StringArray | tuple):
            raise self._damage_error(key, "is no list of texts")
        return iter(strings)

    def _read_per_token(self, key: str, default: int) -> NDArray[Any]:
        numbers = self._get(key, np.full(len(self._tokens), default))
        if not isinstance(numbers, np.ndarray) or len(numbers) != len(self._tokens):
            raise self._damage_error(key, "does not fit its tokens")
        return numbers

    def _damage_error(self, key: str, problem: str) -> LongstrideError:
        return LongstrideError(f"{self._file} is damaged: {_KEY_PREFIX}{key} {problem}; {REDOWNLOAD_ADVICE}")
