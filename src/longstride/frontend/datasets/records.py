"""Reads a dataset of JSON objects or lines of text, however its user saved it."""

import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from longstride.errors import LongstrideError

Item = TypeVar("Item")

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".arrow")

# Joined files have a byte-order mark inside, and DOS tools end theirs with Ctrl-Z.
_FILE_MARKS = "\ufeff\x1a"
_BETWEEN_VALUES = re.compile(rf"[\s,{_FILE_MARKS}]*")
_WHOLE_ARRAY = re.compile(r"\s*\[(.*)\][\s\x1a]*\Z", re.DOTALL)
_OBJECT_START = re.compile(r"""^[ \t\ufeff\[]*\{\s*["'][^\n]*?["']\s*:""", re.MULTILINE)
_STRING_ARRAY_START = re.compile(r'\s*\[\s*"')


class _Record(NamedTuple):
    line_number: int
    value: object


def read_records(
    file: Path,
    parse: Callable[[dict[str, Any]], Item],
    example: str,
    flag: str,
    text_key: str | None = None,
) -> list[Item]:
    """Reads a file of JSON objects, and returns what `parse` makes of each.

    `parse` gets an object with its keys in lower case. The message of its `ValueError` follows "line N" in the error.
    Errors show `example` as a good line, and `flag` as the option that named the file. With `text_key` the file may be
    plain text, and each line is then an object with that one key.
    """
    try:
        if file.suffix.lower() in _TABLE_SUFFIXES:
            raise ValueError(f"tables are not read; save it with one object a line, such as {example}")
        text = _read_text(file)
        is_plain_text = not _is_json(file, text)
        records = _text_lines(text, text_key) if text_key and is_plain_text else _json_values(text)
        items = [_parse_record(record, parse, example) for record in records]
    except OSError as error:
        raise LongstrideError(f"cannot read {file} ({error.strerror}); check {flag}") from None
    except ValueError as error:
        raise LongstrideError(f"{file}: {error}") from None

    if not items:
        raise LongstrideError(f"{file} is empty; write one object a line, such as {example}")
    return items


def _read_text(file: Path) -> str:
    """Decodes a file as `json.loads` decodes bytes, so UTF-8, UTF-16 and UTF-32 are read with any line ending."""
    data = file.expanduser().read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding=json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        text_before = error.object[: error.start].decode(error.encoding)
        line_number = text_before.count("\n") + 1
        raise ValueError(f"line {line_number} is not {error.encoding.upper()}; save it as UTF-8") from None


def _is_json(file: Path, text: str) -> bool:
    """Any line that opens an object decides, so that damaged JSON is reported and not taken for text."""
    if file.suffix.lower() in _JSON_SUFFIXES:
        return True
    return bool(_OBJECT_START.search(text) or _STRING_ARRAY_START.match(text))


def _parse_record(record: _Record, parse: Callable[[dict[str, Any]], Item], example: str) -> Item:
    if not isinstance(record.value, dict):
        raise ValueError(f"line {record.line_number} is not an object, such as {example}")
    fields = {key.strip().lower(): value for key, value in record.value.items()}
    try:
        return parse(fields)
    except ValueError as error:
        raise ValueError(f"line {record.line_number} {error}") from None


def _text_lines(text: str, key: str) -> Iterator[_Record]:
    """Yields each line that is not blank as an object with that key."""
    for line_number, line in enumerate(text.split("\n"), start=1):
        if "\0" in line:
            raise ValueError(f"line {line_number} is not text; save it as UTF-8")
        content = line.strip(_FILE_MARKS).strip()
        if content:
            yield _Record(line_number, {key: content})


def _json_values(text: str) -> Iterator[_Record]:
    """Yields the JSON values that follow each other, or that make up one array."""
    decoder = json.JSONDecoder()
    array = _WHOLE_ARRAY.match(text)
    position, end = array.span(1) if array else (0, len(text))

    line_number = 1
    previous_start = 0
    while True:
        gap = _BETWEEN_VALUES.match(text, position, end)
        if gap is None or gap.end() >= end:
            return
        start = gap.end()
        line_number += text.count("\n", previous_start, start)
        previous_start = start

        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise ValueError(f"line {line_number} is not JSON ({cause})") from None
        yield _Record(line_number, value)
