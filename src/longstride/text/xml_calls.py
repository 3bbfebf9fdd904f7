"""Qwen3.5's form of a tool call: <function=add><parameter=x>1</parameter></function>, each on its own line.

A string is written bare and any other value as JSON, so only the schema tells 1 from "1".
"""

import ast
import json
import re
from functools import partial
from typing import Any

from longstride.errors import RequestError
from longstride.text import schemas
from longstride.text.lark import Lark, literal, regex
from longstride.text.parts import END_CALL, Emit
from longstride.text.scanner import Reading, Scanner, Sink
from longstride.text.schemas import Schema
from longstride.text.tools import NAME, Tools

OPENING, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_ENDINGS = [start + END_CALL + end for start in ("", f"{_END_FUNCTION}\n") for end in ("", "\n")]
_KEY = re.compile(r"[^>\n]*")
_NO_TAG = "~/(?s:.*)(" + "|".join((_PARAMETER, _END_PARAMETER, _END_FUNCTION)).replace("/", r"\/") + ")(?s:.*)/"
_STRING_RULES = {"const", "enum", "pattern", "minLength", "maxLength"}
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}  # some templates teach Python's


def read(scan: Scanner, tools: Tools, emit: Emit) -> Reading[bool]:
    yield from scan.take(OPENING)
    name = yield from scan.run(NAME)
    if not name or not (yield from scan.take(">")):
        return False
    emit("call", name)
    write, root = partial(emit, "arguments"), tools.parameters(name)
    members, separator = schemas.properties(root), ""
    write("{")
    while (yield from scan.phrase(_PARAMETER)):
        key = yield from scan.run(_KEY)
        if not (yield from scan.take(">")):
            break
        write(f"{separator}{_json(key)}: ")
        separator = ", "
        if not (yield from _read_value(scan, members.get(key), root, write)):
            return True
    if (yield from scan.take(_END_FUNCTION)) or not (scan.ends_within(_END_FUNCTION, _PARAMETER) and scan.cut):
        write("}")
    return True


def _read_value(scan: Scanner, schema: object, root: Schema, write: Sink) -> Reading[bool]:
    """Writes it as JSON, a string as it comes. Says whether it was whole."""
    yield from scan.take("\n")
    types = schemas.types(schema, root)
    streamed = _is_bare(schema, root)
    for word in ("null", "None") if "null" in types else ():
        if (yield from scan.sees(f"{word}\n<")) or (yield from scan.sees(f"{word}</")):
            streamed = False
    if streamed:
        write('"')
        whole = yield from _read_text(scan, lambda text: write(_json(text)[1:-1]))
        write('"' * whole)
    else:
        texts: list[str] = []
        if whole := (yield from _read_text(scan, texts.append)):
            write(_typed("".join(texts), types))
    return whole


def _read_text(scan: Scanner, sink: Sink) -> Reading[bool]:
    # Models sometimes leave out closing tags, and a file that they write may hold one.
    while (yield from scan.until(("\n", _END_PARAMETER, _END_FUNCTION, END_CALL), sink)):
        held = yield from scan.take("\n")
        if closed := (yield from scan.take(_END_PARAMETER)):
            held += closed + (yield from scan.spaces())
        if held and ((yield from scan.sees(_PARAMETER)) or (yield from scan.sees(_END_FUNCTION))):
            return True
        if closed and (yield from scan.sees(END_CALL)):
            return True
        if scan.ends_within(_END_FUNCTION, _PARAMETER, END_CALL, *() if closed else (_END_PARAMETER,)):
            return bool(closed)
        for ending in _ENDINGS:
            if (yield from scan.sees_last(ending)):
                return True
        sink(held or (yield from scan.take("<")))
    return False


def _is_bare(schema: object, root: Schema) -> bool:
    """Only the JSON compiler knows formats and intersections, so a string that has them may be quoted."""
    return schemas.types(schema, root) - {"null"} == {"string"} and not any(
        branch.keys() & {"format", "not", *(() if schemas.is_leaf(branch) else _STRING_RULES)}
        or (isinstance(branch.get("allOf"), list) and len(branch["allOf"]) > 1)
        for branch in schemas.branches(schema, root)
    )


def _typed(text: str, types: set[str]) -> str:
    """The JSON for a value: what the text spells if the schema allows that, and else the text as a string."""
    spelled = _WORDS.get(text.strip().lower(), text.strip())
    try:
        value = schemas.parse_json(spelled)
    except ValueError:
        if not types & {"array", "object"}:
            return _json(text)
        try:
            spelled = _json(value := ast.literal_eval(spelled))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return _json(text)
    kind = schemas.type_of(value)
    fits = kind in types or "any" in types or (kind in ("integer", "number") and bool(types & {"integer", "number"}))
    return spelled if fits or "string" not in types else _json(text)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def grammar(lark: Lark, name: str, parameters: Schema | None, strict: bool) -> str:
    end = literal(f"\n{_END_PARAMETER}\n")
    if parameters is None or not (strict or schemas.properties(parameters)):
        body = [rf"({literal(_PARAMETER)} /[^>\n]{{1,256}}>\n/ {lark.terminal(f'({_bare({})}) {end}')})*"]
    else:
        body, required = [], schemas.required(parameters, f"the schema of {name}")
        members = schemas.properties(parameters)
        for key in members | dict.fromkeys(required):
            if not _KEY.fullmatch(key):
                raise RequestError(f"this model cannot spell the parameter {key!r} of {name}; rename it")
            if _is_bare(schema := members.get(key, {}), parameters):
                leaves = filter(schemas.is_leaf, schemas.branches(schema, parameters))
                value = lark.terminal(f"({' | '.join(map(_bare, leaves))}) {end}")
            else:
                spellings = [lark.json(schemas.standalone(schema, parameters), strict=strict)]
                value = f"({' | '.join(spellings + _python_words(schema, parameters))}) {end}"
            head = literal(f"{_PARAMETER}{key}>\n")
            body.append(f"({head} {value})" + "?" * (key not in required))
    return " ".join([literal(f"{OPENING}{name}>\n"), *body, literal(f"{_END_FUNCTION}\n")])


def _python_words(schema: object, root: Schema) -> list[str]:
    """Those that are sure to fit. A model denied the None that its template taught it might write 0."""
    for branch in schemas.branches(schema, root):
        if branch.keys() & {"const", "enum", "allOf", "oneOf", *(() if schemas.is_leaf(branch) else ("type",))}:
            return []
    types = schemas.types(schema, root)
    return ['"True" | "False"'] * ("boolean" in types) + ['"None"'] * ("null" in types)


def _bare(schema: Schema) -> str:
    """A regular expression for the strings of a schema, and its null."""
    types = schemas.types(schema, {})
    if (values := schemas.choices(schema)) is not None:
        spelled = [value if isinstance(value, str) else "null" for value in values if schemas.type_of(value) in types]
        return " | ".join(map(literal, spelled))
    shortest, longest = (schema[key] if type(schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
    rules = [f"/(?s:.{{{shortest or 0},{longest}}})/", _NO_TAG]
    if isinstance(pattern := schema.get("pattern"), str):
        head, tail = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
        inner = regex(pattern[head : len(pattern) - tail])
        rules.append(f"/{'' if head else '(?s:.*)'}({inner}){'' if tail else '(?s:.*)'}/")
    return " | ".join([" & ".join(rules)] * (types != {"null"}) + ['"null"'] * ("null" in types))
