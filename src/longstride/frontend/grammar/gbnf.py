"""Translates llama.cpp's GBNF grammars to llguidance's Lark.

llguidance's own converter makes lexemes of a grammar's parts. Its lexer is greedy and GBNF has none, so `num "1"` can
then never match. Here a grammar without recursion is one lexeme, and in any other each character is a lexeme.
"""

import re
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import NoReturn

from longstride.errors import RequestError
from longstride.frontend.lark import Lark

MAX_DEPTH = 24
MAX_REPEATS = 100_000
MAX_REPETITIONS = 4096  # the time to compile can grow with the square of their number

_TOKEN = re.compile(
    r"""(?P<skip>(?:\s|\#[^\r\n]*)+)
    | (?P<head>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<string>(?:[^"\\]|\\.)*)"
    | \[(?P<set>(?:[^]\\]|\\.)*)]
    | \{(?P<count>\s*[0-9]{1,9}\s*(?:,\s*(?:[0-9]{1,9}\s*)?)?)}
    | (?P<sign>[()|*+?.])""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_CHARACTERS = re.compile(_CHARACTER, re.DOTALL)
_RANGES = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_ANY_CHARACTER = "/(?s:.)/"
_UNREADABLE = {
    '"': "a string is not closed",
    "[": "a character set is not closed",
    "{": "a repetition must look like {2}, {2,} or {2,5}",
    "<": "references to tokens are not supported",
}


@dataclass(frozen=True)
class Gbnf:
    """A GBNF grammar, whose start is the rule `root`."""

    text: str

    def residual(self, lark: Lark) -> str:
        """Defines the rules in `lark`, and returns an expression for the whole grammar."""
        parser = _Parser(self.text.removeprefix("\ufeff"))
        parser.parse()
        try:
            TopologicalSorter(parser.references).prepare()
            prefix = "GBNF"
        except CycleError:
            prefix = "gbnf"
        for name, body in parser.bodies.items():
            lark.define(f"{prefix}_{parser.number(name)}", body.replace("@", f"{prefix}_"))
        return f"{prefix}_{parser.number('root')}"


class _Parser:
    """Writes each rule's body in Lark, with `@` and a number for each reference to a rule."""

    def __init__(self, text: str) -> None:
        self.bodies: dict[str, str] = {}
        self.references: dict[str, set[str]] = {}
        self._numbers: dict[str, int] = {}
        self._repetitions = 0
        self._text = text
        self._start = 0  # of the current token
        self._end = 0
        self._kind = ""
        self._value = ""

    def number(self, name: str) -> int:
        return self._numbers.setdefault(name, len(self._numbers))

    def parse(self) -> None:
        self._advance()
        while self._kind != "end":
            if self._kind != "head":
                self._fail("expected a rule such as `root ::= ...`")
            name = self._value
            if name in self.bodies:
                self._fail(f"the rule {name} is defined twice")
            self.references[name] = set()
            self._advance()
            self.bodies[name] = self._alternatives(self.references[name], depth=0)
        for name in ("root", *self._numbers):
            if name not in self.bodies:
                raise RequestError(f"the GBNF grammar has no rule named {name[:100]}; define it")

    def _alternatives(self, references: set[str], depth: int) -> str:
        if depth > MAX_DEPTH:
            self._fail(f"groups are nested more than {MAX_DEPTH} deep")
        sequences = [self._sequence(references, depth)]
        while self._is_sign("|"):
            self._advance()
            sequences.append(self._sequence(references, depth))
        return " | ".join(sequences)

    def _sequence(self, references: set[str], depth: int) -> str:
        items = []
        while self._kind not in ("head", "end") and not self._is_sign("|)"):
            item = self._atom(references, depth)
            self._advance()
            while self._kind == "count" or self._is_sign("*+?"):
                item = self._repeated(item)
                self._advance()
            items.append(item)
        return " ".join(items) or '""'

    def _atom(self, references: set[str], depth: int) -> str:
        if self._kind == "name":
            references.add(self._value)
            return f"@{self.number(self._value)}"
        if self._kind == "string":
            characters = [f"/{self._escaped(each)}/" for each in _CHARACTERS.findall(self._value)]
            return f"({' '.join(characters)})" if characters else '""'
        if self._kind == "set":
            return self._character_set()
        if self._is_sign("."):
            return _ANY_CHARACTER
        if not self._is_sign("("):
            self._fail("there is nothing to repeat")
        self._advance()
        group = self._alternatives(references, depth + 1)
        if not self._is_sign(")"):
            self._fail("expected `)`")
        return f"({group})"

    def _repeated(self, item: str) -> str:
        self._repetitions += 1
        if self._repetitions > MAX_REPETITIONS:
            self._fail(f"it has more than {MAX_REPETITIONS} repetitions")
        if item.endswith(("*", "+", "?", "}")):
            item = f"({item})"
        if self._kind == "sign":
            return item + self._value
        count = "".join(self._value.split())
        bounds = [int(bound) for bound in count.split(",") if bound]
        if bounds != sorted(bounds) or bounds[-1] > MAX_REPEATS:
            self._fail(f"a repetition's bounds must be in order, and at most {MAX_REPEATS}")
        if bounds[-1] == 0:
            return f"{item}*" if count.endswith(",") else '""'
        return f"{item}{{{count}}}"

    def _character_set(self) -> str:
        negation = "^" if self._value.startswith("^") else ""
        ranges = []
        for first, last in _RANGES.findall(self._value.removeprefix("^")):
            if last and self._code_point(last) < self._code_point(first):
                self._fail(f"the range {first}-{last} runs backwards")
            ranges.append(f"{self._escaped(first)}-{self._escaped(last or first)}")
        if ranges:
            return f"/[{negation}{''.join(ranges)}]/"
        if not negation:
            self._fail("a character set is empty")
        return _ANY_CHARACTER

    def _escaped(self, character: str) -> str:
        return f"\\x{{{self._code_point(character):x}}}"

    def _code_point(self, character: str) -> int:
        if len(character) > 2:
            code = int(character[2:], 16)
        elif character[1:].isalnum() and character[1:] not in _ESCAPES:
            self._fail(f"{character} is not an escape of GBNF")
        else:
            code = ord(_ESCAPES.get(character[1:], character[-1]))
        if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            self._fail(f"U+{code:X} is not a character")
        return code

    def _is_sign(self, signs: str) -> bool:
        return self._kind == "sign" and self._value in signs

    def _advance(self) -> None:
        self._kind = "skip"
        while self._kind == "skip":
            self._start = self._end
            if self._start == len(self._text):
                self._kind = "end"
                return
            token = _TOKEN.match(self._text, self._start)
            if token is None:
                self._fail(_UNREADABLE.get(self._text[self._start], "this is not GBNF"))
            self._kind = str(token.lastgroup)
            self._value = token[self._kind]
            self._end = token.end()

    def _fail(self, cause: str) -> NoReturn:
        line = self._text.count("\n", 0, self._start) + 1
        place = ascii(self._text[self._start : self._start + 20]) if self._start < len(self._text) else "its end"
        raise RequestError(f"the GBNF grammar has an error in line {line}, at {place} ({cause}); mend it")
