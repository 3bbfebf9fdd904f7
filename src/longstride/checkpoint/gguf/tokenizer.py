"""The files about tokens that a GGUF file's settings stand for."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import TokenType

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.gguf.header import AGAIN, Strings
from longstride.checkpoint.split_patterns import PRE_TOKENIZERS, WHOLE_WORDS
from longstride.errors import LongstrideError

_ADVICE = "give the model that it was made from with --tokenizer-path"
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# The converter keeps one of a model's stop tokens, so the others are known by their spelling.
_ENDS = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "</s>"}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class Vocabulary:
    def __init__(self, settings: dict[str, Any], file: str) -> None:
        self._all, self._file = settings, file
        self._own = {key.removeprefix("tokenizer.ggml."): value for key, value in settings.items()}
        self._tokens = list(self._strings("tokens"))
        self._types = self._numbers("token_type", TokenType.NORMAL)

    def generation_config(self) -> dict[str, Any]:
        ends = {self._id(name) for name in ("eos", "eot", "eom")}
        ends |= {token for token in self._of_type(TokenType.CONTROL) if self._tokens[token] in _ENDS}
        stated = {name: self._all.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
        return {"eos_token_id": sorted(end for end in ends if end is not None)} | stated

    def tokenizer_config(self) -> dict[str, Any]:
        named = {name: self._tokens[token] for name, key in _NAMED.items() if (token := self._id(key)) is not None}
        template = self._all.get("tokenizer.chat_template")
        return named | {"chat_template": template if isinstance(template, str) else None}

    def tokenizer(self) -> dict[str, Any]:
        """Tokens that only pad the table are left out."""
        kind, pre = str(self._own.get("model")), str(self._own.get("pre", "default"))
        if kind not in ("gpt2", "llama"):
            raise LongstrideError(f"{self._file} has a tokenizer of the kind {kind}, which is not supported; {_ADVICE}")
        if kind == "gpt2" and pre not in PRE_TOKENIZERS:
            raise LongstrideError(f"{self._file} has the pre-tokenizer {pre}, which is not supported; {_ADVICE}")
        unused = set(self._of_type(TokenType.UNUSED))
        vocabulary = {text: token for token, text in enumerate(self._tokens) if token not in unused}
        parts = self._byte_level(pre) if kind == "gpt2" else self._sentence_piece(vocabulary)
        plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": token, "content": self._tokens[token], "special": bool(self._types[token] != TokenType.USER_DEFINED)}
            | plain
            for token in self._of_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
        return parts | {
            "version": "1.0",
            "added_tokens": added,
            "model": parts["model"] | {"type": "BPE", "vocab": vocabulary},
            "post_processor": self._ends(kind == "llama" or pre in WHOLE_WORDS),
        }

    def _byte_level(self, pre: str) -> dict[str, Any]:
        letters = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        cuts = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in PRE_TOKENIZERS[pre]
        ]
        return {
            "normalizer": {"type": "NFC"} if self._own.get("normalizer.nfc") is True else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, letters]},
            "model": {"merges": list(self._strings("merges")), "ignore_merges": pre in WHOLE_WORDS},
            "decoder": letters,
        }

    def _sentence_piece(self, vocabulary: dict[str, int]) -> dict[str, Any]:
        """Any two tokens merge if together they spell a third, the one with the highest score first."""
        best_first = (self._tokens[token] for token in np.argsort(-self._numbers("scores", 0), kind="stable"))
        merges = [
            (text[:cut], text[cut:])
            for text in best_first
            for cut in range(len(text) - 1, 0, -1)
            if text[:cut] in vocabulary and text[cut:] in vocabulary and text in vocabulary
        ]
        prefix = [{"type": "Prepend", "prepend": "▁"}] if self._own.get("add_space_prefix") is not False else []
        spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        back = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
        return {
            "normalizer": {"type": "Sequence", "normalizers": [*prefix, spaces]},
            "model": {"merges": merges, "byte_fallback": True},
            "decoder": {"type": "Sequence", "decoders": [back, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        }

    def _ends(self, usually_begins: bool) -> dict[str, Any]:
        """Puts BOS and EOS around a text, if the file asks for them."""
        wanted = {"bos": self._own.get("add_bos_token", usually_begins), "eos": self._own.get("add_eos_token")}
        ids = {name: token for name in wanted if wanted[name] is True and (token := self._id(name)) is not None}
        begin, end = ([{"SpecialToken": {"id": name, "type_id": 0}}] * (name in ids) for name in wanted)
        text = [*begin, {"Sequence": {"id": "A", "type_id": 0}}, *end]
        tokens = {name: {"id": name, "ids": [token], "tokens": [self._tokens[token]]} for name, token in ids.items()}
        return {"type": "TemplateProcessing", "single": text, "pair": text, "special_tokens": tokens}

    def _id(self, name: str) -> int | None:
        key = f"tokenizer.ggml.{name}_token_id"
        if key not in self._all or not self._tokens:
            return None
        return ModelConfig({key: self._all[key], "vocab_size": len(self._tokens)}, self._file).token(key)

    def _of_type(self, *types: TokenType) -> list[int]:
        return [int(token) for token in np.flatnonzero(np.isin(self._types, types))]

    def _strings(self, key: str) -> Iterator[str]:
        if not isinstance(strings := self._own.get(key, ()), Strings | tuple):
            raise LongstrideError(f"{self._file} is damaged: tokenizer.ggml.{key} is no list of texts; {AGAIN}")
        return iter(strings)

    def _numbers(self, key: str, default: int) -> np.ndarray[Any, Any]:
        numbers = self._own.get(key, np.full(len(self._tokens), default))
        if not isinstance(numbers, np.ndarray) or len(numbers) != len(self._tokens):
            raise LongstrideError(f"{self._file} is damaged: tokenizer.ggml.{key} does not fit its tokens; {AGAIN}")
        return numbers
