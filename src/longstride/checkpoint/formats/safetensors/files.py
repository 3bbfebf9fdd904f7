"""Finds a model's safetensors files, and reads their headers."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError, safe_open

from longstride.checkpoint.formats.safetensors.shard_index import INDEX_FILE, read_shard_names
from longstride.checkpoint.sources.base import FileSource, RemoteFile, StoredFile
from longstride.checkpoint.tensors import (
    MULTIMODAL_PREFIX,
    TEXT_ONLY_PREFIX,
    TensorEntry,
    TensorIndex,
    unreadable_file_error,
)
from longstride.errors import LongstrideError

WEIGHTS_FILE = "model.safetensors"

_LENGTH_BYTES = 8  # a file begins with the length of its JSON header
_MAX_HEADER_BYTES = 10**8  # the format's own limit
_NUM_PARALLEL_REQUESTS = 8


class SafetensorsIndex(TensorIndex):
    """Lists the tensors of some safetensors files, under the names that they have in a text-only model."""

    def __init__(self, files: Sequence[StoredFile], error_prefix: str = "") -> None:
        super().__init__(files, error_prefix)
        if self.is_preview:
            with ThreadPoolExecutor(_NUM_PARALLEL_REQUESTS) as pool:
                headers = list(pool.map(_read_header, files))
        else:
            headers = [_read_header(file) for file in files]

        for header in headers:
            for entry in header:
                self._add(entry)

    def _add(self, entry: TensorEntry) -> None:
        name = entry.name.replace(MULTIMODAL_PREFIX, TEXT_ONLY_PREFIX, 1)
        if name in self.entries:
            other_file = self.entries[name].file
            raise LongstrideError(f"tensor {entry.name} is in both {other_file} and {entry.file}; save the model again")

        self.entries[name] = entry
        if entry.name.startswith(MULTIMODAL_PREFIX):
            self._stored_prefix = MULTIMODAL_PREFIX


def has_local_weights(source: FileSource) -> bool:
    """Tells whether the weights, or at least their index, are already on this machine."""
    return any(source.find(file, download=False) for file in (WEIGHTS_FILE, INDEX_FILE))


def find_weight_files(source: FileSource, *, download: bool = True) -> list[StoredFile]:
    """Returns the weight files. Those that are not cached are downloaded, or else left on their server.

    As in transformers, a single file wins over an index, which an earlier save may have left behind. An index that
    lists the single file adds the other files that exist, such as an MTP layer's.
    """
    shard_files = read_shard_names(source)
    find: Callable[[str], StoredFile | None] = source.find if download else source.locate

    def require(name: str) -> StoredFile:
        file = find(name)
        if file is None:
            raise source.missing_file_error(name)
        return file

    single_file = find(WEIGHTS_FILE)
    if single_file and WEIGHTS_FILE in shard_files:
        files = [find(name) for name in shard_files]
        return [file for file in files if file]
    if single_file:
        return [single_file]
    if shard_files:
        return [require(name) for name in shard_files]
    raise source.missing_file_error(
        f"{WEIGHTS_FILE} or {INDEX_FILE} with a weight_map (--load-format dummy needs no weights)"
    )


def _read_header(file: StoredFile) -> list[TensorEntry]:
    return _read_local_header(file) if isinstance(file, Path) else _read_remote_header(file)


def _read_remote_header(file: RemoteFile) -> list[TensorEntry]:
    damage_error = LongstrideError(f"{file.path} is damaged on the hub; use another revision or model")
    if file.size < _LENGTH_BYTES:
        raise damage_error
    header_length = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    if not 0 < header_length <= min(_MAX_HEADER_BYTES, file.size - _LENGTH_BYTES):
        raise damage_error

    header = file.read(_LENGTH_BYTES, _LENGTH_BYTES + header_length)
    try:
        return _parse_header(file.path, header)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise damage_error from None


def _read_local_header(path: Path) -> list[TensorEntry]:
    """Lists a file's tensors.

    The safetensors package only validates the file. It cannot release a part of an open file, and opening the file
    again for each tensor would parse every entry again.
    """
    try:
        # The "pt" framework would reserve memory for the whole file.
        with safe_open(path, "np"), path.open("rb") as stream:
            header_length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            header = stream.read(header_length)
    except SafetensorError as error:
        raise LongstrideError(f"{path} is truncated or damaged ({error}); delete it and download it again") from None
    except OSError as error:
        raise unreadable_file_error(path, error) from None

    return _parse_header(path, header)


def _parse_header(path: Path, header: bytes) -> list[TensorEntry]:
    tensors = json.loads(header)
    tensors.pop("__metadata__", None)
    data_start = _LENGTH_BYTES + len(header)
    entries = []
    for name, info in tensors.items():
        offset = data_start + info["data_offsets"][0]
        entries.append(TensorEntry(path, offset, name, tuple(info["shape"]), info["dtype"]))
    return entries
