"""Writes the grammar of a tool call of Gemma 4: call:add{unit:<|"|>cm<|"|>,x:1}.

Plain objects, lists, strings and enums are written in Gemma's own way, with keys in alphabetical order as its template
shows them. A value with any other keyword is written as JSON, for which llguidance enforces them all.
"""

import json
import re
from typing import Any

from longstride.frontend.grammar.lark import LarkBuilder, literal, one_of, sequence, text_without
from longstride.frontend.schemas.inspection import LENIENT, Schema, is_lenient
from longstride.frontend.tokenization.markers import GEMMA_QUOTE
from longstride.frontend.tool_calling.syntaxes import GEMMA
from longstride.frontend.tool_calling.tools import Tool

_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment", *LENIENT}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_BARE_KEY = r"[A-Za-z0-9_$.-]+"
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
_MAX_FREE_DEPTH = 8  # of the values of a tool that is held to no schema


def gemma_call_grammar(lark: LarkBuilder, tool: Tool, schema: Schema | None) -> str:
    """Returns an expression for one call of the tool, whose arguments fit `schema` if there is one."""
    writer = _ValueWriter(lark, strict=tool.strict and not is_lenient(schema or {}))
    if not schema:
        arguments = writer.any_object()
    elif _is_plain_object({"type": "object", **schema}) and '"$ref"' not in json.dumps(schema):
        arguments = writer.object(schema)
    else:
        arguments = lark.add_arguments(schema, strict=tool.strict)
    return sequence(literal(GEMMA.opening + tool.name), arguments)


class _ValueWriter:
    def __init__(self, lark: LarkBuilder, *, strict: bool) -> None:
        self._lark = lark
        self._strict = strict

    def object(self, schema: Schema) -> str:
        """Builds the members from last to first, so that any optional ones may be left out."""
        required = schema.get("required", [])
        after_comma = ""  # the members from here on, each after a comma
        from_first = '""'  # the same, but with no comma before the first
        for key in sorted(schema["properties"], key=str.lower, reverse=True):
            member = sequence(literal(f"{key}:"), self._value(schema["properties"][key]))
            starting_here = sequence(member, after_comma)
            if key in required:
                from_first = self._lark.add_rule(starting_here)
                after_comma = self._lark.add_rule(f'"," {starting_here}')
            else:
                from_first = self._lark.add_rule(f"{starting_here} | {from_first}")
                after_comma = self._lark.add_rule(f'("," {member})? {after_comma}')
        return self._lark.add_rule(f'"{{" {from_first} "}}"')

    def any_object(self) -> str:
        key = self._lark.add_terminal(f'/{_BARE_KEY}/ ":"')
        scalar = self._lark.add_rule(one_of(self._string(), _NUMBER, '"true"', '"false"', '"null"'))
        value = scalar
        for _ in range(_MAX_FREE_DEPTH):
            members = self._list("{", sequence(key, value), "}")
            value = self._lark.add_rule(one_of(scalar, members, self._list("[", value, "]")))
        return self._list("{", sequence(key, value), "}")

    def _value(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            return self._lark.add_json({"allOf": [schema]}, strict=self._strict)

        keywords = schema.keys() - _ANNOTATIONS
        kind = schema.get("type")
        if kind == "string" and keywords == {"type"}:
            return self._string()
        if kind in ("string", None) and keywords <= {"type", "enum"} and _are_plain_strings(schema.get("enum")):
            return one_of(*(literal(GEMMA_QUOTE + text + GEMMA_QUOTE) for text in schema["enum"]))
        if kind == "array" and keywords == {"type", "items"} and isinstance(schema["items"], dict):
            return self._list("[", self._value(schema["items"]), "]")
        if _is_plain_object(schema):
            return self.object(schema)
        return self._lark.add_json(schema, strict=self._strict)

    def _string(self) -> str:
        quote = literal(GEMMA_QUOTE)
        return self._lark.add_terminal(sequence(quote, text_without(GEMMA_QUOTE), quote))

    def _list(self, opener: str, item: str, closer: str) -> str:
        return self._lark.add_rule(f'"{opener}" ({item} ("," {item})*)? "{closer}"')


def _is_plain_object(schema: Schema) -> bool:
    """Says whether the schema only lists an object's properties, under keys that need no quotes."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    return (
        schema.get("type") == "object"
        and schema.keys() - _ANNOTATIONS <= _OBJECT_KEYWORDS
        and schema.get("additionalProperties", False) is False
        and isinstance(properties, dict)
        and bool(properties)
        and all(re.fullmatch(_BARE_KEY, key) for key in properties)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    )


def _are_plain_strings(values: object) -> bool:
    if not isinstance(values, list) or not values:
        return False
    return all(isinstance(value, str) and GEMMA_QUOTE not in value for value in values)
