"""Text to token ids, and token ids to the bytes they stand for."""

import json
import re
from functools import cached_property
from typing import Any

import tokenizers

from longstride.checkpoint.source import ModelSource
from longstride.checkpoint.split_patterns import PRE_TOKENIZERS
from longstride.errors import LongstrideError, PromptTooLongError, RequestError
from longstride.frontend.escaping import ESCAPE, unescape
from longstride.frontend.parsers.parts import MARKERS

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and number the other bytes from U+0100.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
# For `str.translate`: each letter to its byte as Latin-1, and every other character to one that Latin-1 lacks.
_LATIN_1 = dict.fromkeys(range(256), 0x100) | {ord(letter): byte for letter, byte in _BYTE_OF.items()}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

MAX_TOKENS = 2**20  # in a text that is no prompt
_SLICE = 2**16
_CUT_TOKENS = 64  # more than a cut can add to a text's tokens


class Tokenizer:
    """A model's tokenizer.json. Without that file the vocabulary is empty: no id has text, and text is refused."""

    def __init__(self, source: ModelSource) -> None:
        self._model_name = source.name
        self._backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        self._bytes: dict[int, bytes] = {}
        self.named_tokens: dict[str, str] = {}  # bos_token, eos_token and so on, as chat templates know them
        self.special_tokens: set[str] = set()  # those that any of the tokenizer's files calls special
        if path := source.find("tokenizer.json"):
            stored = _with_the_models_split_pattern(source.read("tokenizer.json"), source)
            try:
                self._backend = tokenizers.Tokenizer.from_buffer(stored)
            except Exception as error:  # the library raises nothing narrower
                raise LongstrideError(f"{path} is not a tokenizer ({error}); fetch the file again") from None
            self._backend.no_truncation()
            self._backend.no_padding()
            self._configure(source)
        self._decoder = self._backend.decoder
        added = self._backend.get_added_tokens_decoder()
        self._special = {token: each.content for token, each in added.items() if each.special}
        self.added_tokens = {token: each.content for token, each in added.items()}
        self.special_tokens.intersection_update(self.added_tokens.values())
        self.special_tokens.update(self._special.values())

    def _configure(self, source: ModelSource) -> None:
        config = source.json("tokenizer_config.json")
        # Some checkpoints list added tokens here that tokenizer.json lacks.
        for _, added in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
            if self._backend.token_to_id(added["content"]) is None:
                self._backend.add_tokens([tokenizers.AddedToken(**added)])
            if added.get("special"):
                self.special_tokens.add(added["content"])
        if "eos_token" not in config:
            config = source.json("special_tokens_map.json") | config
        for name, value in config.items():
            spelling = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(spelling, str):
                self.named_tokens[name] = spelling
                self.special_tokens.add(spelling)
        for name in ("additional_special_tokens", "extra_special_tokens"):
            if isinstance(config.get(name), list):
                self.special_tokens.update(each for each in config[name] if isinstance(each, str))

    @property
    def stop_tokens(self) -> list[int]:
        """The token that ends a turn, which a model's config does not always name."""
        token = self._backend.token_to_id(self.named_tokens.get("eos_token", ""))
        return [] if token is None else [token]

    def require_vocabulary(self, purpose: str) -> None:
        if not self._backend.get_vocab_size(with_added_tokens=False):
            raise RequestError(
                f"{self._model_name} has no tokenizer.json, which {purpose} needs; add the file or use token ids alone"
            )

    def encode(self, text: str, *, add_special_tokens: bool = True, context: int | None = None) -> list[int]:
        """Encodes a text in which every added token's spelling stands for that token."""
        self._check_length(text, context)
        return _token_ids(self._backend, text, add_special_tokens)

    def encode_escaped(self, prompt: str, context: int | None = None) -> list[int]:
        """Encodes a rendered chat, in which escaped tokens are text. It adds no BOS: a template writes its own."""
        if ESCAPE not in prompt:
            return self.encode(prompt, add_special_tokens=False, context=context)
        self._check_length(unescape(prompt), context)
        token_ids = _token_ids(self._unescaping_backend, prompt, False)
        if not self._merged_tokens or self._merged_tokens.isdisjoint(token_ids):
            return token_ids
        encoding = self._unescaping_backend.encode_batch([prompt], add_special_tokens=False)[0]
        token_ids = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._merged_tokens and ESCAPE in prompt[start:end]:
                for character in self.added_tokens[token]:
                    token_ids += [piece.id for piece in self._backend.model.tokenize(character)]
            else:
                token_ids.append(token)
        return token_ids

    @cached_property
    def _unescaping_backend(self) -> Any:
        """A tokenizer that finds added tokens first, and then removes the escapes. It shares the vocabulary."""
        backend = tokenizers.Tokenizer(self._backend.model)
        steps = [tokenizers.normalizers.Replace(ESCAPE, "")]
        if self._backend.normalizer is not None:
            steps.append(self._backend.normalizer)
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
        backend.pre_tokenizer = self._backend.pre_tokenizer
        # Added in the same order, they get the same ids.
        added = sorted(self._backend.get_added_tokens_decoder().items())
        backend.add_tokens([_unnormalized(token) for _, token in added])
        return backend

    @cached_property
    def _merged_tokens(self) -> set[int]:
        """The added tokens that the vocabulary's merges also build from text, as SentencePiece's can."""
        merged = set()
        for token, spelling in self.added_tokens.items():
            text = f"\n{spelling[0]}{ESCAPE}{spelling[1:]}"
            if token in self._unescaping_backend.encode(text, add_special_tokens=False).ids:
                merged.add(token)
        return merged

    def _check_length(self, text: str, context: int | None) -> None:
        """The library takes a hundred bytes a character, so a text that may be far too long is first counted."""
        self.require_vocabulary("text")
        limit, count = context or MAX_TOKENS, 0
        for start in range(0, len(text), _SLICE) if len(text) > min(8 * limit, 2**21) else ():
            count += len(_token_ids(self._backend, text[start : start + _SLICE], False)) - _CUT_TOKENS
            if count > limit:
                if context:
                    raise PromptTooLongError.of(f"over {count}", context)
                raise RequestError(f"the text has more than {MAX_TOKENS} tokens; split it")

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """The ids with the BOS or other tokens that `add_special_tokens` puts around a text."""
        probe = self._backend.encode("a")
        text = [index for index, special in enumerate(probe.special_tokens_mask) if not special]
        return [*probe.ids[: text[0]], *token_ids, *probe.ids[text[-1] + 1 :]]

    @property
    def strips_first_space(self) -> bool:
        """Whether a decoded text loses the space that its first token starts with, as under SentencePiece."""
        return self._decoder is None or self._decoder.decode(["\u2581a"]) == "a"

    def is_special(self, token: int) -> bool:
        return token in self._special

    def text(self, token: int, *, markers: bool = False) -> bytes:
        """What a token adds to an answer: nothing if it is special, unless it is a marker and those are wanted."""
        hidden = token in self._special and not (markers and self._special[token] in MARKERS)
        return b"" if hidden else self.token_bytes(token)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, which may be part of a character. Ids past the vocabulary add nothing."""
        if token not in self._bytes:
            spelling = self._backend.id_to_token(token)
            self._bytes[token] = b"" if spelling is None else _spelled_bytes(spelling, self._decoder)
        return self._bytes[token]

    def token_label(self, token: int) -> str:
        """A name for a token in lists of log-probabilities: its text, where it has a whole one."""
        data = self.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _token_ids(backend: Any, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("the prompt holds a lone surrogate; send valid Unicode") from None
    # Only the batch calls release the GIL.
    token_ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return token_ids


def _unnormalized(token: Any) -> Any:
    return tokenizers.AddedToken(
        token.content, single_word=token.single_word, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
    )


def _with_the_models_split_pattern(stored: bytes, source: ModelSource) -> bytes:
    """Mends a Qwen3.5 tokenizer.json that was saved again with Qwen2's pattern, which cuts words at combining marks."""
    wrong = json.dumps(PRE_TOKENIZERS["qwen2"][0]).encode()
    right = json.dumps(PRE_TOKENIZERS["qwen35"][0]).encode()
    return stored.replace(wrong, right) if wrong in stored and _is_qwen3_5(source) else stored


