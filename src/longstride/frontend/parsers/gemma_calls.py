"""Parses a tool call of Gemma 4, call:add{x:1,unit:<|"|>cm<|"|>}, and streams its arguments as JSON.

Any key or value may also be written as JSON, which is what grammars ask for where a schema is too intricate.
"""

import json
import re
from functools import partial

from longstride.frontend.parsers.json_members import CLOSER_OF, read_string
from longstride.frontend.parsers.parts import Emit
from longstride.frontend.parsers.scanner import Parsing, Scanner, Sink, discard
from longstride.frontend.tokenization.markers import GEMMA_END_TOOL_CALL, GEMMA_QUOTE, GEMMA_TOOL_CALL
from longstride.frontend.tool_calling.syntaxes import GEMMA
from longstride.frontend.tool_calling.tools import NAME_CHARACTERS

_KEY_CHARACTERS = re.compile(r"[^:,{}<\n]*")
_SCALAR_CHARACTERS = re.compile(r"[\w.+-]*")
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


def parse_gemma_call(scanner: Scanner, emit: Emit) -> Parsing[bool]:
    """Emits the call that begins here, and says whether it was one. Malformed arguments stay invalid JSON."""
    yield from scanner.take(GEMMA.opening)
    name = yield from scanner.take_run(NAME_CHARACTERS)
    yield from scanner.take_whitespace()
    if not name or not (yield from scanner.peek("{")):
        return False

    emit("call", name)
    sink = partial(emit, "arguments")
    is_whole = yield from _read_to_last_brace(scanner, sink)
    if is_whole and not (yield from scanner.take_sequence(",")):  # more members would mean that it closed too early
        sink("}")
    else:
        yield from scanner.take_until((GEMMA_END_TOOL_CALL, GEMMA_TOOL_CALL), discard)
    return True


def _read_to_last_brace(scanner: Scanner, sink: Sink) -> Parsing[bool]:
    """Reads an object, and writes all of it but its closing brace. Says whether it was well formed."""
    sink((yield from scanner.take("{")))
    open_closers = ["}"]
    is_first_item = True
    while True:
        has_comma = not is_first_item and (yield from scanner.take_sequence(","))
        if (yield from scanner.take_sequence(open_closers[-1])):
            closer = open_closers.pop()
            if not open_closers:
                return True
            sink(closer)
            is_first_item = False
            continue
        if has_comma:
            sink(", ")
        elif not is_first_item:
            return False

        if open_closers[-1] == "}" and not (yield from _read_key(scanner, sink)):
            return False
        yield from scanner.take_whitespace()
        opener = yield from scanner.take_first(*CLOSER_OF)
        is_first_item = bool(opener)
        if opener:
            sink(opener)
            open_closers.append(CLOSER_OF[opener])
        elif not (yield from _read_scalar(scanner, sink)):
            return False


def _read_key(scanner: Scanner, sink: Sink) -> Parsing[bool]:
    if not (yield from _read_quoted(scanner, sink)):
        key = yield from scanner.take_run(_KEY_CHARACTERS)
        if not key.strip() or not (yield from scanner.peek(":")):
            return False
        sink(json.dumps(key.strip(), ensure_ascii=False))

    has_colon = yield from scanner.take_sequence(":")
    if has_colon:
        sink(": ")
    return has_colon


def _read_scalar(scanner: Scanner, sink: Sink) -> Parsing[bool]:
    if (yield from _read_quoted(scanner, sink)):
        return True
    text = yield from scanner.take_run(_SCALAR_CHARACTERS)
    if text == "None":  # which is how Gemma's template shows a null
        text = "null"
    is_valid = _JSON_SCALAR.fullmatch(text) is not None
    if is_valid:
        sink(text)
    return is_valid


def _read_quoted(scanner: Scanner, sink: Sink) -> Parsing[bool]:
    """Reads a string in either kind of quotes, if one begins here."""
    quote = yield from scanner.take_first(GEMMA_QUOTE, '"')
    if not quote:
        return False

    sink('"')
    if quote == '"':
        yield from read_string(scanner, sink)
        return True

    def write_escaped(text: str) -> None:
        sink(json.dumps(text, ensure_ascii=False)[1:-1])

    yield from scanner.take_until((GEMMA_QUOTE,), write_escaped)
    if (yield from scanner.take(GEMMA_QUOTE)):
        sink('"')
    return True
