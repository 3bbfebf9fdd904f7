"""Rewrites JSON schemas into forms that llguidance compiles well."""

import json
from typing import Any

from longstride.frontend.schemas.inspection import Schema, is_intersection, is_leaf, subschemas

# llguidance refuses these values, which demand nothing.
_EMPTY_CONSTRAINTS = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
}
# It refuses any other format, which is only an annotation.
_KNOWN_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")


def prepare_for_llguidance(schema: Schema) -> Schema:
    """Returns a copy without the keywords that demand nothing, in which objects that list their properties are closed.

    A model would invent other properties in an object that is left open.
    """
    prepared: dict[str, Any] = json.loads(json.dumps(schema))
    nodes = list(subschemas(prepared))
    # Closing the parts of a combination would change what they mean together.
    may_close_objects = not any(map(_combines_objects, nodes))

    for node in nodes:
        _drop_empty_constraints(node)
        if may_close_objects and _lists_all_properties(node):
            node.setdefault("additionalProperties", False)
    return prepared


def standalone_subschema(schema: object, root: Schema) -> Schema:
    """Returns a part of a schema as a schema of its own, which holds the whole if the part refers to it."""
    standalone: dict[str, Any] = {"allOf": [schema]}
    if '"$ref"' not in json.dumps(schema):
        return standalone

    embedded_root = dict(root)
    embedded_root.pop("$id", None)
    standalone["$defs"] = {"root": embedded_root}
    text = json.dumps(standalone).replace('"$ref": "#', '"$ref": "#/$defs/root')
    redirected: Schema = json.loads(text)
    return redirected


def _drop_empty_constraints(schema: dict[str, Any]) -> None:
    for keyword, empty_values in _EMPTY_CONSTRAINTS.items():
        if keyword in schema and schema[keyword] in empty_values:
            del schema[keyword]
    if schema.get("format") not in _KNOWN_FORMATS:
        schema.pop("format", None)


def _lists_all_properties(schema: Schema) -> bool:
    """Says whether the schema lists properties, and nothing in it asks for others."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not properties or not isinstance(properties, dict) or not isinstance(required, list):
        return False
    if "patternProperties" in schema or "minProperties" in schema:
        return False
    return all(str(name) in properties for name in required)


def _combines_objects(schema: Schema) -> bool:
    if "oneOf" in schema or is_intersection(schema):
        return True
    has_own_properties = bool(schema.get("properties") or schema.get("required"))
    return has_own_properties and not is_leaf(schema)
