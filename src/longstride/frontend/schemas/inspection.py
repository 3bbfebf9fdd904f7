"""Answers questions about a JSON schema without compiling it.

A client's schema may be malformed anywhere, so a keyword whose value has the wrong type is ignored. `root` is always
the whole schema, against which references are resolved. A schema's *branches* are the schema itself and all that its
`$ref`, `anyOf`, `oneOf` and `allOf` lead to. A *leaf* is a branch that leads no further.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from longstride.errors import RequestError
from longstride.frontend.schemas.json_values import json_type

Schema = Mapping[str, Any]

ANY_TYPE = "any"  # stands for a leaf that names no type
LENIENT = {"x-guidance": {"lenient": True}}  # marks a schema that is not strict, as llguidance spells it

_COMBINATORS = ("anyOf", "oneOf", "allOf")
_KEYWORDS_WITH_A_SCHEMA = ("items", "additionalItems", "additionalProperties")
_KEYWORDS_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_KEYWORDS_WITH_LISTED_SCHEMAS = ("items", "prefixItems", *_COMBINATORS)


def is_lenient(schema: Schema) -> bool:
    return LENIENT.items() <= schema.items()


def is_leaf(schema: Schema) -> bool:
    return schema.keys().isdisjoint(("$ref", *_COMBINATORS))


def is_intersection(schema: Schema) -> bool:
    """Says whether the schema's `allOf` joins several schemas."""
    return len(_list_at(schema, "allOf")) > 1


def branches(schema: object, root: Schema) -> Iterator[Schema]:
    pending = [schema]
    visited = set()  # by identity, since references can form cycles
    while pending:
        node = pending.pop()
        if node is False or id(node) in visited:
            continue
        visited.add(id(node))

        branch = _as_schema(node)
        yield branch
        for keyword in _COMBINATORS:
            pending += _list_at(branch, keyword)
        if isinstance(branch.get("$ref"), str):
            pending.append(resolve_reference(branch["$ref"], root))


def leaves(schema: object, root: Schema) -> list[Schema]:
    return [branch for branch in branches(schema, root) if is_leaf(branch)]


def subschemas(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the schema and each schema inside it, once. The caller may change each one that it is given."""
    pending: list[object] = [root]
    visited = set()  # by identity, since references can form cycles
    while pending:
        node = pending.pop()
        if not isinstance(node, dict) or id(node) in visited:
            continue
        visited.add(id(node))

        yield node
        for keyword in _KEYWORDS_WITH_A_SCHEMA:
            pending.append(node.get(keyword))
        for keyword in _KEYWORDS_WITH_NAMED_SCHEMAS:
            pending += _as_schema(node.get(keyword)).values()
        for keyword in _KEYWORDS_WITH_LISTED_SCHEMAS:
            pending += _list_at(node, keyword)
        if isinstance(node.get("$ref"), str):
            pending.append(resolve_reference(node["$ref"], root))


def resolve_reference(reference: str, root: Schema) -> object:
    """Returns what a `$ref` points to within the schema (RFC 6901), or None."""
    if not reference.startswith("#"):
        return None
    node: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        key = step.replace("~1", "/").replace("~0", "~")
        node = _as_schema(node).get(key)
    return node


def enum_values(schema: Schema) -> list[Any] | None:
    """Returns the values of `const` or `enum`, or None if the schema has neither."""
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else None


def allowed_types(schema: object, root: Schema) -> set[str]:
    """Returns the names of the types that a value may have, which may include `ANY_TYPE`."""
    types: set[str] = set()
    for branch in branches(schema, root):
        types.update(_stated_types(branch))
        if branch.get("nullable") is True:
            types.add("null")
    return types


def allows_strings(types: set[str]) -> bool:
    return "string" in types or ANY_TYPE in types


def listed_properties(schema: object, root: Schema | None = None) -> dict[str, Any]:
    """Returns the schema of each property that any branch lists. Without a `root`, the schema is its own."""
    properties: dict[str, Any] = {}
    for branch in branches(schema, root or _as_schema(schema)):
        properties.update(_as_schema(branch.get("properties")))
    return properties


def required_by_any_branch(schema: Schema) -> set[str]:
    """Returns the names of the properties that any branch requires."""
    names: set[str] = set()
    for branch in branches(schema, schema):
        names.update(map(str, _list_at(branch, "required")))
    return names


def required_properties(schema: Schema, where: str) -> list[str]:
    """Returns the names of the required properties, in order. It refuses a schema for which they are unclear."""
    required_lists = [branch.get("required", []) for branch in branches(schema, schema)]
    is_one_object = len(leaves(schema, schema)) == 1
    if not is_one_object or not all(isinstance(required, list) for required in required_lists):
        raise RequestError(f"{where} cannot be enforced; make it one object, whose required is a list")

    names: list[str] = []
    for required in required_lists:
        names += map(str, required)
    return names


def _stated_types(branch: Schema) -> list[str]:
    stated = branch.get("type")
    if stated:
        names = stated if isinstance(stated, list) else [stated]
        return [str(name) for name in names]
    values = enum_values(branch)
    if values:
        return [json_type(value) for value in values]
    return [ANY_TYPE] if is_leaf(branch) else []


def _as_schema(value: object) -> Schema:
    return value if isinstance(value, dict) else {}


def _list_at(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
