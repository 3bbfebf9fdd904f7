"""Prefix keys: a chain of SHA-256 digests, in which a page's key stands for everything that its contents depend on.

What holds for a whole request, such as its salt, goes into the root key. What lies at certain positions goes into the
keys of those pages, after their tokens. The first byte hashed tells the two kinds of key apart.
"""

import json
from array import array
from collections.abc import Sequence
from hashlib import sha256

_ROOT = b"\x00"
_PAGE = b"\x01"


def root_key(salt: str | None) -> bytes:
    """The parent of a request's first page."""
    return sha256(_ROOT + json.dumps({"salt": salt}).encode()).digest()


def page_keys(parent: bytes, tokens: Sequence[int], page_size: int) -> list[bytes]:
    """The keys of the whole pages of tokens that follow the page or root whose key is `parent`."""
    words = array("i", tokens)
    data = words.tobytes()
    page_bytes = page_size * words.itemsize
    keys = []
    for end in range(page_bytes, len(data) + 1, page_bytes):
        parent = sha256(_PAGE + parent + data[end - page_bytes : end]).digest()
        keys.append(parent)
    return keys
