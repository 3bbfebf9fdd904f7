"""Streams the members of a JSON object, and mends the slips whose meaning is plain."""

import json

from longstride.frontend.parsers.scanner import Parsing, Scanner, Sink
from longstride.frontend.tokenization.markers import END_TOOL_CALL, TOOL_CALL

CLOSER_OF = {"{": "}", "[": "]"}
_CLOSERS = ("}", "]")
_DELIMITERS = ("{", "}", "[", "]", '"', ",", TOOL_CALL, END_TOOL_CALL)
_CONTROL_ESCAPES = {code: json.dumps(chr(code)).strip('"') for code in range(32)}


def read_members(scanner: Scanner, sink: Sink) -> Parsing[str | None]:
    """Reads from after an object's opening brace up to its closing brace or </tool_call>, less any trailing comma.

    Returns the closers of the brackets that are still open inside the object, or None if it has neither end.
    """
    open_closers: list[str] = []
    while True:
        delimiter = yield from scanner.take_until(_DELIMITERS, sink)
        if delimiter is None or delimiter == TOOL_CALL:
            return None
        if delimiter == END_TOOL_CALL or (delimiter == "}" and not open_closers):
            return "".join(reversed(open_closers))

        yield from scanner.take(delimiter)
        if delimiter == ",":
            whitespace = yield from scanner.take_whitespace()
            is_trailing = yield from scanner.peek_any(_CLOSERS)
            if not is_trailing:
                sink(delimiter + whitespace)
            continue

        sink(delimiter)
        if delimiter == '"':
            yield from read_string(scanner, sink)
        elif delimiter in CLOSER_OF:
            open_closers.append(CLOSER_OF[delimiter])
        elif open_closers:
            open_closers.pop()
        else:
            return None


def peek_more_members(scanner: Scanner) -> Parsing[bool]:
    """Says whether a comma and a key come next, which means that the object was closed too early."""
    start = scanner.position
    has_comma = yield from scanner.take(",")
    yield from scanner.take_whitespace()
    has_key = False
    if has_comma:
        has_key = yield from scanner.peek('"')
    scanner.rewind_to(start)
    return has_key


def read_string(scanner: Scanner, sink: Sink) -> Parsing[None]:
    """Reads a string from after its opening quote. It escapes the newlines and tabs that models leave raw in code."""

    def write_escaped(text: str) -> None:
        sink(text.translate(_CONTROL_ESCAPES))

    while True:
        delimiter = yield from scanner.take_until(('"', "\\"), write_escaped)
        if delimiter is None:
            return
        yield from scanner.take(delimiter)
        sink(delimiter)
        if delimiter == '"':
            return
        escaped = yield from scanner.take_first('"', "\\", "\n")
        sink(escaped)
