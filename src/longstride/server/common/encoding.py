"""Encodes response bodies as JSON, whole or as server-sent events."""

import asyncio
import io
import json
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

# ASCII output can carry any Python string, a lone surrogate quoted in an error included.
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def event(data: Json) -> str:
    return f"data: {_dumps(data)}\n\n"


def json_response(data: Json | list[Json], status: int = 200) -> Response:
    return Response(_dumps(data), status, media_type="application/json")


def _dumps(data: Json | list[Json]) -> str:
    """What is worded off the event loop may be huge, and the quick encoder would hold the GIL throughout."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        text = io.StringIO()
        text.writelines(_ENCODER.iterencode(data))
        return text.getvalue()
    return _ENCODER.encode(data)
