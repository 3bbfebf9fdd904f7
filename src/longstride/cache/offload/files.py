"""The disk cache's files: DIR/longstride-UID/FINGERPRINT/KEY, each with an item's bytes and then a checksum.

The checksum also covers the fingerprint and the key, so a file under another's name fails it. A file appears by a
rename, and its modification time says when it was last used. Nothing is locked or synced: whatever another server, a
kill or a power cut does to a file, reading it gives the right bytes or a miss.
"""

import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from longstride.cache.offload.copier import Bytes
from longstride.platform.user_cache import private_folder

CHECKSUM_BYTES = 16
# A writer takes 1/20 of the size limit between two trims, and a trim leaves room for two such writers.
WRITES_PER_LIMIT = 20
NUM_WRITERS_WITH_ROOM = 2
ABANDONED_SECONDS = 600  # after which a temporary file is taken for that of a killed server

_FOLDER_NAME = re.compile(r"[0-9a-f]{32}")
_FILE_NAME = re.compile(r"[0-9a-f]{64,66}(?P<temporary>\.[0-9a-f]{16})?")


class StoredFile(NamedTuple):
    """A file of any model's cache. They sort from the least recently used."""

    last_used_ns: int
    path: str
    num_bytes: int
    is_temporary: bool


def list_stored_files(root: Path) -> list[StoredFile]:
    """Lists the files of all models under a private folder. Any that we would not have named so are left alone."""
    files = []
    for folder in _entries(root):
        if not _FOLDER_NAME.fullmatch(folder.name) or not folder.is_dir(follow_symlinks=False):
            continue
        for entry in _entries(Path(folder.path)):
            name = _FILE_NAME.fullmatch(entry.name)
            if name is None:
                continue
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                files.append(StoredFile(status.st_mtime_ns, entry.path, status.st_size, bool(name["temporary"])))
    return files


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        yield from entries


class CacheFiles:
    """The files of one rank of one model. Any thread may read them or ask for a key, and one thread does the rest.

    `max_bytes` limits all models' files together, and `num_local_ranks` of these write to the folder for one server.
    """

    def __init__(self, cache_dir: Path, fingerprint: bytes, max_bytes: int, num_local_ranks: int = 1) -> None:
        self.max_bytes = max_bytes
        self.num_bytes = 0  # of all models, at the last trim and written here since
        self._cache_dir = cache_dir
        self._fingerprint = fingerprint
        self._folder = private_folder(cache_dir) / fingerprint.hex()[:32]
        self._num_local_ranks = num_local_ranks
        self._bytes_until_trim = 0
        self._names: set[str] = set()  # so that looking a key up never waits for the disk
        self.trim()

    def __contains__(self, key: bytes) -> bool:
        return key.hex() in self._names

    def read(self, key: bytes, buffer: Bytes) -> bool:
        """Fills the buffer from a key's file. Returns False if that is missing, damaged or not this user's."""
        checksum = bytearray(CHECKSUM_BYTES)
        try:
            fd = os.open(self._path(key), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                status = os.fstat(fd)
                num_read = os.readv(fd, [buffer.data, checksum])
            finally:
                os.close(fd)
        except OSError:
            return False

        is_whole = num_read == status.st_size == len(buffer) + CHECKSUM_BYTES
        return is_whole and status.st_uid == os.geteuid() and checksum == self._checksum(key, buffer)

    def touch(self, key: bytes, last_used_ns: int) -> bool:
        """Sets when a key's file was last used. Returns False if there is none."""
        try:
            os.utime(self._path(key), ns=(last_used_ns, last_used_ns), follow_symlinks=False)
        except OSError:
            self._names.discard(key.hex())
            return False
        self._names.add(key.hex())
        return True

    def create_folder(self) -> None:
        """Comes before a run of writes, since anyone may have deleted the cache."""
        private_folder(self._cache_dir)
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def write(self, key: bytes, data: Bytes, last_used_ns: int) -> None:
        """Raises `OSError` if the file cannot be written, and leaves nothing of it."""
        num_bytes = len(data) + CHECKSUM_BYTES
        if num_bytes * self._num_local_ranks > self.max_bytes:
            return
        if num_bytes > self._bytes_until_trim:
            self.trim(num_bytes)

        path = self._path(key)
        temporary_path = f"{path}.{secrets.token_hex(8)}"
        try:
            with open(temporary_path, "xb", opener=_open_private) as file:
                file.write(data.data)
                file.write(self._checksum(key, data))
            os.replace(temporary_path, path)
        except OSError:
            _unlink(temporary_path)
            raise

        self.touch(key, last_used_ns)
        self._bytes_until_trim -= num_bytes
        self.num_bytes += num_bytes

    def forget(self, key: bytes) -> None:
        """Stops a key from being found. Any thread may call it, ahead of `delete`."""
        self._names.discard(key.hex())

    def delete(self, key: bytes) -> None:
        self.forget(key)
        _unlink(self._path(key))

    def delete_all(self) -> None:
        for entry in _entries(self._folder):
            if _FILE_NAME.fullmatch(entry.name):
                _unlink(entry.path)
        self.trim()

    def refresh(self) -> None:
        """Finds the files that other servers have written or deleted."""
        try:
            self._names = set(os.listdir(self._folder))
        except OSError:
            self._names = set()

    def trim(self, next_file_bytes: int = 0) -> None:
        """Deletes the least recently used files of all models, until there is room for the next run of writes."""
        self._bytes_until_trim = max(self.max_bytes // WRITES_PER_LIMIT // self._num_local_ranks, next_file_bytes)
        max_kept_bytes = self.max_bytes - self._bytes_until_trim * self._num_local_ranks * NUM_WRITERS_WITH_ROOM
        abandoned_ns = time.time_ns() - ABANDONED_SECONDS * 10**9

        files = sorted(list_stored_files(self._folder.parent))
        num_bytes = sum(file.num_bytes for file in files)
        for file in files:
            is_abandoned = file.is_temporary and file.last_used_ns < abandoned_ns
            if num_bytes > max_kept_bytes or is_abandoned:
                _unlink(file.path)
                num_bytes -= file.num_bytes
        self.num_bytes = num_bytes
        self.refresh()

    def _path(self, key: bytes) -> str:
        return f"{self._folder}/{key.hex()}"

    def _checksum(self, key: bytes, data: Bytes) -> bytes:
        checksum = xxhash.xxh3_128(self._fingerprint + key)
        checksum.update(data.data)
        return checksum.digest()


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _unlink(path: str) -> None:
    with suppress(OSError):  # another server may have been first
        os.unlink(path)
