"""Reads a dataset of JSON objects or lines of text, however its user saved it."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from longstride.errors import LongstrideError

Item = TypeVar("Item")

_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")  # joined files have a BOM inside, and DOS tools end theirs with Ctrl-Z
_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".arrow")
_OBJECT = re.compile(r"""^[ \t\ufeff\[]*\{\s*["'][^\n]*?["']\s*:""", re.MULTILINE)


def read_records(
    file: Path, parse: Callable[[dict[str, Any]], Item], example: str, flag: str, text_key: str | None = None
) -> list[Item]:
    """`parse` gets each object with its keys in lower case. Its ValueError says what that line is or has.

    With `text_key` the file may be plain text, and each line is then an object with that one key.
    """
    items = []
    try:
        if file.suffix.lower() in _TABLES:
            raise ValueError(f"tables are not read; save it with one object a line, such as {example}")
        text = _text(file.expanduser().read_bytes())
        for line, record in _lines(text, text_key) if text_key and not _is_json(file, text) else _values(text):
            try:
                if not isinstance(record, dict):
                    raise ValueError(f"is not an object, such as {example}")
                items.append(parse({key.strip().lower(): value for key, value in record.items()}))
            except ValueError as error:
                raise ValueError(f"line {line} {error}") from None
    except OSError as error:
        raise LongstrideError(f"cannot read {file} ({error.strerror}); check {flag}") from None
    except ValueError as error:
        raise LongstrideError(f"{file}: {error}") from None
    if not items:
        raise LongstrideError(f"{file} is empty; write one object a line, such as {example}")
    return items


def _text(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        return re.sub(r"\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"line {line} is not {encoding.upper().removesuffix('-SIG')}; save it as UTF-8") from None


def _is_json(file: Path, text: str) -> bool:
    """A line anywhere that opens an object decides, so that damaged JSON is reported and not taken for text."""
    named = file.suffix.lower() in (".json", ".jsonl", ".ndjson")
    return named or bool(_OBJECT.search(text) or re.match(r'\s*\[\s*"', text))


def _lines(text: str, key: str) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(text.split("\n"), 1):
        if "\0" in line:
            raise ValueError(f"line {number} is not text; save it as UTF-8")
        if line := line.strip("\ufeff\x1a").strip():
            yield number, {key: line}


def _values(text: str) -> Iterator[tuple[int, object]]:
    """The values that follow each other or make up one array, with the line on which each starts."""
    decoder, array = json.JSONDecoder(), re.match(r"\s*\[(.*)\][\s\x1a]*\Z", text, re.DOTALL)
    start, end = array.span(1) if array else (0, len(text))
    line, counted = 1, 0
    while (gap := _BETWEEN.match(text, start, end)) and gap.end() < end:
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            record, start = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise ValueError(f"line {line} is not JSON ({error.msg.removesuffix(' at')} at {place})") from None
        yield line, record
