"""Refuses JSON schemas that would cost too much to compile. `where` names the schema in an error."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from longstride.config.sampling_params import MAX_REGEX_CHARACTERS
from longstride.errors import RequestError
from longstride.frontend.schemas.inspection import Schema

MAX_SCHEMA_CHARACTERS = 2**18
MAX_DEPTH = 64
MAX_PROPERTIES = 512  # in one object, since the time to compile grows with their square
MAX_REFERENCE_DEPTH = 4096  # summed over the references, so no chain of them is deeper


class _Node(NamedTuple):
    """An object or an array inside a schema."""

    value: Any
    depth: int
    scope: int  # it numbers the nearest enclosing `$id`, under which the same reference may mean something else


def check_size(schema: Schema, where: str) -> None:
    size = len(json.dumps(schema))
    if size > MAX_SCHEMA_CHARACTERS:
        raise RequestError(f"{where} has {size} characters; shorten it to {MAX_SCHEMA_CHARACTERS}")


def check_limits(schema: Schema, where: str) -> None:
    """Checks a schema's size, depth, widest object, references and patterns."""
    check_size(schema, where)

    reference_depths: dict[tuple[int, str], int] = {}
    patterns: set[str] = set()
    for value, depth, scope in _walk(schema):
        if depth > MAX_DEPTH:
            raise RequestError(f"{where} is nested more than {MAX_DEPTH} deep; flatten it")
        if not isinstance(value, dict):
            continue
        _check_width(value, where)
        patterns.update(_patterns(value))
        reference = value.get("$ref")
        if isinstance(reference, str):
            key = (scope, reference)
            reference_depths[key] = max(depth, reference_depths.get(key, 0))

    if sum(reference_depths.values()) > MAX_REFERENCE_DEPTH:
        raise RequestError(f"{where} refers to too many definitions; use fewer")
    if sum(map(len, patterns)) > MAX_REGEX_CHARACTERS:
        raise RequestError(f"the patterns in {where} have over {MAX_REGEX_CHARACTERS} characters; shorten them")


def _walk(schema: Schema) -> Iterator[_Node]:
    pending = [_Node(schema, depth=1, scope=0)]
    num_scopes = 0
    while pending:
        value, depth, scope = pending.pop()
        if _has_id(value):
            num_scopes += 1
            scope = num_scopes
        yield _Node(value, depth, scope)

        children = value.values() if isinstance(value, dict) else value
        for child in children:
            if isinstance(child, dict | list):
                pending.append(_Node(child, depth + 1, scope))


def _has_id(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("$id"), str) or isinstance(value.get("id"), str)


def _check_width(schema: Schema, where: str) -> None:
    for keyword in ("properties", "required"):
        names = schema.get(keyword)
        if isinstance(names, dict | list) and len(names) > MAX_PROPERTIES:
            raise RequestError(f"{where} has an object of more than {MAX_PROPERTIES} properties; split it")


def _patterns(schema: Schema) -> Iterator[str]:
    if isinstance(schema.get("pattern"), str):
        yield schema["pattern"]
    if isinstance(schema.get("patternProperties"), dict):
        yield from schema["patternProperties"]
