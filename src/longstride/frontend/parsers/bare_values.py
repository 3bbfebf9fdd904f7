"""Parameters between tags, where a string is written bare and any other value as JSON."""

import ast
import json
from typing import Any

from longstride.frontend import schemas
from longstride.frontend.lark import literal, regex
from longstride.frontend.schemas import Schema

_STRING_RULES = {"const", "enum", "pattern", "minLength", "maxLength"}
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}  # some templates teach Python's


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def typed(text: str, types: set[str]) -> str:
    """The JSON for a value: what the text spells if the schema allows that, and else the text as a string."""
    spelled = _WORDS.get(text.strip().lower(), text.strip())
    try:
        value = schemas.parse_json(spelled)
    except ValueError:
        if not types & {"array", "object"}:
            return as_json(text)
        try:
            spelled = as_json(value := ast.literal_eval(spelled))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return as_json(text)
    kind = schemas.type_of(value)
    fits = kind in types or "any" in types or (kind in ("integer", "number") and bool(types & {"integer", "number"}))
    return spelled if fits or "string" not in types else as_json(text)


def needs_quotes(schema: object, root: Schema) -> bool:
    """Only the JSON compiler knows formats and intersections, so a string that has them is held to them as JSON."""
    return any(
        branch.keys() & {"format", "not", *(() if schemas.is_leaf(branch) else _STRING_RULES)}
        or (isinstance(branch.get("allOf"), list) and len(branch["allOf"]) > 1)
        for branch in schemas.branches(schema, root)
    )


def strings(leaf: Schema, tags: tuple[str, ...]) -> list[str]:
    """Regular expressions for the strings that a schema without branches allows, and that hold none of the tags."""
    types = schemas.types(leaf, {})
    if not types & {"string", "any"}:
        return []
    if (values := schemas.choices(leaf)) is not None:
        return [literal(value) for value in values if isinstance(value, str)]
    shortest, longest = (leaf[key] if type(leaf.get(key)) is int else "" for key in ("minLength", "maxLength"))
    rules = [f"/(?s:.{{{shortest or 0},{longest}}})/", f"~/(?s:.*)({regex('|'.join(tags))})(?s:.*)/"]
    if isinstance(pattern := leaf.get("pattern"), str):
        head, tail = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
        inner = regex(pattern[head : len(pattern) - tail])
        rules.append(f"/{'' if head else '(?s:.*)'}({inner}){'' if tail else '(?s:.*)'}/")
    return [" & ".join(rules)]
