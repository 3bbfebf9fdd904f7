"""A tool call as JSON, {"name": "add", "arguments": {"x": 1}}, as Qwen3, Granite and Llama 3 write it."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from longstride.frontend import schemas
from longstride.frontend.lark import GAP, Lark, literal, regex
from longstride.frontend.parsers.bare_values import as_json
from longstride.frontend.parsers.parts import CALL, END_CALL, Emit, ToolCall
from longstride.frontend.parsers.scanner import Reading, Scanner, Sink
from longstride.frontend.schemas import Schema, is_leaf, parse_json
from longstride.frontend.tools import NAME, Tools

_ARGUMENT_KEYS = ("arguments", "parameters")
_IDLE_KEYS = {"type", "id", "index"}  # beside the name and the arguments
_TYPE = ('"type"', ":", '"function"', ",")
_CLOSERS = {"{": "}", "[": "]"}
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}


class CalledName(NamedTuple):
    name: str  # empty if the text is no call
    is_first: bool  # it came before the arguments


class JsonCalls:
    """Reads either key for the arguments, and asks for the model's own in grammars."""

    OPENING = "{"

    def __init__(self, arguments_key: str) -> None:
        self._arguments_key = arguments_key

    def read(self, scan: Scanner, tools: Tools, emit: Emit) -> Reading[bool]:
        start = scan.position
        name = yield from _read_head(scan)
        if name:
            emit("call", name)
            yield from _read_arguments(scan, tools.parameters(name), partial(emit, "arguments"))
            return True
        call = yield from _read_whole_call(scan, start)
        if call:
            emit("call", call.name)
            emit("arguments", call.arguments)
        return call is not None

    def read_name(self, scan: Scanner) -> Reading[CalledName]:
        """Reads as little as tells whether a call begins here, and of which tool."""
        yield from scan.spaces()
        start = scan.position
        name = yield from _read_head(scan)
        if name:
            return CalledName(name, is_first=True)
        if scan.position > start:
            keys = [f'"{key}"' for key in (*_ARGUMENT_KEYS, "function")]
            if (yield from scan.sees_any(keys)):
                call = yield from _read_whole_call(scan, start)
                name = call.name if call else ""
        return CalledName(name, is_first=False)

    def grammar(self, lark: Lark, name: str, parameters: Schema | None, strict: bool) -> str:
        # These are the lexemes of a JSON object, so that the lexer can follow a call and a JSON answer at once.
        head = ['"{"', literal('"name"'), "/: ?/", literal(f'"{name}"')]
        return " ".join([*head, self.grammar_after_name(lark, parameters, strict)])

    def grammar_after_name(self, lark: Lark, parameters: Schema | None, strict: bool) -> str:
        schema = parameters or {}
        arguments = lark.json({**schema, "type": "object"} if is_leaf(schema) else schema, strict=strict)
        return " ".join(["/, ?/", literal(f'"{self._arguments_key}"'), "/: ?/", arguments, '"}"', GAP])

    def head_pattern(self, names: Iterable[str], space: str) -> str:
        """A regular expression for a call of one of these tools, up to the end of its name."""
        choices = regex("|".join(map(re.escape, names)))
        return space.join([r"\{", f'({space.join(_TYPE)}{space})?"name"', ":", f'"({choices})"'])


def _read_head(scan: Scanner) -> Reading[str]:
    """Reads a call up to its arguments, if its name comes before them. Returns the name, or else nothing."""
    if not (yield from scan.take("{")):
        return ""
    yield from scan.spaces()
    if (yield from scan.sees(_TYPE[0])) and not (yield from scan.phrase(*_TYPE)):
        return ""
    if not (yield from scan.phrase('"name"', ":", '"')):
        return ""
    name = yield from scan.run(NAME)
    if not (yield from scan.phrase('"', ",")):
        return ""
    for key in _ARGUMENT_KEYS:
        if (yield from scan.phrase(f'"{key}"')):
            if not (yield from scan.phrase(":")):
                return ""
            yield from scan.spaces()
            return name if (yield from scan.sees("{")) else ""
    return ""


def _read_whole_call(scan: Scanner, start: int) -> Reading[ToolCall | None]:
    """Reads the object that began at `start`. With its keys in another order, it can be judged only when whole."""
    kept = scan.kept()
    scan.put_back(kept[len(kept) - (scan.position - start) :])
    texts: list[str] = []
    yield from scan.take("{")
    missing = yield from _read_members(scan, texts.append)
    if missing is None or not (yield from scan.take("}")) or (yield from _sees_more_members(scan)):
        return None
    with suppress(ValueError, RecursionError):
        return _as_call(parse_json("{" + "".join(texts) + "}"))
    return None


