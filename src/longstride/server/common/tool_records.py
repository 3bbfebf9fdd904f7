"""Writes what a hosted or built-in tool returned as text that any model can read."""

import json

from longstride.frontend.chat.content_parts import media_note


def record_text(record: object) -> str:
    """A record as JSON, with a note for each medium and without what is encrypted."""
    readable = _readable(record)
    return readable if isinstance(readable, str) else json.dumps(readable, ensure_ascii=False)


def _readable(value: object) -> object:
    match value:
        case list():
            return [_readable(item) for item in value]
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case dict():
            kept = {key: item for key, item in value.items() if item is not None and not _is_opaque(key)}
            return media_note(value) or {key: _readable(item) for key, item in kept.items()}
    return value


def _is_opaque(key: str) -> bool:
    return key.startswith("encrypted_") or key == "cache_control"
