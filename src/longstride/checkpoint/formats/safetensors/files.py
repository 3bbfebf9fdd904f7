"""Finds a model's safetensors files, and reads their headers."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from longstride.checkpoint.sources.base import FileSource
from longstride.checkpoint.tensors import (
    MULTIMODAL_PREFIX,
    TEXT_ONLY_PREFIX,
    TensorEntry,
    TensorIndex,
    unreadable_file_error,
)
from longstride.errors import LongstrideError

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_LENGTH_BYTES = 8  # a file begins with the length of its JSON header


class SafetensorsIndex(TensorIndex):
    """Lists the tensors of some safetensors files, under the names that they have in a text-only model."""

    def __init__(self, paths: list[Path], error_prefix: str = "") -> None:
        super().__init__(paths, error_prefix)
        for path in paths:
            for entry in _read_header(path):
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


def find_weight_files(source: FileSource) -> list[Path]:
    """Returns the weight files, and downloads those that are not cached.

    As in transformers, a single file wins over an index, which an earlier save may have left behind. An index that
    lists the single file adds the other files that exist, such as an MTP layer's.
    """
    shard_files = _read_shard_names(source)
    single_file = source.find(WEIGHTS_FILE)

    if single_file and WEIGHTS_FILE in shard_files:
        paths = [source.find(file) for file in shard_files]
        return [path for path in paths if path]
    if single_file:
        return [single_file]
    if shard_files:
        return [source.require(file) for file in shard_files]
    raise source.missing_file_error(
        f"{WEIGHTS_FILE} or {INDEX_FILE} with a weight_map (--load-format dummy needs no weights)"
    )


def _read_shard_names(source: FileSource) -> list[str]:
    weight_map = source.read_json(INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        return []
    return sorted({str(file) for file in weight_map.values()})


def _read_header(path: Path) -> list[TensorEntry]:
    """Lists a file's tensors.

    The safetensors package only validates the file. It cannot release a part of an open file, and opening the file
    again for each tensor would parse every entry again.
    """
    try:
        # The "pt" framework would reserve memory for the whole file.
        with safe_open(path, "np"), path.open("rb") as stream:
            header_length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            header = json.loads(stream.read(header_length))
    except SafetensorError as error:
        raise LongstrideError(f"{path} is truncated or damaged ({error}); delete it and download it again") from None
    except OSError as error:
        raise unreadable_file_error(path, error) from None

    header.pop("__metadata__", None)
    data_start = _LENGTH_BYTES + header_length
    entries = []
    for name, info in header.items():
        offset = data_start + info["data_offsets"][0]
        entries.append(TensorEntry(path, offset, name, tuple(info["shape"]), info["dtype"]))
    return entries
