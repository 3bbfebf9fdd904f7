"""Encodes response bodies as JSON, whole or as server-sent events.

The output is ASCII. It can therefore carry any Python string, even a lone surrogate that an error quotes, and no
client takes a character such as U+2028 for the end of a line.
"""

import io
import json
from collections.abc import Callable, Iterable
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]
Encode = Callable[[object], str]

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)

# Encodes a small value. It is fast, and holds the GIL until it is done.
encode_json: Encode = _ENCODER.encode


def encode_large_json(value: object) -> str:
    """Encodes a value that may be huge, on a worker thread. It is slower, and lets the event loop take the GIL."""
    text = io.StringIO()
    text.writelines(_ENCODER.iterencode(value))
    return text.getvalue()


def json_response(body: Json | list[Json], status: int = 200, *, encode: Encode = encode_json) -> Response:
    return Response(encode(body), status, media_type="application/json")


def encode_events(events: Iterable[Json], *, named: bool, encode: Encode = encode_json) -> str:
    """Encodes server-sent events. With `named`, the "type" of each is also its event name."""
    text = ""
    for event in events:
        if named:
            text += f"event: {event['type']}\n"
        text += f"data: {encode(event)}\n\n"
    return text
