"""Prefix keys: a chain of SHA-256 digests, in which a page's key stands for everything that its contents depend on.

What holds for a whole request, such as its salt, goes into the root key. What lies at certain positions goes into the
keys of those pages, after their tokens. The first byte hashed tells the two kinds of key apart.

A page's key is what vLLM calls a `block_hash`.
"""

import json
from array import array
from collections.abc import Mapping, Sequence
from hashlib import sha256

_ROOT_TAG = b"\x00"
_PAGE_TAG = b"\x01"
_SNAPSHOT_SUFFIX = b"\x02"


def root_key(salt: str | None, lora_digest: bytes | None = None, weights_id: str = "") -> bytes:
    """Returns the parent of a request's first page.

    The device, host and disk caches all go by these keys. So this is the one place for whatever else changes a
    request's bits while an engine runs, such as an adapter or the version of weights that are updated in place. It
    must mean the same in every process. What is fixed at start-up belongs in `startup.fingerprint`.
    """
    description = {"salt": salt, "lora": lora_digest.hex() if lora_digest else None, "weights": weights_id}
    return sha256(_ROOT_TAG + json.dumps(description).encode()).digest()


def snapshot_key(page_key: bytes) -> bytes:
    """Returns the key of the state snapshot at the end of a page."""
    return page_key + _SNAPSHOT_SUFFIX


def page_keys(
    parent: bytes, token_ids: Sequence[int], page_size: int, images: Mapping[int, bytes] | None = None
) -> list[bytes]:
    """Returns the keys of the full pages of tokens that follow the page or root whose key is `parent`.

    `images` has each image's digest under the index in `token_ids` at which it begins. Others are ignored.
    """
    images_by_page: dict[int, bytes] = {}
    for index, digest in (images or {}).items():
        page_index, offset = divmod(index, page_size)
        images_by_page[page_index] = images_by_page.get(page_index, b"") + array("i", [offset]).tobytes() + digest

    words = array("i", token_ids)
    token_bytes = words.tobytes()
    page_bytes = page_size * words.itemsize

    keys = []
    for page_index, end in enumerate(range(page_bytes, len(token_bytes) + 1, page_bytes)):
        page = token_bytes[end - page_bytes : end] + images_by_page.get(page_index, b"")
        parent = sha256(_PAGE_TAG + parent + page).digest()
        keys.append(parent)
    return keys
