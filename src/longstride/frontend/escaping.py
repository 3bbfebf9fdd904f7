"""Keeps the control tokens that a client types from becoming tokens of a chat prompt.

Before the template runs, `ESCAPE` is put inside each such token, so that the tokenizer does not recognise it. The
tokenizer then removes `ESCAPE`, and encodes the token's characters as any other text.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby
from typing import Any

# Digits pass unchanged through every filter of a template, and no client's text holds these by chance.
ESCAPE = str(10**19 + secrets.randbelow(10**19))
_NEVER = "(?!)"


class Escaper:
    """Escapes control tokens, and the pieces of them that a template could join into one.

    `literals` are the template's own texts. `separators` are those that it cuts out of the texts that it is given.
    """

    def __init__(self, tokens: Collection[str], literals: Iterable[str], separators: Iterable[str]) -> None:
        prefixes = {token[:end] for token in tokens for end in range(1, len(token))}
        self._token = re.compile(_any_of(tokens))
        self._first_characters = _first_character_patterns(tokens, prefixes, separators)
        longest = max(map(len, prefixes), default=0)
        endings = {literal[-size:] for literal in literals for size in range(1, longest + 1)}
        self._continuation = _continuation_pattern(tokens, prefixes & endings)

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
        plain = unescape(prompt)
        hides_a_token = len(self._token.findall(plain)) > len(self._token.findall(prompt))
        return prompt if hides_a_token else plain

    def _escape_text(self, text: str) -> str:
        for character, pattern in self._first_characters.items():
            if character in text:
                text = (character + ESCAPE).join(pattern.split(text))
        if self._continuation is None:
            return text
        indent = self._continuation.match(text)
        if indent is None:
            return text
        return text[: indent.end()] + ESCAPE + text[indent.end() :]


def unescape(text: str) -> str:
    return text.replace(ESCAPE, "")


def _first_character_patterns(
    tokens: Collection[str], prefixes: Collection[str], separators: Iterable[str]
) -> dict[str, re.Pattern[str]]:
    """Each matches its character where that starts a token, or a prefix to which the template may join other text."""
    edge = rf"\s*(?:\Z|{_any_of(separators)})"
    patterns = {}
    for first in sorted({prefix[0] for prefix in prefixes}):
        whole = _any_of(token[1:] for token in tokens if token[0] == first)
        begun = _any_of(prefix[1:] for prefix in prefixes if prefix[0] == first)
        patterns[first] = re.compile(f"{re.escape(first)}(?={whole}|{begun}{edge})")
    return patterns


def _continuation_pattern(tokens: Collection[str], openings: Collection[str]) -> re.Pattern[str] | None:
    """Matches the indent of a text that continues a token which the template opens, as in `'<' + key + '>'`."""
    rests = {token.removeprefix(opening) for opening in openings for token in tokens if token.startswith(opening)}
    if not rests:
        return None
    # A template closes a token with punctuation. Escaping parts of words too would hide keys such as "name" from it.
    middles = {rest[: mark.start()] for rest in rests for mark in re.finditer(r"\W", rest)}
    return re.compile(rf"\s*+(?={_any_of(rests - {''})}|{_any_of(middles - {''})}\s*\Z)")


def _any_of(words: Iterable[str]) -> str:
    """A regular expression in the shape of a trie, whose speed does not depend on the number of words."""
    ordered = sorted(set(words))
    branches: list[str] = []
    for first, group in groupby(filter(None, ordered), lambda word: word[0]):
        branches.append(re.escape(first) + _any_of(word[1:] for word in group))
    if "" in ordered:
        branches.append("")
    if len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(branches)})" if branches else _NEVER
