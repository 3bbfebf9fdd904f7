"""Renders the records that hosted and built-in tools leave in a conversation as text that any model can read."""

import json

from longstride.frontend.chat.content_parts import media_note


def render_tool_record(record: object) -> str:
    """Returns a record as JSON. A note replaces each image or other medium, and encrypted fields are left out."""
    readable = _make_readable(record)
    if isinstance(readable, str):
        return readable
    return json.dumps(readable, ensure_ascii=False)


def _make_readable(value: object) -> object:
    match value:
        case list():
            return [_make_readable(item) for item in value]
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case dict():
            return media_note(value) or _keep_readable_fields(value)
    return value


def _keep_readable_fields(record: dict[str, object]) -> dict[str, object]:
    readable = {}
    for key, value in record.items():
        is_opaque = key.startswith("encrypted_") or key == "cache_control"
        if value is not None and not is_opaque:
            readable[key] = _make_readable(value)
    return readable
