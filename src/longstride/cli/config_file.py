"""Reads the YAML file of --config.

It works on PyYAML's nodes, which keep each value's text and line, and repeated names. So `012345` and `no` stay as they
were typed. No error quotes a value, since it may be an API key.
"""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from longstride.cli.compat.reader import ConfigEntry
from longstride.cli.secrets import SECRET_FLAGS
from longstride.config.error_collector import ErrorCollector
from longstride.config.fields import to_flag
from longstride.config.json_options import parse_json_or_text
from longstride.errors import LongstrideError

_STANDARD_TAG_PREFIX = "tag:yaml.org,2002:"
_KEY_FLAGS = (*SECRET_FLAGS, "--api-key-file")


def read_config_file(path: str, errors: ErrorCollector) -> list[ConfigEntry]:
    """Returns the file's well-formed entries, and reports the others to `errors`."""
    pairs = []
    with errors.collect():
        pairs = _read_top_mapping(path)

    entries = []
    for name_node, value_node in pairs:
        location = f"{path}, line {_line_number(name_node)}: "
        with errors.collect(location):
            name = "--" + _to_text(name_node).lstrip("-")
            entries.append(ConfigEntry(location, name, _to_flag_values(name, value_node)))
    return entries


def _read_top_mapping(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    root = _compose(path)
    if root is None or _has_tag(root, "null"):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise LongstrideError(f"{path} must give one flag a line, such as `max-model-len: 8192`")
    return list(root.value)


def _compose(path: str) -> yaml.Node | None:
    """Parses the file. PyYAML is given its bytes, and decodes UTF-8 and UTF-16 itself."""
    try:
        content = Path(os.path.expanduser(path)).read_bytes()
        return yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise LongstrideError(f"cannot read {path} ({error.strerror}); check --config") from None
    except yaml.MarkedYAMLError as error:
        marks = (error.context_mark, error.problem_mark)
        line_numbers = sorted({mark.line + 1 for mark in marks if mark})
        raise LongstrideError(
            f"{path} is not YAML at line {' or '.join(map(str, line_numbers))}; write `flag: value` with a plain "
            "space, indent flags alike and without tabs, and quote a value that holds punctuation"
        ) from None
    except yaml.YAMLError:
        raise LongstrideError(f"{path} is not UTF-8 text, or holds a control character; save it as UTF-8") from None
    except RecursionError:
        raise LongstrideError(f"{path} is nested too deeply; give one flag a line") from None


def _to_flag_values(name: str, node: yaml.Node) -> list[str]:
    """Returns a flag's values as a command line would give them. A null gives none, which leaves the flag out."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if name.replace("_", "-") in _KEY_FLAGS:
        return _to_keys(items)

    values = []
    for item in items:
        if not isinstance(item, yaml.ScalarNode):
            values.append(_to_json_text(item))
        elif not _has_tag(item, "null"):
            values.append(_to_text(item))
    return values


def _to_keys(items: list[yaml.Node]) -> list[str]:
    """Leaving a missing key out would leave the server open, so it becomes a blank one, which is refused."""
    if not items:
        return [""]
    return ["" if _has_tag(item, "null") else _to_text(item) for item in items]


def _to_json_text(node: yaml.Node) -> str:
    try:
        return json.dumps(_to_json(node))
    except RecursionError:
        raise LongstrideError("the value contains itself; write it out") from None


def _to_json(node: yaml.Node) -> Any:
    """Converts part of a JSON flag's value. Here, unlike at the top level, numbers and booleans have their types."""
    if isinstance(node, yaml.SequenceNode):
        return [_to_json(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _to_json_object(node)

    text = _to_text(node)
    if _has_tag(node, "null"):
        return None
    if _has_tag(node, "bool"):
        return text.lower() in ("true", "yes", "on")
    if _is_unquoted(node):
        return parse_json_or_text(text)
    return text


def _to_json_object(node: yaml.MappingNode) -> dict[str, Any]:
    json_object: dict[str, Any] = {}
    for key_node, value_node in node.value:
        line = _line_number(key_node)
        if _has_tag(key_node, "merge"):
            raise LongstrideError(f"the << on line {line} is not supported; write its keys out")

        key = _to_text(key_node)
        if key in json_object:
            raise LongstrideError(f"line {line} repeats a key of this value; keep one")
        if to_flag(key) in _KEY_FLAGS:
            raise LongstrideError(f"line {line} is indented, so it is part of this value; remove the indentation")
        json_object[key] = _to_json(value_node)
    return json_object


def _to_text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode) or not node.tag.startswith(_STANDARD_TAG_PREFIX):
        raise LongstrideError("text is wanted here; put it in quotes")

    text: str = node.value
    if not _is_unquoted(node):
        return text

    last_line = node.end_mark.line + 1
    if last_line > _line_number(node):
        raise LongstrideError(
            f"the value runs on to line {last_line}; remove that line's indentation, or quote the value"
        )
    return text.strip()


def _is_unquoted(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None


def _has_tag(node: yaml.Node, tag: str) -> bool:
    return bool(node.tag == _STANDARD_TAG_PREFIX + tag)


def _line_number(node: yaml.Node) -> int:
    return int(node.start_mark.line + 1)
