"""Qwen3's form of a tool call: {"name": "add", "arguments": {"x": 1}}."""

import json
from functools import partial

from longstride.text.lark import GAP, Lark, literal
from longstride.text.parts import CALL, END_CALL, Emit
from longstride.text.scanner import Reading, Scanner, Sink
from longstride.text.schemas import Schema, is_leaf, parse_json
from longstride.text.tools import NAME, Tools

OPENING = "{"
_CLOSERS = {"{": "}", "[": "]"}
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}


def read(scan: Scanner, tools: Tools, emit: Emit) -> Reading[bool]:
    if (yield from scan.phrase("{", '"name"', ":", '"')):
        name = yield from scan.run(NAME)
        if name and (yield from scan.phrase('"', ",", '"arguments"', ":")):
            yield from scan.spaces()
            if (yield from scan.sees("{")):
                emit("call", name)
                yield from _read_object(scan, partial(emit, "arguments"))
                yield from scan.phrase("}")
                return True
    # Any other order or spelling of the keys can be judged only when it is whole.
    yield from scan.until((CALL, END_CALL), lambda _: None)
    try:
        call = parse_json(scan.kept())
        arguments = call.get("arguments") or call.get("parameters") or {}
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
        if not (call["name"] and NAME.fullmatch(call["name"]) and isinstance(arguments, dict)):
            return False
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (ValueError, KeyError, TypeError, RecursionError):
        return False
    emit("call", call["name"])
    emit("arguments", text)
    return True


def _read_object(scan: Scanner, sink: Sink) -> Reading[None]:
    """Mends the slips whose meaning is plain: a comma too many, and brackets left open at the closing marker."""
    closers: list[str] = []
    while mark := (yield from scan.until((*'{}[]",', END_CALL), sink)):
        if mark == END_CALL:
            sink("".join(reversed(closers)))
            return
        yield from scan.take(mark)
        if mark == ",":
            mark += yield from scan.spaces()
            if (yield from scan.sees("}")) or (yield from scan.sees("]")):
                continue
        sink(mark)
        if mark == '"':
            yield from _read_string(scan, sink)
        elif mark in _CLOSERS:
            closers.append(_CLOSERS[mark])
        elif mark in _CLOSERS.values():
            closers.pop()
            if not closers:
                return


def _read_string(scan: Scanner, sink: Sink) -> Reading[None]:
    """Escapes the line ends and tabs that models leave raw when they write code."""
    while mark := (yield from scan.until(('"', "\\"), lambda text: sink(text.translate(_CONTROLS)))):
        sink((yield from scan.take(mark)))
        if mark == '"':
            return
        sink((yield from scan.take('"')) or (yield from scan.take("\\")) or (yield from scan.take("\n")))


def grammar(lark: Lark, name: str, parameters: Schema | None, strict: bool) -> str:
    schema = parameters or {}
    arguments = lark.json({**schema, "type": "object"} if is_leaf(schema) else schema, strict=strict)
    return " ".join([literal(f'{{"name": "{name}", "arguments": '), arguments, '"}"', GAP])
