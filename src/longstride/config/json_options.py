"""Parses options whose values are JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any

from longstride.errors import LongstrideError

_BARE_DECIMAL_POINT = re.compile(r"^(-?)\.(?=\d+$)")  # as in .5, which JSON lacks


def parse_json_object(flag: str, given: object) -> dict[str, Any]:
    """Returns the value of a JSON option, which is given as text or as a mapping."""
    value = given
    if isinstance(given, str):
        try:
            value = json.loads(given)
        except ValueError as error:
            raise LongstrideError(f"{flag} is not JSON ({error}); quote it as one argument") from None

    if not isinstance(value, Mapping):
        raise LongstrideError(f"""{flag} must be a JSON object, such as '{{"key": 1}}'""")
    return dict(value)


def parse_json_or_text(text: str) -> Any:
    """Returns the value of one key of a JSON option. Text that is not JSON is a string, which so needs no quotes."""
    with_leading_zero = _BARE_DECIMAL_POINT.sub(r"\g<1>0.", text)
    try:
        return json.loads(with_leading_zero)
    except ValueError:
        return text
