"""Where Longstride keeps files that are safe to delete."""

import os
import secrets
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

_DIGEST_BYTES = sha256().digest_size


def cache_folder(part: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "longstride")
    return Path(os.environ.get("LONGSTRIDE_CACHE") or usual, part)


def write_checked(file: Path, data: bytes) -> None:
    """Replaces a file at once by the data and its digest. A cache that cannot be written is left as it is."""
    partial = file.with_suffix(f".{secrets.token_hex(8)}")
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(data + sha256(data).digest())
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


def read_checked(file: Path) -> bytes | None:
    """The data that `write_checked` stored, or None if the file is missing or damaged in any way."""
    try:
        stored = file.read_bytes()
    except OSError:
        return None
    data = stored[:-_DIGEST_BYTES]
    return data if stored[-_DIGEST_BYTES:] == sha256(data).digest() else None
