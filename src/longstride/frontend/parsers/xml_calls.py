"""Qwen3.5's form of a tool call: <function=add><parameter=x>1</parameter></function>, each on its own line.

A string is written bare and any other value as JSON, so only the schema tells 1 from "1".
"""

import re
from functools import partial

from longstride.errors import RequestError
from longstride.frontend import schemas
from longstride.frontend.lark import Lark, literal
from longstride.frontend.parsers.bare_values import needs_quotes, strings
from longstride.frontend.parsers.parts import END_CALL, Emit
from longstride.frontend.parsers.scanner import Reading, Scanner
from longstride.frontend.parsers.tagged_calls import Head, ParameterReader, Tags
from longstride.frontend.schemas import Schema
from longstride.frontend.tools import NAME, Tools

OPENING, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_TAGS = Tags(OPENING, _END_FUNCTION, _PARAMETER, _END_PARAMETER, END_CALL, key_end=">", values_on_own_lines=True)
_KEY = re.compile(r"[^>\n]*")
_NULLS = [start + word + end for start in ("", "\n") for word in ("null", "None") for end in ("\n<", "</")]


def read(scan: Scanner, tools: Tools, emit: Emit) -> Reading[bool]:
    yield from scan.take(OPENING)
    name = yield from scan.run(NAME)
    if not name or not (yield from scan.take(">")):
        return False
    emit("call", name)
    reader = ParameterReader(scan, _TAGS, tools.parameters(name), partial(emit, "arguments"))
    yield from reader.read(f"{OPENING}{name}>", _read_head)
    return True


def _read_head(scan: Scanner, root: Schema) -> Reading[Head | None]:
    written = yield from scan.run(_KEY)
    if not (yield from scan.take(">")):
        return None
    if (yield from scan.sees(">\n")):
        yield from scan.take(">")
    members = schemas.properties(root)
    key = written if written in members else written.strip(" =\"'")
    if key not in members and (not key or "<" in key or key != written):
        return None
    schema = members.get(key)
    is_string = _is_bare(schema, root)
    if "null" in schemas.types(schema, root) and (yield from scan.sees_any(_NULLS)):
        is_string = False
    return Head(f"{_PARAMETER}{written}>", key, is_string)


def _is_bare(schema: object, root: Schema) -> bool:
    return schemas.types(schema, root) - {"null"} == {"string"} and not needs_quotes(schema, root)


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
    values = schemas.choices(schema)
    null = "null" in schemas.types(schema, {}) and (values is None or None in values)
    return " | ".join(strings(schema, (_PARAMETER, _END_PARAMETER, _END_FUNCTION)) + ['"null"'] * null)
