"""Token ids to text, one at a time."""

import codecs

from longstride.text.tokenizer import Tokenizer


class Detokenizer:
    """Continues a prompt's text, so a first leading space is kept. Special tokens have no text, unless `markers`."""

    def __init__(self, tokenizer: Tokenizer, *, markers: bool = False) -> None:
        self._tokenizer = tokenizer
        self._markers = markers
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        return self._utf8.decode(self._tokenizer.text(token, markers=self._markers))

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._utf8.decode(b"", final=True)
