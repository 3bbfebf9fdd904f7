"""Reads a chat template's text from a model's files, or from the file that the user gives."""

import json
import re
from pathlib import Path

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError

_ADVICE = "give --chat-template a Jinja file, or a JSON file with a chat_template"
# Jinja drops the line end behind a statement or a comment, but not if a space comes between them.
_SPACES_BEHIND_A_TAG = re.compile(r"(?<=[%#]\})(?:\s+\Z|[ \t]+$)", re.MULTILINE)
_SPACES_BEFORE_THE_FIRST_TAG = re.compile(r"\A\s+(?=\{[{%#])")


def stored_template(source: ModelSource) -> str | None:
    """The model's chat_template.jinja, or else the template in its tokenizer_config.json."""
    path = source.find("chat_template.jinja")
    text = _read(path) if path else ""
    return text if text.strip() else _template_in(source.json("tokenizer_config.json"))


def is_template_text(given: str) -> bool:
    return "{{" in given or "{%" in given


def file_template(path: Path) -> str:
    """The template in a Jinja file, less the spaces around its tags that editors leave, or that in a JSON file."""
    text = _read(path)
    if not text.strip():
        raise LongstrideError(f"{path} is empty; {_ADVICE}")
    if path.suffix.lower() != ".json" and not re.match(r'\s*\{\s*"', text):
        text = _SPACES_BEFORE_THE_FIRST_TAG.sub("", text)
        return _SPACES_BEHIND_A_TAG.sub("", text)
    try:
        template = _template_in(json.loads(text))
    except ValueError as error:
        raise LongstrideError(f"cannot read {path} as JSON ({error}); {_ADVICE}") from None
    if template is None:
        raise LongstrideError(f"{path} holds no chat_template; {_ADVICE}")
    return template


def _template_in(config: object) -> str | None:
    match config:
        case {"chat_template": str(template)} if template.strip():
            return template
        case {"chat_template": list(named)}:
            for each in named:
                match each:
                    case {"name": "default", "template": str(template)}:
                        return template
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise LongstrideError(f"the chat template {path} is not UTF-8; save it in that encoding") from None
    except OSError as error:
        raise LongstrideError(f"cannot read the chat template {str(path)!r} ({error.strerror}); {_ADVICE}") from None
