"""Translates llama.cpp's GBNF grammars to llguidance's Lark.

llguidance's own converter makes lexemes of a grammar's parts. Its lexer is greedy and GBNF has none, so `num "1"` can
then never match. Here a grammar without recursion is one lexeme, and in any other each character is a lexeme.
"""

import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NoReturn

from longstride.errors import RequestError
from longstride.frontend.grammar.lark import LarkBuilder

MAX_DEPTH = 24
MAX_REPETITION_BOUND = 100_000
MAX_REPETITIONS = 4096  # the time to compile can grow with the square of their number

_LEXEME = re.compile(
    r"""(?P<skip>(?:\s|\#[^\r\n]*)+)
    | (?P<head>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<string>(?:[^"\\]|\\.)*)"
    | \[(?P<set>(?:[^]\\]|\\.)*)]
    | \{(?P<bounds>\s*[0-9]{1,9}\s*(?:,\s*(?:[0-9]{1,9}\s*)?)?)}
    | (?P<operator>[()|*+?.])""",
    re.VERBOSE | re.DOTALL,
)
# What is wrong if no lexeme matches, by the character at that place.
_LEXER_ERRORS = {
    '"': "a string is not closed",
    "[": "a character set is not closed",
    "{": "a repetition must look like {2}, {2,} or {2,5}",
    "<": "references to tokens are not supported",
}

_CHARACTER_PATTERN = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_CHARACTER = re.compile(_CHARACTER_PATTERN, re.DOTALL)
_CHARACTER_RANGE = re.compile(f"({_CHARACTER_PATTERN})(?:-({_CHARACTER_PATTERN}))?", re.DOTALL)
_LETTER_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_MAX_CODE_POINT = 0x10FFFF
_SURROGATES = range(0xD800, 0xE000)

_ANY_CHARACTER = "/(?s:.)/"
_EMPTY = '""'
_NAME_PREFIX = "@"  # stands for the prefix of a rule's name until that is known; a literal "@" is written as an escape


def add_gbnf(lark: LarkBuilder, grammar: str) -> str:
    """Defines the rules of a GBNF grammar, and returns the name of its rule `root`."""
    parser = _Parser(grammar.removeprefix("\ufeff"))
    parser.parse()

    # A name in upper case defines a terminal, which cannot be recursive.
    prefix = "gbnf_" if _has_cycle(parser.references) else "GBNF_"
    for name, body in parser.bodies.items():
        lark.define(f"{prefix}{parser.rule_number(name)}", body.replace(_NAME_PREFIX, prefix))
    return f"{prefix}{parser.rule_number('root')}"


def _has_cycle(references: Mapping[str, set[str]]) -> bool:
    try:
        TopologicalSorter(references).prepare()
    except CycleError:
        return True
    return False


class _Lexer:
    """Holds the current lexeme of a GBNF grammar. Its kind is the name of a group in `_LEXEME`, or "end"."""

    def __init__(self, text: str) -> None:
        self.kind = ""
        self.value = ""
        self._text = text
        self._start = 0
        self._end = 0

    def advance(self) -> None:
        """Moves to the next lexeme, past whitespace and comments."""
        self.kind = "skip"
        while self.kind == "skip":
            self._start = self._end
            if self._start == len(self._text):
                self.kind = "end"
                return
            lexeme = _LEXEME.match(self._text, self._start)
            if lexeme is None:
                self.fail(_LEXER_ERRORS.get(self._text[self._start], "this is not GBNF"))
            self.kind = str(lexeme.lastgroup)
            self.value = lexeme[self.kind]
            self._end = lexeme.end()

    def is_operator(self, *operators: str) -> bool:
        return self.kind == "operator" and self.value in operators

    def fail(self, cause: str) -> NoReturn:
        line_number = self._text.count("\n", 0, self._start) + 1
        excerpt = self._text[self._start : self._start + 20]
        place = ascii(excerpt) if excerpt else "its end"
        raise RequestError(f"the GBNF grammar has an error in line {line_number}, at {place} ({cause}); mend it")


