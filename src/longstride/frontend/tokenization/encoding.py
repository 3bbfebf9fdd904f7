"""Calls the tokenizers library to encode plain texts, and prompts with escaped control tokens."""

from typing import Any

import tokenizers

from longstride.errors import RequestError
from longstride.frontend.tokenization.escaping import ESCAPE


def encode_text(backend: Any, text: str, *, add_special_tokens: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("the prompt holds a lone surrogate; send valid Unicode") from None
    # Only the batch calls release the GIL.
    [encoding] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    token_ids: list[int] = encoding.ids
    return token_ids


class EscapedPromptEncoder:
    """Encodes a prompt so that each added token with `ESCAPE` inside it gets the ids of ordinary text."""

    def __init__(self, backend: Any) -> None:
        self._backend = _unescaping_copy(backend)

        # The added tokens that BPE merges also build from ordinary text, as SentencePiece's can.
        self._mergeable_tokens: dict[int, str] = {}
        for token, added in backend.get_added_tokens_decoder().items():
            spelling = added.content
            escaped = f"\n{spelling[0]}{ESCAPE}{spelling[1:]}"
            if token in self._backend.encode(escaped, add_special_tokens=False).ids:
                self._mergeable_tokens[token] = spelling

    def encode(self, prompt: str) -> list[int]:
        token_ids = encode_text(self._backend, prompt)
        if self._mergeable_tokens and not self._mergeable_tokens.keys().isdisjoint(token_ids):
            return self._encode_undoing_merges(prompt)
        return token_ids

    def _encode_undoing_merges(self, prompt: str) -> list[int]:
        """Spells out, a character at a time, each escaped token that the merges have built again."""
        [encoding] = self._backend.encode_batch([prompt], add_special_tokens=False)
        token_ids = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._mergeable_tokens and ESCAPE in prompt[start:end]:
                for character in self._mergeable_tokens[token]:
                    token_ids += [piece.id for piece in self._backend.model.tokenize(character)]
            else:
                token_ids.append(token)
        return token_ids


def _unescaping_copy(backend: Any) -> Any:
    """Returns a tokenizer that finds added tokens first, and then removes the escapes. It shares the vocabulary."""
    copy = tokenizers.Tokenizer(backend.model)
    normalizers = [tokenizers.normalizers.Replace(ESCAPE, "")]
    if backend.normalizer is not None:
        normalizers.append(backend.normalizer)
    copy.normalizer = tokenizers.normalizers.Sequence(normalizers)
    copy.pre_tokenizer = backend.pre_tokenizer

    # Added in the same order, they get the same ids.
    added_tokens = backend.get_added_tokens_decoder()
    copy.add_tokens([_matched_before_normalizing(added_tokens[token]) for token in sorted(added_tokens)])
    return copy


def _matched_before_normalizing(token: Any) -> Any:
    return tokenizers.AddedToken(
        token.content,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=False,
    )
