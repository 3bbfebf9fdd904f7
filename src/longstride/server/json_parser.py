"""Parses a request's JSON under limits on its structure, and never holds the GIL for long.

Other clients' streams need the GIL meanwhile, and so does an engine in this process.
"""

import json
from itertools import accumulate

from starlette.exceptions import HTTPException

from longstride.errors import RequestError

MAX_DEPTH = 128
MAX_VALUES = 2**20
MAX_CONTAINERS = 2**17  # each costs the garbage collector time, during which no thread runs

CHUNK_BYTES = 2**14  # other threads get a turn after each

_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{},')
_DEPTH_CHANGES = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1, ord(","): 0}


def parse_json_body(data: bytes) -> object:
    """Returns the body's value, or raises an error that names the limit or the fault."""
    checker = _StructureChecker()
    for start in range(0, len(data), CHUNK_BYTES):
        checker.add(data[start : start + CHUNK_BYTES])

    try:
        return json.loads(data.decode("utf-8-sig"), parse_int=_parse_int, parse_float=_parse_float)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None


# The parser is written in C, and gives up the GIL only inside hooks that are written in Python.


def _parse_int(text: str) -> int:
    return int(text)


def _parse_float(text: str) -> float:
    return float(text)


class _StructureChecker:
    """Counts the brackets and commas that lie outside strings, and refuses too many. It takes a body in chunks."""

    def __init__(self) -> None:
        self._pending_backslash = b""  # one that ended the last chunk, and escapes the next byte
        self._is_in_string = False
        self._depth = 0
        self._num_containers = 0
        self._num_commas = 0

    def add(self, chunk: bytes) -> None:
        punctuation = self._find_punctuation(chunk)

        changes = map(_DEPTH_CHANGES.__getitem__, punctuation)
        depths = list(accumulate(changes, initial=self._depth))
        self._depth = depths[-1]
        if max(depths) > MAX_DEPTH:
            raise RequestError(f"the body is nested more than {MAX_DEPTH} levels deep; flatten it")

        self._num_containers += punctuation.count(b"[") + punctuation.count(b"{")
        self._num_commas += punctuation.count(b",")
        num_values = self._num_containers + self._num_commas
        if self._num_containers > MAX_CONTAINERS or num_values > MAX_VALUES:
            limits = f"{MAX_VALUES:,} JSON values or {MAX_CONTAINERS:,} arrays and objects"
            raise HTTPException(413, f"the body has more than {limits}; split or shorten it")

    def _find_punctuation(self, chunk: bytes) -> bytes:
        """Returns the chunk's brackets and commas that lie outside strings."""
        chunk = self._pending_backslash + chunk
        unescaped = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._pending_backslash = b"\\" if unescaped.endswith(b"\\") else b""

        # The stretches between quotes lie inside and outside strings by turns.
        stretches = unescaped.translate(None, _NOT_STRUCTURE).split(b'"')
        first_outside = 1 if self._is_in_string else 0
        num_quotes = len(stretches) - 1
        if num_quotes % 2:
            self._is_in_string = not self._is_in_string
        return b"".join(stretches[first_outside::2])
