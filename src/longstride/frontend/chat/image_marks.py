"""Marks the places of images in a message's text, so that the steps before the template need only know strings."""

import re
import secrets
from typing import Any

# As with escapes, no client's text holds these digits by chance. No template or output ever sees them.
_PREFIX = str(10**19 + secrets.randbelow(10**19))
_INDEX_DIGITS = 9

IMAGE_MARK = re.compile(rf"{_PREFIX}\d{{{_INDEX_DIGITS}}}")


def make_mark(index: int) -> str:
    return f"{_PREFIX}{index:0{_INDEX_DIGITS}}"


def split_at_marks(content: str) -> list[dict[str, Any]]:
    """Returns a content as the text and image parts that the templates of vision models read."""
    parts: list[dict[str, Any]] = []
    for index, text in enumerate(IMAGE_MARK.split(content)):
        if index > 0:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts
