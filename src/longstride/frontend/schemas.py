"""JSON, and what must be known about a JSON schema without compiling it."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn
from urllib.parse import unquote

from longstride.config.sampling_params import MAX_REGEX_CHARACTERS
from longstride.errors import RequestError

Schema = Mapping[str, Any]

LENIENT = {"x-guidance": {"lenient": True}}  # as llguidance spells it in a schema

MAX_CHARACTERS = 2**18
MAX_DEPTH = 64
MAX_PROPERTIES = 512  # in one object, since the time to compile grows with their square
MAX_REFERENCE_DEPTH = 4096  # summed over the references, so no chain of them is deeper

_COMBINATIONS = ("anyOf", "oneOf", "allOf")
# llguidance refuses these values, which demand nothing, and any other format, which is only an annotation.
_IDLE = {"uniqueItems": (False,), "propertyNames": (True, {}, {"type": "string"})}
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def parse_json(text: str) -> Any:
    """Raises ValueError, and nothing else, for all that is not JSON."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def plain_json(value: object, where: str) -> Any:
    """A copy made of JSON's own types."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{where} is not JSON ({error}); mend it") from None


def check_size(schema: Schema, where: str) -> None:
    if (size := len(json.dumps(schema))) > MAX_CHARACTERS:
        raise RequestError(f"{where} has {size} characters; shorten it to {MAX_CHARACTERS}")


def check_limits(schema: Schema, where: str) -> None:
    """Refuses a schema that would cost too much to compile."""
    check_size(schema, where)
    references: dict[tuple[int, str], int] = {}
    patterns: set[str] = set()
    pending: list[tuple[Any, int, int]] = [(schema, 1, 0)]
    while pending:
        node, depth, scope = pending.pop()
        if depth > MAX_DEPTH:
            raise RequestError(f"{where} is nested more than {MAX_DEPTH} deep; flatten it")
        if isinstance(node, dict):
            if any(isinstance(node.get(key), str) for key in ("$id", "id")):
                scope = id(node)  # the same reference may mean something else under it
            if isinstance(target := node.get("$ref"), str):
                references[scope, target] = max(depth, references.get((scope, target), 0))
            if isinstance(pattern := node.get("pattern"), str):
                patterns.add(pattern)
            if isinstance(patterned := node.get("patternProperties"), dict):
                patterns.update(patterned)
            for key in ("properties", "required"):
                if isinstance(node.get(key), dict | list) and len(node[key]) > MAX_PROPERTIES:
                    raise RequestError(f"{where} has an object of more than {MAX_PROPERTIES} properties; split it")
        children = node.values() if isinstance(node, dict) else node
        pending += [(child, depth + 1, scope) for child in children if isinstance(child, dict | list)]
    if sum(references.values()) > MAX_REFERENCE_DEPTH:
        raise RequestError(f"{where} refers to too many definitions; use fewer")
    if sum(map(len, patterns)) > MAX_REGEX_CHARACTERS:
        raise RequestError(f"the patterns in {where} have over {MAX_REGEX_CHARACTERS} characters; shorten them")


def branches(schema: object, root: Schema) -> Iterator[Schema]:
    """The schema, and all that its references and combinations lead to."""
    pending, seen = [schema], set()
    while pending:
        node = pending.pop()
        if id(node) in seen or node is False:
            continue
        seen.add(id(node))
        node = node if isinstance(node, dict) else {}
        yield node
        pending += [each for key in _COMBINATIONS if isinstance(node.get(key), list) for each in node[key]]
        if isinstance(node.get("$ref"), str):
            pending.append(resolve(node["$ref"], root))


def is_leaf(schema: Schema) -> bool:
    return not schema.keys() & {"$ref", *_COMBINATIONS}


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "object")


def choices(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types(schema: object, root: Schema) -> set[str]:
    """The types that a value may have. "any" stands for a branch that does not say."""
    found: set[str] = set()
    for branch in branches(schema, root):
        stated = branch.get("type") or [type_of(value) for value in choices(branch) or ()] or ["any"] * is_leaf(branch)
        found.update(map(str, stated if isinstance(stated, list) else [stated]))
        if branch.get("nullable") is True:
            found.add("null")
    return found


def is_lenient(schema: Schema) -> bool:
    return LENIENT.items() <= schema.items()


def properties(schema: object, root: Schema | None = None) -> dict[str, Any]:
    """The properties that a schema lists. `root` is the schema that it is a part of, if any."""
    members = (branch.get("properties") for branch in branches(schema, root or _as_schema(schema)))
    return {name: value for each in members if isinstance(each, dict) for name, value in each.items()}


def required(schema: Schema, where: str) -> list[str]:
    nodes = list(branches(schema, schema))
    lists = [node.get("required", []) for node in nodes]
    if sum(map(is_leaf, nodes)) != 1 or not all(isinstance(each, list) for each in lists):
        raise RequestError(f"{where} cannot be enforced; make it one object, whose required is a list")
    return [str(name) for each in lists for name in each]


def required_names(schema: Schema) -> set[str]:
    """The properties that any branch requires. Unlike `required`, it takes every schema."""
    lists = (branch.get("required") for branch in branches(schema, schema))
    return {str(name) for each in lists if isinstance(each, list) for name in each}


def standalone(schema: object, root: Schema) -> Schema:
    """A part of a schema, with what it needs of the whole."""
    part = {"allOf": [schema]}
    if '"$ref"' not in json.dumps(schema):
        return part
    whole = json.dumps(part | {"$defs": {"root": {key: value for key, value in root.items() if key != "$id"}}})
    moved: Schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved


def for_grammar(schema: Schema) -> Schema:
    """Drops what demands nothing, and closes objects that list their properties. A model would invent others."""
    copy: dict[str, Any] = json.loads(json.dumps(schema))
    nodes = list(subschemas(copy))
    closing = not any(map(_combines, nodes))  # closing the parts would change what they mean together
    for node in nodes:
        for key in [key for key, idle in _IDLE.items() if key in node and node[key] in idle]:
            del node[key]
        if node.get("format") not in _FORMATS:
            node.pop("format", None)
        listed, needed = node.get("properties"), node.get("required", [])
        complete = isinstance(listed, dict) and isinstance(needed, list) and listed.keys() >= set(map(str, needed))
        if closing and listed and complete and not node.keys() & {"patternProperties", "minProperties"}:
            node.setdefault("additionalProperties", False)
    return copy


def subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schema and each schema inside it, once. The caller may change each one that it is given."""
    pending = [schema]
    seen = set()
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        inner = [node.get(key) for key in ("items", "additionalItems", "additionalProperties")]
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            if isinstance(node.get(key), dict):
                inner += node[key].values()
        for key in ("items", "prefixItems", *_COMBINATIONS):
            if isinstance(node.get(key), list):
                inner += node[key]
        if isinstance(node.get("$ref"), str):
            inner.append(resolve(node["$ref"], schema))
        pending += [each for each in inner if isinstance(each, dict)]


def _as_schema(schema: object) -> Schema:
    return schema if isinstance(schema, dict) else {}


def _combines(node: Schema) -> bool:
    joined, own = node.get("allOf"), node.get("properties") or node.get("required")
    return "oneOf" in node or bool((isinstance(joined, list) and joined[1:]) or (own and not is_leaf(node)))


def resolve(reference: str, root: Schema) -> object:
    node: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node if reference.startswith("#") else None
