"""Emits reasoning or content, less the whitespace that only sets a marker off."""

from longstride.frontend.parsers.parts import Emit, PartKind
from longstride.frontend.tokenization.markers import WHITESPACE


class TextWriter:
    """Holds back the whitespace at the end of a text, since a marker may follow it."""

    def __init__(self, kind: PartKind, emit: Emit, *, holds_whitespace: bool = True) -> None:
        self._kind = kind
        self._emit = emit
        self._held_characters = WHITESPACE if holds_whitespace else ""
        self._held: list[str] = []

    def write(self, text: str) -> None:
        stripped = text.rstrip(self._held_characters)
        if stripped:
            self._held.append(stripped)
            self.flush()
        self._held.append(text[len(stripped) :])

    def flush(self) -> None:
        """Emits the held whitespace, after which no marker came."""
        self._emit(self._kind, "".join(self._held))
        self._held = []

    def drop_whitespace(self) -> None:
        self._held = []
