"""Reads the YAML file of --config. Values stay as they were typed, and no message quotes one: it may be a key."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from longstride.cli.api_keys import SECRET_FLAGS
from longstride.config.peer_spellings import json_value
from longstride.config.refusals import Refusals
from longstride.errors import LongstrideError

_TAG = "tag:yaml.org,2002:"
_KEY_FLAGS = (*SECRET_FLAGS, "--api-key-file")


@dataclass(frozen=True)
class ConfigEntry:
    """One `flag: value` of the file."""

    location: str  # begins each message about it
    flag: str
    values: list[str]


def read_config(file: str, refusals: Refusals) -> list[ConfigEntry]:
    entries = []
    for name, value in _pairs(file):
        location = f"{file}, line {name.start_mark.line + 1}: "
        with refusals.collect(location):
            flag = "--" + _text(name).lstrip("-")
            try:
                entries.append(ConfigEntry(location, flag, _values(flag, value)))
            except RecursionError:
                raise LongstrideError("the value contains itself; write it out") from None
    return entries


def _pairs(file: str) -> list[tuple[yaml.Node, yaml.Node]]:
    """The file's top mapping as nodes, which keep their text, their lines and repeated names."""
    try:
        root = yaml.compose(Path(os.path.expanduser(file)).read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise LongstrideError(f"cannot read {file} ({error.strerror}); check --config") from None
    except yaml.MarkedYAMLError as error:
        lines = sorted({mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark})
        raise LongstrideError(
            f"{file} is not YAML at line {' or '.join(map(str, lines))}; write `flag: value` with a plain space, "
            "indent flags alike and without tabs, and quote a value that holds punctuation"
        ) from None
    except yaml.YAMLError:
        raise LongstrideError(f"{file} is not UTF-8 text, or holds a control character; save it as UTF-8") from None
    except RecursionError:
        raise LongstrideError(f"{file} is nested too deeply; give one flag a line") from None
    if root is None or _is_null(root):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise LongstrideError(f"{file} must give one flag a line, such as `max-model-len: 8192`")
    return list(root.value)


def _values(flag: str, node: yaml.Node) -> list[str]:
    """A flag's words. One with no value is left out, except for a key, where that would leave the server open."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if flag.replace("_", "-") in _KEY_FLAGS:
        return ["" if _is_null(item) else _text(item) for item in items] or [""]
    values = []
    for item in items:
        if not isinstance(item, yaml.ScalarNode):
            values.append(json.dumps(_json(item)))
        elif not _is_null(item):
            values.append(_text(item))
    return values


def _json(node: yaml.Node) -> Any:
    """The value of a JSON flag."""
    if isinstance(node, yaml.SequenceNode):
        return [_json(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _json_object(node)
    text = _text(node)
    if _is_null(node):
        return None
    if node.tag == _TAG + "bool":
        return text.lower() in ("true", "yes", "on")
    return json_value(text) if _is_unquoted(node) else text


def _json_object(node: yaml.MappingNode) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in node.value:
        line = name.start_mark.line + 1
        if name.tag == _TAG + "merge":
            raise LongstrideError(f"the << on line {line} is not supported; write its keys out")
        if _text(name) in values:
            raise LongstrideError(f"line {line} repeats a key of this value; keep one")
        if "--" + _text(name).replace("_", "-") in _KEY_FLAGS:
            raise LongstrideError(f"line {line} is indented, so it is part of this value; remove the indentation")
        values[_text(name)] = _json(value)
    return values


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode) or not node.tag.startswith(_TAG):
        raise LongstrideError("text is wanted here; put it in quotes")
    if not _is_unquoted(node):
        return str(node.value)
    if node.end_mark.line > node.start_mark.line:
        raise LongstrideError(
            f"the value runs on to line {node.end_mark.line + 1}; remove that line's indentation, or quote the value"
        )
    return str(node.value).strip()


def _is_unquoted(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == _TAG + "null")
