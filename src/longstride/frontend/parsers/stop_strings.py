"""Finds stop strings in text that arrives in chunks."""

from collections.abc import Sequence


class StopStrings:
    """Passes one output's text on up to its first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str], *, include_match: bool = False) -> None:
        self._stops = stops
        self._include_match = include_match
        self._held_text = ""
        self.match: str | None = None  # the stop string that was found

    def add(self, text: str, *, may_stop: bool = True) -> str:
        """Returns the text that is now certain to be output.

        Unless `may_stop`, a stop string that ends in this chunk is passed over.
        """
        num_old_characters = len(self._held_text)
        text = self._held_text + text

        matches = self._find_matches(text, num_old_characters) if may_stop else []
        if matches:
            start, self.match = min(matches)
            self._held_text = ""
            end = start + len(self.match) if self._include_match else start
            return text[:end]

        partial_starts = [_partial_match_start(text, stop) for stop in self._stops]
        end = min(partial_starts, default=len(text))
        self._held_text = text[end:]
        return text[:end]

    def flush(self) -> str:
        """Returns the text that was held back. Call it once nothing can continue that text."""
        text = self._held_text
        self._held_text = ""
        return text

    def _find_matches(self, text: str, num_old_characters: int) -> list[tuple[int, str]]:
        """Returns each stop string that ends after the old characters, with where it starts."""
        matches = []
        for stop in self._stops:
            earliest_start = max(0, num_old_characters - len(stop) + 1)
            start = text.find(stop, earliest_start)
            if start >= 0:
                matches.append((start, stop))
        return matches


def _partial_match_start(text: str, stop: str) -> int:
    """Returns where the longest suffix of the text starts that is a prefix of `stop`."""
    start = text.find(stop[0])
    while start >= 0:
        if stop.startswith(text[start:]):
            return start
        start = text.find(stop[0], start + 1)
    return len(text)
