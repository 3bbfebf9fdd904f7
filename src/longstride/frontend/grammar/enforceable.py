"""Finds the part of a JSON schema that a grammar can enforce, for the schemas that are not strict."""

import copy
import json
from functools import lru_cache
from typing import Any

from longstride.frontend.grammar.lark import LarkBuilder
from longstride.frontend.schemas.inspection import Schema, resolve_reference, subschemas

# llguidance ignores the keywords that it does not know, but refuses some values of these.
_CHECKED_KEYWORDS = (
    "type",
    "const",
    "enum",
    "required",
    "pattern",
    "multipleOf",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
)


def enforceable_part(schema: Schema) -> Schema:
    """Returns a copy without each keyword that does not compile on its own, such as a `pattern` with a lookahead."""
    root = copy.deepcopy(dict(schema))
    for node in subschemas(root):
        for keyword in _CHECKED_KEYWORDS:
            if keyword in node and not _compiles(keyword, node[keyword]):
                del node[keyword]
        if "$ref" in node and not _resolves(node["$ref"], root):
            del node["$ref"]
        _drop_bad_pattern_properties(node)
    return root


def _drop_bad_pattern_properties(schema: dict[str, Any]) -> None:
    patterns = schema.get("patternProperties")
    if not isinstance(patterns, dict):
        return
    if not _compiles("patternProperties", dict.fromkeys(patterns, True)):
        del schema["patternProperties"]
        schema["additionalProperties"] = True  # or the keys that the patterns allowed would be forbidden


def _resolves(reference: object, root: Schema) -> bool:
    if not isinstance(reference, str):
        return False
    return isinstance(resolve_reference(reference, root), dict | bool)


def _compiles(keyword: str, value: object) -> bool:
    return _schema_compiles(json.dumps({keyword: value}))


@lru_cache(1024)
def _schema_compiles(schema_text: str) -> bool:
    from llguidance import LLMatcher

    lark = LarkBuilder()
    start = lark.add_json(json.loads(schema_text), strict=False)
    grammar = LLMatcher.grammar_from_lark(lark.build(start))
    is_error, _ = LLMatcher.validate_grammar_with_warnings(grammar)
    return not is_error