class _Parser:
    """Writes the body of each GBNF rule in Lark, by recursive descent. Rules are referred to by number."""

    def __init__(self, text: str) -> None:
        self.bodies: dict[str, str] = {}
        self.references: dict[str, set[str]] = {}  # the rules that each rule refers to
        self._lexer = _Lexer(text)
        self._rule_numbers: dict[str, int] = {}
        self._num_repetitions = 0

    def rule_number(self, name: str) -> int:
        return self._rule_numbers.setdefault(name, len(self._rule_numbers))

    def parse(self) -> None:
        self._lexer.advance()
        while self._lexer.kind != "end":
            self._parse_rule()
        for name in ("root", *self._rule_numbers):
            if name not in self.bodies:
                raise RequestError(f"the GBNF grammar has no rule named {name[:100]}; define it")

    def _parse_rule(self) -> None:
        lexer = self._lexer
        if lexer.kind != "head":
            lexer.fail("expected a rule such as `root ::= ...`")
        name = lexer.value
        if name in self.bodies:
            lexer.fail(f"the rule {name} is defined twice")

        lexer.advance()
        self.references[name] = set()
        self.bodies[name] = self._parse_alternatives(name, depth=0)

    def _parse_alternatives(self, rule: str, depth: int) -> str:
        lexer = self._lexer
        if depth > MAX_DEPTH:
            lexer.fail(f"groups are nested more than {MAX_DEPTH} deep")

        sequences = [self._parse_sequence(rule, depth)]
        while lexer.is_operator("|"):
            lexer.advance()
            sequences.append(self._parse_sequence(rule, depth))
        return " | ".join(sequences)

    def _parse_sequence(self, rule: str, depth: int) -> str:
        lexer = self._lexer
        items = []
        while lexer.kind not in ("head", "end") and not lexer.is_operator("|", ")"):
            item = self._parse_atom(rule, depth)
            lexer.advance()
            while lexer.kind == "bounds" or lexer.is_operator("*", "+", "?"):
                item = self._repeat(item)
                lexer.advance()
            items.append(item)
        return " ".join(items) or _EMPTY

    def _parse_atom(self, rule: str, depth: int) -> str:
        """Leaves the lexer on the atom's last lexeme."""
        lexer = self._lexer
        if lexer.kind == "name":
            self.references[rule].add(lexer.value)
            return f"{_NAME_PREFIX}{self.rule_number(lexer.value)}"
        if lexer.kind == "string":
            return self._translate_string(lexer.value)
        if lexer.kind == "set":
            return self._translate_set(lexer.value)
        if lexer.is_operator("."):
            return _ANY_CHARACTER
        if not lexer.is_operator("("):
            lexer.fail("there is nothing to repeat")

        lexer.advance()
        group = self._parse_alternatives(rule, depth + 1)
        if not lexer.is_operator(")"):
            lexer.fail("expected `)`")
        return f"({group})"

    def _repeat(self, item: str) -> str:
        """Applies the current lexeme, which is a repetition, to the item."""
        lexer = self._lexer
        self._num_repetitions += 1
        if self._num_repetitions > MAX_REPETITIONS:
            lexer.fail(f"it has more than {MAX_REPETITIONS} repetitions")
        if item.endswith(("*", "+", "?", "}")):
            item = f"({item})"
        if lexer.kind == "operator":
            return item + lexer.value

        bounds_text = "".join(lexer.value.split())
        bounds = [int(bound) for bound in bounds_text.split(",") if bound]
        if bounds != sorted(bounds) or bounds[-1] > MAX_REPETITION_BOUND:
            lexer.fail(f"a repetition's bounds must be in order, and at most {MAX_REPETITION_BOUND}")
        if bounds[-1] == 0:
            is_unbounded = bounds_text.endswith(",")
            return f"{item}*" if is_unbounded else _EMPTY
        return f"{item}{{{bounds_text}}}"

    def _translate_string(self, text: str) -> str:
        characters = [f"/{self._escape(character)}/" for character in _CHARACTER.findall(text)]
        if not characters:
            return _EMPTY
        return f"({' '.join(characters)})"

    def _translate_set(self, text: str) -> str:
        negation = "^" if text.startswith("^") else ""
        ranges = []
        for first, last in _CHARACTER_RANGE.findall(text.removeprefix("^")):
            last = last or first
            if self._code_point(last) < self._code_point(first):
                self._lexer.fail(f"the range {first}-{last} runs backwards")
            ranges.append(f"{self._escape(first)}-{self._escape(last)}")

        if ranges:
            return f"/[{negation}{''.join(ranges)}]/"
        if not negation:
            self._lexer.fail("a character set is empty")
        return _ANY_CHARACTER

    def _escape(self, character: str) -> str:
        return f"\\x{{{self._code_point(character):x}}}"

    def _code_point(self, character: str) -> int:
        """Decodes one character of GBNF, which is itself, a backslash and a character, or a hexadecimal escape."""
        if len(character) == 1:
            code_point = ord(character)
        elif len(character) == 2:
            escaped = character[1]
            if escaped.isalnum() and escaped not in _LETTER_ESCAPES:
                self._lexer.fail(f"{character} is not an escape of GBNF")
            code_point = ord(_LETTER_ESCAPES.get(escaped, escaped))
        else:
            code_point = int(character[2:], 16)

        if code_point > _MAX_CODE_POINT or code_point in _SURROGATES:
            self._lexer.fail(f"U+{code_point:X} is not a character")
        return code_point
