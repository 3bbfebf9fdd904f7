"""The folders in which Longstride keeps files that are safe to delete."""

import os
import secrets
import stat
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

_DIGEST_BYTES = sha256().digest_size


def cache_folder(name: str) -> Path:
    """Returns a subfolder of the cache, which may not exist yet."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("LONGSTRIDE_CACHE") or Path(cache_home, "longstride")
    return Path(root, name)


def private_folder(cache_dir: Path) -> Path:
    """Returns this user's own part of --prefix-cache-dir, and creates it if need be. It may raise `OSError`."""
    cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = cache_dir / f"longstride-{os.geteuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)

    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} is not a folder of this user's")
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        folder.chmod(0o700)
    return folder


def write_checked(file: Path, data: bytes) -> None:
    """Atomically replaces a file with the data and its checksum. A cache that cannot be written is left as it is."""
    temporary_file = file.with_suffix(f".{secrets.token_hex(8)}")
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_file.write_bytes(data + sha256(data).digest())
            temporary_file.replace(file)
        finally:
            temporary_file.unlink(missing_ok=True)


def read_checked(file: Path) -> bytes | None:
    """Returns the data that `write_checked` stored, or None if the file is missing or damaged in any way."""
    try:
        stored = file.read_bytes()
    except OSError:
        return None
    data = stored[:-_DIGEST_BYTES]
    digest = stored[-_DIGEST_BYTES:]
    return data if digest == sha256(data).digest() else None
