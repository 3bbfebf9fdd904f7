"""Reads and writes strict JSON, which has no NaN or infinity."""

import json
from typing import Any, NoReturn

from longstride.errors import RequestError

_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def parse_json(text: str) -> Any:
    """Parses JSON. It raises `ValueError`, and nothing else, for any other text."""
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def plain_json(value: object, where: str) -> Any:
    """Returns a copy that is made of JSON's own types. `where` names the value in an error."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{where} is not JSON ({error}); mend it") from None


def json_type(value: object) -> str:
    """Returns JSON Schema's name for the type of a value."""
    return _JSON_TYPES.get(type(value), "object")


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(constant)
