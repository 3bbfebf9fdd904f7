"""Incremental detokenization: turns token ids into text, one at a time."""

import codecs

from longstride.frontend.tokenization.tokenizer import Tokenizer


class Detokenizer:
    """Decodes one output's tokens, and holds back the bytes of a character until it is whole.

    Under `skip_special_tokens` special tokens have no text, except the parsers' markers if those are kept. The output
    continues the prompt's text, unless it `starts_text`. A SentencePiece vocabulary then drops its first space.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        keep_markers: bool = False,
        skip_special_tokens: bool = True,
        starts_text: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._keep_markers = keep_markers
        self._skip_special_tokens = skip_special_tokens
        self._strips_next_space = starts_text and tokenizer.strips_first_space
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        """Returns the characters that this token completes."""
        if self._skip_special_tokens:
            data = self._tokenizer.output_bytes(token, keep_markers=self._keep_markers)
        else:
            data = self._tokenizer.token_bytes(token)

        if self._strips_next_space and data:
            self._strips_next_space = False
            data = data.removeprefix(b" ")
        return self._utf8_decoder.decode(data)

    def flush(self) -> str:
        """Returns U+FFFD if the tokens ended inside a character, and else nothing."""
        return self._utf8_decoder.decode(b"", final=True)
