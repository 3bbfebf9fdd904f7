"""The settings and the list of tensors in a GGUF file."""

import math
import struct
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

from longstride.checkpoint.tensors import Entry
from longstride.errors import LongstrideError
from longstride.platform.memory import is_out_of_memory

AGAIN = "delete it and download it again"
# Far more than any model has, and few enough to read in a moment.
MOST_SETTINGS, MOST_TENSORS, MOST_ITEMS, MOST_TEXT = 2**12, 2**15, 2**21, 2**27

_LENGTH = struct.Struct("<Q")
_TYPE_NAMES = {type.value: type.name for type in GGMLQuantizationType}


class Strings:
    """A list as it is stored, which for a vocabulary takes far less memory."""

    def __init__(self, data: memoryview, count: int) -> None:
        end, length = 0, _LENGTH.unpack_from
        for _ in range(count):
            end += 8 + length(data, end)[0]
        self.nbytes, self._data = end, bytes(data[:end])

    def __iter__(self) -> Iterator[str]:
        data, end, length = self._data, 0, _LENGTH.unpack_from
        while end < len(data):
            start, end = end + 8, end + 8 + length(data, end)[0]
            yield data[start:end].decode(errors="replace")


class Header(NamedTuple):
    settings: dict[str, Any]  # a list is an array or `Strings`
    tensors: list[Entry]  # shapes are in torch's order, and types have GGUF's names


def read_header(file: Path) -> Header:
    try:
        reader = _Reader(file)
        return Header({key: _value(field) for key, field in reader.fields.items()}, reader.entries)
    except OSError as error:
        if is_out_of_memory(error):
            raise
        raise LongstrideError(f"cannot read {file}: {error}; check its permissions") from None
    except (EOFError, struct.error, OverflowError):
        raise LongstrideError(f"{file} is truncated or damaged: it ends inside its header; {AGAIN}") from None
    except (ValueError, KeyError) as error:
        raise LongstrideError(f"{file} is not a GGUF file, or is damaged ({error}); {AGAIN}") from None


def stored_bytes(entry: Entry) -> int:
    weights, nbytes = GGML_QUANT_SIZES[GGMLQuantizationType[entry.dtype]]
    return math.prod(entry.shape) // weights * nbytes


def _value(field: ReaderField) -> Any:
    if field.types[0] == GGUFValueType.ARRAY:
        return field.parts[-1][()]
    if field.types[0] == GGUFValueType.FLOAT32:  # 0.6, not 0.6000000238
        return float(str(field.parts[-1][0]))
    return field.contents()


def _at_most(count: Any, most: int, what: str) -> int:
    if count > most:
        raise ValueError(f"its header counts {count} {what}")
    return int(count)


class _Reader(GGUFReader):
    """The package's own believes every count, and makes two arrays for each token, which takes many seconds."""

    def __init__(self, file: Path) -> None:
        self._file = file
        super().__init__(file)

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if self.byte_order != "I":
            raise LongstrideError(f"{self._file} is big-endian, which is not supported; use a little-endian file")
        if offset + _at_most(count, MOST_TEXT, "bytes in a text") * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _at_most(count, MOST_SETTINGS, "settings"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _at_most(count, MOST_TENSORS, "tensors"))

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        type, count = struct.unpack_from("<IQ", self.data.data, orig_offs)
        start, count = orig_offs + 12, _at_most(count, MOST_ITEMS, "items in a list")
        items: Strings | NDArray[Any]
        if type == GGUFValueType.STRING:
            items = Strings(self.data.data[start : start + MOST_TEXT], count)
        elif type in self.gguf_scalar_to_np:
            items = self._get(start, self.gguf_scalar_to_np[type], count).copy()
        else:
            raise ValueError(f"a list has items of type {type}")
        return 12 + items.nbytes, [np.asarray(items)], [0], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.entries = [self._entry(int(start_offs), field) for field in fields]
        known = [entry for entry in self.entries if entry.dtype in GGMLQuantizationType.__members__]
        spans = sorted((entry.offset, entry.offset + stored_bytes(entry), entry.name) for entry in known)
        if (end := max((end for _, end, _ in spans), default=0)) > len(self.data):
            raise LongstrideError(
                f"{self._file} is truncated: its tensors need {end} bytes, and it has {len(self.data)}; {AGAIN}"
            )
        for (_, end, name), (start, _, other) in pairwise(spans):
            if start < end:
                raise ValueError(f"tensors {name} and {other} overlap")

    def _entry(self, start: int, field: ReaderField) -> Entry:
        *_, sizes, [number], [offset] = field.parts
        _at_most(len(sizes), 4, f"dimensions in tensor {field.name}")
        shape, type = tuple(sizes[::-1].tolist()), _TYPE_NAMES.get(number, f"number {number}")
        block, _ = GGML_QUANT_SIZES.get(number, (1, 0))
        if not shape or 0 in shape or shape[-1] % block:
            raise ValueError(f"tensor {field.name} is {type} of {list(shape)}")
        return Entry(self._file, start + int(offset), field.name, shape, type)
