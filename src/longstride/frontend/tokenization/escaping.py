"""Keeps the control tokens that a client types from becoming tokens of a chat prompt.

Before the template runs, `ESCAPE` is put inside each such token, so that the tokenizer does not recognize it. The
tokenizer then removes `ESCAPE`, and encodes the token's characters as any other text.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby
from typing import Any

# Digits pass unchanged through every filter of a template, and no client's text holds these by chance.
ESCAPE = str(10**19 + secrets.randbelow(10**19))

_MATCHES_NOTHING = "(?!)"


class Escaper:
    """Escapes control tokens, and the pieces of them that a template could join into one.

    `literals` are the template's own texts. `separators` are those that it cuts out of the texts that it is given.
    """

    def __init__(self, tokens: Collection[str], literals: Iterable[str], separators: Iterable[str]) -> None:
        prefixes = _proper_prefixes(tokens)
        self._token_pattern = re.compile(_any_of(tokens))
        self._first_character_patterns = _first_character_patterns(tokens, prefixes, separators)

        openings = _prefixes_that_end_literals(prefixes, literals)
        self._continuation_pattern = _continuation_pattern(tokens, openings)

    def escape(self, value: Any) -> Any:
        """Returns a copy of a JSON value in which every string is escaped, keys included."""
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def keep_needed_escapes(self, prompt: str) -> str:
        """Unescapes a prompt in which no escaped piece became a whole token, so that it is encoded as usual."""
        if ESCAPE not in prompt:
            return prompt
        unescaped = unescape(prompt)
        hides_a_token = self._count_tokens(unescaped) > self._count_tokens(prompt)
        return prompt if hides_a_token else unescaped

    def _count_tokens(self, text: str) -> int:
        return len(self._token_pattern.findall(text))

    def _escape_text(self, text: str) -> str:
        for character, pattern in self._first_character_patterns.items():
            if character in text:
                text = (character + ESCAPE).join(pattern.split(text))

        if self._continuation_pattern is None:
            return text
        indent = self._continuation_pattern.match(text)
        if indent is None:
            return text
        return text[: indent.end()] + ESCAPE + text[indent.end() :]


def unescape(text: str) -> str:
    return text.replace(ESCAPE, "")


def _proper_prefixes(tokens: Iterable[str]) -> set[str]:
    prefixes = set()
    for token in tokens:
        for end in range(1, len(token)):
            prefixes.add(token[:end])
    return prefixes


def _prefixes_that_end_literals(prefixes: set[str], literals: Iterable[str]) -> set[str]:
    max_length = max(map(len, prefixes), default=0)
    suffixes = set()
    for literal in literals:
        for length in range(1, max_length + 1):
            suffixes.add(literal[-length:])
    return prefixes & suffixes


def _first_character_patterns(
    tokens: Collection[str], prefixes: Collection[str], separators: Iterable[str]
) -> dict[str, re.Pattern[str]]:
    """Returns a pattern for each character that starts a token.

    It matches that character before the rest of a token, or of a prefix to which the template may join other text.
    """
    joint = rf"\s*(?:\Z|{_any_of(separators)})"
    first_characters = {prefix[0] for prefix in prefixes}

    patterns = {}
    for first in sorted(first_characters):
        rest_of_token = _any_of(_rests_after(first, tokens))
        rest_of_prefix = _any_of(_rests_after(first, prefixes))
        patterns[first] = re.compile(f"{re.escape(first)}(?={rest_of_token}|{rest_of_prefix}{joint})")
    return patterns


def _continuation_pattern(tokens: Collection[str], openings: Collection[str]) -> re.Pattern[str] | None:
    """Matches the indent of a text that continues a token which the template opens, as in `'<' + key + '>'`."""
    rests: set[str] = set()
    for opening in openings:
        rests |= _rests_after(opening, tokens)
    if not rests:
        return None

    # A template closes a token with punctuation. Escaping parts of words too would hide keys such as "name" from it.
    middles = set()
    for rest in rests:
        for punctuation in re.finditer(r"\W", rest):
            middles.add(rest[: punctuation.start()])

    rests.discard("")
    middles.discard("")
    return re.compile(rf"\s*+(?={_any_of(rests)}|{_any_of(middles)}\s*\Z)")


def _rests_after(prefix: str, words: Iterable[str]) -> set[str]:
    """Returns what follows the prefix in each word that has it."""
    return {word.removeprefix(prefix) for word in words if word.startswith(prefix)}


def _any_of(words: Iterable[str]) -> str:
    """Returns a regular expression in the shape of a trie, whose speed does not depend on the number of words."""
    unique_words = set(words)
    nonempty_words = sorted(unique_words - {""})

    branches: list[str] = []
    for first, group in groupby(nonempty_words, lambda word: word[0]):
        rests = [word[1:] for word in group]
        branches.append(re.escape(first) + _any_of(rests))
    if "" in unique_words:
        branches.append("")

    if not branches:
        return _MATCHES_NOTHING
    if len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(branches)})"
