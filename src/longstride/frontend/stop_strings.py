"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], *, include_match: bool = False) -> None:
        self._stops = stops
        self._include_match = include_match
        self._held = ""
        self.match: str | None = None

    @property
    def found(self) -> bool:
        return self.match is not None

    def add(self, text: str, *, may_stop: bool = True) -> str:
        """The text that is now certain to be output. What may begin a stop string is held back.

        Unless `may_stop`, a stop string that ends in this text is passed over.
        """
        seen = len(self._held)
        text = self._held + text
        matches = []
        for stop in self._stops if may_stop else ():
            start = text.find(stop, max(0, seen - len(stop) + 1))
            if start >= 0:
                matches.append((start, stop))
        if matches:
            start, self.match = min(matches)
            self._held = ""
            return text[:start] + (self.match if self._include_match else "")
        end = min((_partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        """The text held back, once nothing can continue it."""
        text = self._held
        self._held = ""
        return text


def _partial_start(text: str, stop: str) -> int:
    """Where the longest end of the text that begins `stop` starts."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
