"""Finds the part of a JSON schema that a grammar can enforce, for the schemas that are not strict."""

import copy
import json
from functools import lru_cache
from typing import Any

from longstride.frontend import schemas
from longstride.frontend.lark import Lark
from longstride.frontend.schemas import Schema

# llguidance passes over the keywords that it does not know, but refuses some values of these.
_KEYWORDS = (
    *("type", "const", "enum", "required", "pattern", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)


def enforceable_part(schema: Schema) -> Schema:
    """A copy without each keyword that does not compile on its own, such as a `pattern` with a lookahead."""
    part = copy.deepcopy(dict(schema))
    for node in schemas.subschemas(part):
        for keyword in _KEYWORDS:
            if keyword in node and not _compiles({keyword: node[keyword]}):
                del node[keyword]
        if "$ref" in node and not _resolves(node["$ref"], part):
            del node["$ref"]
        patterns = node.get("patternProperties")
        if isinstance(patterns, dict) and not _compiles({"patternProperties": dict.fromkeys(patterns, True)}):
            del node["patternProperties"]
            node["additionalProperties"] = True  # or the keys that the patterns allowed would be forbidden
    return part


def _resolves(reference: object, root: Schema) -> bool:
    return isinstance(reference, str) and isinstance(schemas.resolve(reference, root), dict | bool)


def _compiles(schema: dict[str, Any]) -> bool:
    return _text_compiles(json.dumps(schema))


@lru_cache(1024)
def _text_compiles(text: str) -> bool:
    from llguidance import LLMatcher

    lark = Lark()
    grammar = LLMatcher.grammar_from_lark(lark.text(lark.json(json.loads(text), strict=False)))
    is_error, _ = LLMatcher.validate_grammar_with_warnings(grammar)
    return not is_error
