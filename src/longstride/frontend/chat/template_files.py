"""Reads a chat template's text from a model's files, or from the file that the user gives."""

import json
import re
from pathlib import Path

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError

_ADVICE = "give --chat-template a Jinja file, or a JSON file with a chat_template"
_JSON_OBJECT_START = re.compile(r'\s*\{\s*"')

# Jinja drops the newline after a statement or a comment, but not if a space comes between them.
_WHITESPACE_AFTER_TAG = re.compile(r"(?<=[%#]\})(?:\s+\Z|[ \t]+$)", re.MULTILINE)
_WHITESPACE_BEFORE_FIRST_TAG = re.compile(r"\A\s+(?=\{[{%#])")


def read_model_template(source: ModelSource) -> str | None:
    """Returns the model's chat_template.jinja, or else the template in tokenizer_config.json or chat_template.json."""
    path = source.find("chat_template.jinja")
    if path:
        text = _read_text(path)
        if text.strip():
            return text
    template = _template_in_config(source.read_json("tokenizer_config.json"))
    return template or _template_in_config(source.read_json("chat_template.json"))


def is_template_text(given: str) -> bool:
    """Tells a template's text from the path of a file."""
    return "{{" in given or "{%" in given


def read_template_file(path: Path) -> str:
    """Returns the template in a JSON file, or that in a Jinja file less the whitespace that editors leave at tags."""
    text = _read_text(path)
    if not text.strip():
        raise LongstrideError(f"{path} is empty; {_ADVICE}")

    is_json = path.suffix.lower() == ".json" or _JSON_OBJECT_START.match(text)
    if not is_json:
        text = _WHITESPACE_BEFORE_FIRST_TAG.sub("", text)
        return _WHITESPACE_AFTER_TAG.sub("", text)

    try:
        config = json.loads(text)
    except ValueError as error:
        raise LongstrideError(f"cannot read {path} as JSON ({error}); {_ADVICE}") from None
    template = _template_in_config(config)
    if template is None:
        raise LongstrideError(f"{path} holds no chat_template; {_ADVICE}")
    return template


def _template_in_config(config: object) -> str | None:
    """Returns a config's only template, or the default one of its named templates."""
    match config:
        case {"chat_template": str(template)} if template.strip():
            return template
        case {"chat_template": list(named_templates)}:
            for named in named_templates:
                match named:
                    case {"name": "default", "template": str(template)}:
                        return template
    return None


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise LongstrideError(f"the chat template {path} is not UTF-8; save it in that encoding") from None
    except OSError as error:
        raise LongstrideError(f"cannot read the chat template {str(path)!r} ({error.strerror}); {_ADVICE}") from None
