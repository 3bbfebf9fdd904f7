"""Token ids to text, one at a time."""

import codecs

from longstride.frontend.tokenizer import Tokenizer


class Detokenizer:
    """Special tokens have no text while `skip_special_tokens`, except for the parsers' `markers` if those are wanted.

    It continues a prompt's text, unless it `starts_text`. A SentencePiece vocabulary then drops a first space.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        markers: bool = False,
        skip_special_tokens: bool = True,
        starts_text: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._markers = markers
        self._skip_special_tokens = skip_special_tokens
        self._strip_space = starts_text and tokenizer.strips_first_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        if self._skip_special_tokens:
            data = self._tokenizer.text(token, markers=self._markers)
        else:
            data = self._tokenizer.token_bytes(token)
        if self._strip_space and data:
            self._strip_space = False
            data = data.removeprefix(b" ")
        return self._utf8.decode(data)

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._utf8.decode(b"", final=True)
