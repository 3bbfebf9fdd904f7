"""Turns the text between a parameter's tags into JSON of a type that its schema allows."""

import ast

from longstride.frontend.schemas.inspection import ANY_TYPE
from longstride.frontend.schemas.json_values import dump_json, json_type, parse_json

# Some templates teach the model Python's True, False and None.
_JSON_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER_TYPES = {"integer", "number"}
_CONTAINER_TYPES = {"array", "object"}


def typed_json(text: str, types: set[str]) -> str:
    """Returns the JSON for a value: what the text spells if the types allow that, and else the text as a string."""
    stripped = text.strip()
    spelling = _JSON_CONSTANTS.get(stripped.lower(), stripped)
    try:
        value = parse_json(spelling)
    except ValueError:
        if types.isdisjoint(_CONTAINER_TYPES):
            return dump_json(text)
        try:
            value = ast.literal_eval(spelling)  # a list or a dict as Python prints it
            spelling = dump_json(value)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return dump_json(text)

    if "string" in types and not _has_allowed_type(value, types):
        return dump_json(text)
    return spelling


def _has_allowed_type(value: object, types: set[str]) -> bool:
    value_type = json_type(value)
    if value_type in types or ANY_TYPE in types:
        return True
    return value_type in _NUMBER_TYPES and not types.isdisjoint(_NUMBER_TYPES)