def _is_qwen3_5(source: ModelSource) -> bool:
    """Whether transformers takes its Qwen3.5 tokenizer, which has its own pattern, for these files."""
    try:
        model_type = source.json("config.json").get("model_type")
    except LongstrideError:  # a GGUF file may hold a vocabulary and no model
        return False
    if model_type in ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"):
        return True
    if stated := source.json("tokenizer_config.json").get("tokenizer_class"):
        return str(stated).startswith("Qwen3_5Tokenizer")
    return model_type == "qwen3_5_text"


def _spelled_bytes(spelling: str, decoder: Any) -> bytes:
    if isinstance(decoder, tokenizers.decoders.ByteLevel):  # far quicker than asking the decoder
        try:
            return spelling.translate(_LATIN_1).encode("latin-1")
        except UnicodeEncodeError:
            return spelling.encode()
    # SentencePiece decoders drop the space that starts a text, so the token is decoded behind another.
    text: str = decoder.decode(["a", spelling])[1:] if decoder else " " + spelling
    if "\ufffd" in text:
        if fallback := _FALLBACK_BYTE.fullmatch(spelling):
            return bytes.fromhex(fallback[1])
        if all(letter in _BYTE_OF for letter in spelling):
            return bytes(_BYTE_OF[letter] for letter in spelling)
    return text.encode()
