"""Reads a GGUF file's header: its metadata and its list of tensors."""

import math
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

from longstride.checkpoint.sources.base import RemoteFile, StoredFile, path_of
from longstride.checkpoint.tensors import TensorEntry, unreadable_file_error
from longstride.errors import LongstrideError

REDOWNLOAD_ADVICE = "delete it and download it again"

# These limits are far above what any model has, and low enough that a damaged header is refused in a moment.
_MAX_METADATA_KEYS = 2**12
_MAX_TENSORS = 2**15
_MAX_ARRAY_ITEMS = 2**21
_MAX_TEXT_BYTES = 2**27
_MAX_DIMS = 4
# A header does not state its length, so ever more of a remote file is read. A large vocabulary takes about 10 MiB.
_REMOTE_READ_STOPS = (2**16, 2**20, 2**22, 2**24, 2**26, 2**28)
_INCOMPLETE_HEADER_ERRORS = (EOFError, struct.error)

_STRING_LENGTH = struct.Struct("<Q")
_ARRAY_HEADER = struct.Struct("<IQ")  # the type and number of the items
_TYPE_NAMES = {ggml_type.value: ggml_type.name for ggml_type in GGMLQuantizationType}


class StringArray:
    """Keeps an array of strings as it is stored, which for a vocabulary takes far less memory than a list."""

    def __init__(self, data: memoryview, num_strings: int) -> None:
        offset = 0
        for _ in range(num_strings):
            [length] = _STRING_LENGTH.unpack_from(data, offset)
            offset += _STRING_LENGTH.size + length
        if offset > len(data):
            raise EOFError
        self.nbytes = offset
        self._data = bytes(data[:offset])

    def __iter__(self) -> Iterator[str]:
        offset = 0
        while offset < self.nbytes:
            [length] = _STRING_LENGTH.unpack_from(self._data, offset)
            start = offset + _STRING_LENGTH.size
            offset = start + length
            yield self._data[start:offset].decode(errors="replace")


class Header(NamedTuple):
    metadata: dict[str, Any]  # an array is a numpy array or a `StringArray`
    tensors: list[TensorEntry]  # shapes are in torch's order, and dtypes have GGUF's names


def read_header(file: StoredFile) -> Header:
    path = path_of(file)
    try:
        reader = _HeaderReader(file, file, file.stat().st_size) if isinstance(file, Path) else _read_remote(file)
        metadata = {key: _field_value(field) for key, field in reader.fields.items()}
    except OSError as error:
        raise unreadable_file_error(path, error) from None
    except (*_INCOMPLETE_HEADER_ERRORS, OverflowError):
        raise LongstrideError(
            f"{path} is truncated or damaged: it ends inside its header; {REDOWNLOAD_ADVICE}"
        ) from None
    except (ValueError, KeyError) as error:
        raise LongstrideError(f"{path} is not a GGUF file, or is damaged ({error}); {REDOWNLOAD_ADVICE}") from None
    return Header(metadata, reader.entries)


def stored_bytes(entry: TensorEntry) -> int:
    block_size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[entry.dtype]]
    return math.prod(entry.shape) // block_size * block_bytes


def read_small_tensor(file: StoredFile, entry: TensorEntry) -> bytes:
    if isinstance(file, RemoteFile):
        return file.read(entry.offset, _end_offset(entry))
    return np.fromfile(file, np.uint8, stored_bytes(entry), offset=entry.offset).tobytes()


def _read_remote(file: RemoteFile) -> "_HeaderReader":
    stops = sorted({min(stop, file.size) for stop in _REMOTE_READ_STOPS} - {0})
    with NamedTemporaryFile() as copy:  # the gguf package reads only from a path
        for stop in stops:
            copy.write(file.read(copy.tell(), stop))
            copy.flush()
            with suppress(*_INCOMPLETE_HEADER_ERRORS):
                return _HeaderReader(Path(copy.name), file.path, file.size)
    raise EOFError


def _field_value(field: ReaderField) -> Any:
    value_type = field.types[0]
    data = field.parts[-1]
    if value_type == GGUFValueType.ARRAY:
        return data[()]  # this also takes a `StringArray` out of its zero-dimensional array
    if value_type == GGUFValueType.FLOAT32:
        return float(str(data[0]))  # 0.6, not 0.6000000238
    return field.contents()


def _checked_count(count: Any, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"its header counts {count} {what}")
    return int(count)


class _HeaderReader(GGUFReader):
    """Hardens and speeds up the gguf package's reader.

    That one believes every count in the file, and makes two numpy arrays for each token, which takes many seconds.
    """

    entries: list[TensorEntry]

    def __init__(self, header_path: Path, path: Path, size: int) -> None:
        """`header_path` holds at least the beginning of the file that has this path and size."""
        self._path = path
        self._size = size
        super().__init__(header_path)

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if self.byte_order != "I":
            raise LongstrideError(f"{self._path} is big-endian, which is not supported; use a little-endian file")
        count = _checked_count(count, _MAX_TEXT_BYTES, "bytes in a text")
        if offset + count * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, count, offset)

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _checked_count(count, _MAX_METADATA_KEYS, "settings"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _checked_count(count, _MAX_TENSORS, "tensors"))

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        """Reads an array as a single part. Returns the bytes read, the parts, the data's index, and the types."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)

        item_type, num_items = _ARRAY_HEADER.unpack_from(self.data.data, orig_offs)
        num_items = _checked_count(num_items, _MAX_ARRAY_ITEMS, "items in a list")
        start = orig_offs + _ARRAY_HEADER.size

        items: StringArray | NDArray[Any]
        if item_type == GGUFValueType.STRING:
            items = StringArray(self.data.data[start : start + _MAX_TEXT_BYTES], num_items)
        elif item_type in self.gguf_scalar_to_np:
            items = self._get(start, self.gguf_scalar_to_np[item_type], num_items).copy()
        else:
            raise ValueError(f"a list has items of type {item_type}")
        return _ARRAY_HEADER.size + items.nbytes, [np.asarray(items)], [0], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """Lists the tensors in `entries`, without mapping them."""
        self.entries = [self._build_entry(int(start_offs), field) for field in fields]

        # A tensor of an unknown type has no known size. It is refused later, by its type.
        known = [entry for entry in self.entries if entry.dtype in GGMLQuantizationType.__members__]
        known.sort(key=lambda entry: entry.offset)

        needed_bytes = max(map(_end_offset, known), default=0)
        if needed_bytes > self._size:
            raise LongstrideError(
                f"{self._path} is truncated: its tensors need {needed_bytes} bytes, and it has {self._size}; "
                f"{REDOWNLOAD_ADVICE}"
            )
        for entry, next_entry in pairwise(known):
            if next_entry.offset < _end_offset(entry):
                raise ValueError(f"tensors {entry.name} and {next_entry.name} overlap")

    def _build_entry(self, data_start: int, field: ReaderField) -> TensorEntry:
        *_, dims, [type_number], [offset] = field.parts
        _checked_count(len(dims), _MAX_DIMS, f"dimensions in tensor {field.name}")
        shape = tuple(dims[::-1].tolist())
        type_name = _TYPE_NAMES.get(type_number, f"number {type_number}")

        block_size, _ = GGML_QUANT_SIZES.get(type_number, (1, 0))
        if not shape or 0 in shape or shape[-1] % block_size:
            raise ValueError(f"tensor {field.name} is {type_name} of {list(shape)}")
        return TensorEntry(self._path, data_start + int(offset), field.name, shape, type_name)


def _end_offset(entry: TensorEntry) -> int:
    return entry.offset + stored_bytes(entry)
