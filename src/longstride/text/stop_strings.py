"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.match: str | None = None

    @property
    def found(self) -> bool:
        return self.match is not None

    def add(self, text: str, *, last: bool = False) -> str:
        """The text that is now certain to lie before any stop string. What may begin one is held back."""
        text = self._held + text
        if starts := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.match = min(starts)
            return text[:start]
        end = len(text) if last else min((_partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[end:]
        return text[:end]


def _partial_start(text: str, stop: str) -> int:
    """Where the longest end of the text that begins `stop` starts."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