def _as_call(call: dict[str, Any]) -> ToolCall | None:
    if call.keys() - _IDLE_KEYS == {"function"} and isinstance(call["function"], dict):
        call = call["function"]
    name = call.get("name")
    others = call.keys() - _IDLE_KEYS - {"name"}
    if not isinstance(name, str) or not name or not NAME.fullmatch(name):
        return None
    if len(others) > 1 or not others <= set(_ARGUMENT_KEYS):
        return None
    arguments = call[others.pop()] if others else None
    if arguments is None or arguments == "":
        arguments = {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments)
    return ToolCall(name, as_json(arguments)) if isinstance(arguments, dict) else None


def _read_arguments(scan: Scanner, schema: Schema, sink: Sink) -> Reading[None]:
    """Streams the arguments. Their last brace waits until the end of the call shows that it was theirs."""
    texts: list[str] = []

    def write(text: str) -> None:
        texts.append(text)
        sink(text)

    write((yield from scan.take("{")))
    missing = yield from _read_members(scan, write)
    if missing is None:
        return
    closers = missing + "}"
    is_closed = False
    if (yield from scan.take("}")):
        if (yield from scan.phrase(",")) and not (yield from _read_idle_members(scan, schema)):
            return
        while (yield from scan.phrase("}")):
            is_closed = True
        if (yield from _sees_more_members(scan)):
            return
    if is_closed or _closes_plainly("".join(texts) + closers, schema):
        sink(closers)


def _read_idle_members(scan: Scanner, schema: Schema) -> Reading[bool]:
    """Reads what follows the arguments in a call. Says whether none of it can be an argument that lost its place."""
    yield from scan.spaces()
    if (yield from scan.sees("{")):  # the next call of a list
        return True
    texts: list[str] = []
    yield from _read_members(scan, texts.append)
    with suppress(ValueError):
        keys: set[str] = set(parse_json("{" + "".join(texts) + "}"))
        return keys <= _IDLE_KEYS - schemas.properties(schema).keys()
    return False


def _sees_more_members(scan: Scanner) -> Reading[bool]:
    """Whether a comma and a key follow, so that the object was closed too early."""
    comma = yield from scan.take(",")
    spaces = yield from scan.spaces()
    found = bool(comma) and (yield from scan.sees('"'))
    scan.put_back(comma + spaces)
    return found


def _closes_plainly(text: str, schema: Schema) -> bool:
    """Whether brackets that the model left out can only belong at the end of these arguments."""
    try:
        pending: list[tuple[Any, object]] = [(parse_json(text), schema)]
    except ValueError:
        return True  # they are broken with or without brackets
    while pending:
        value, value_schema = pending.pop()
        if isinstance(value, list):
            if any(isinstance(item, list) and len(item) > 1 for item in value):
                return False
            pending += [(item, None) for item in value]
        elif isinstance(value, dict):
            outer = schemas.properties(value_schema, schema)
            for key, member in value.items():
                inner = schemas.properties(outer.get(key), schema)
                if isinstance(member, dict) and not set(list(member)[1:]) <= inner.keys() - outer.keys():
                    return False
                pending.append((member, outer.get(key)))
    return True


def _read_members(scan: Scanner, sink: Sink) -> Reading[str | None]:
    """Reads an object up to its closing brace or a closing marker, and drops any comma too many.

    Returns the brackets that are still open within it, or None if it has neither end.
    """
    closers: list[str] = []
    while mark := (yield from scan.until((*'{}[]",', CALL, END_CALL), sink)):
        if mark == CALL:
            return None
        if mark == END_CALL or (mark == "}" and not closers):
            return "".join(reversed(closers))
        yield from scan.take(mark)
        if mark == ",":
            mark += yield from scan.spaces()
            if (yield from scan.sees_any("}]")):
                continue
        sink(mark)
        if mark == '"':
            yield from _read_string(scan, sink)
        elif mark in _CLOSERS:
            closers.append(_CLOSERS[mark])
        elif mark in _CLOSERS.values():
            if not closers:
                return None
            closers.pop()
    return None


def _read_string(scan: Scanner, sink: Sink) -> Reading[None]:
    """Escapes the line ends and tabs that models leave raw when they write code."""
    while mark := (yield from scan.until(('"', "\\"), lambda text: sink(text.translate(_CONTROLS)))):
        sink((yield from scan.take(mark)))
        if mark == '"':
            return
        sink((yield from scan.take('"')) or (yield from scan.take("\\")) or (yield from scan.take("\n")))
