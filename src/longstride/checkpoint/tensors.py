"""A checkpoint's tensors, read a few rows at a time."""

import json
import math
import mmap
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from copy import copy
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from longstride.checkpoint.mapped import WeightFile
from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError
from longstride.platform.memory import is_out_of_memory

Shape = tuple[int, ...]

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
TEXT_ONLY, MULTIMODAL = "model.", "model.language_model."
FLOATS, INDICES = ("BF16", "F16", "F32"), ("I32", "I64")
MISFIT = "use the config.json that was saved with these weights, or download the model again"

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}


def slices(shape: Shape, elements: int = 2**20) -> Iterator[tuple[int, int]]:
    """Ranges of rows of about that many elements."""
    step = max(64, elements // math.prod(shape[1:]) // 64 * 64)
    return ((start, min(start + step, shape[0])) for start in range(0, shape[0], step))


class Entry(NamedTuple):
    file: Path
    offset: int
    name: str
    shape: Shape
    dtype: str


class Tensors:
    """safetensors files, sharded or not, under the names of the text-only layout. Errors begin with `owner`."""

    def __init__(self, files: list[Path], owner: str = "") -> None:
        self.entries: dict[str, Entry] = {}
        self._owner = owner
        self.files = {file: WeightFile(file) for file in files}
        for file in files:
            for entry in _read_header(file):
                twin = self.entries.setdefault(entry.name.replace(MULTIMODAL, TEXT_ONLY, 1), entry)
                if twin is not entry:
                    raise LongstrideError(
                        f"tensor {entry.name} is in both {twin.file} and {file}; save the model again"
                    )
        self._prefix = MULTIMODAL if any(e.name.startswith(MULTIMODAL) for e in self.entries.values()) else TEXT_ONLY

    def renamed(self, rename: Callable[[str], str | None]) -> Self:
        """The same tensors under other names, without those that get none."""
        other = copy(self)
        other.entries = {}
        for name, entry in self.entries.items():
            if (new := rename(name)) and (twin := other.entries.setdefault(new, entry)) is not entry:
                raise self.refuse(name, f"is also stored as {twin.name}", "save the model again")
        return other

    def refuse(self, name: str, problem: str, advice: str = MISFIT) -> LongstrideError:
        stored = self.entries[name].name if name in self.entries else name.replace(TEXT_ONLY, self._prefix, 1)
        return LongstrideError(f"{self._owner}tensor {stored} {problem}; {advice}")

    def misfit(self, name: str, shape: Shape, dtypes: Collection[str] = FLOATS) -> str | None:
        """What is wrong with a tensor, if anything. Dimensions of 1 do not count."""
        entry = self.entries.get(name)
        if entry is None:
            return "is missing"
        if entry.dtype not in dtypes:
            return f"is {entry.dtype}, not {' or '.join(dtypes)}"
        if entry.shape != shape and [n for n in entry.shape if n != 1] != [n for n in shape if n != 1]:
            return f"is {list(entry.shape)}, not {list(shape)}"
        return None

    def require(self, name: str, shape: Shape, dtypes: Collection[str] = FLOATS) -> None:
        if problem := self.misfit(name, shape, dtypes):
            raise self.refuse(name, problem)

    def view(self, name: str, scattered: bool = False) -> Tensor:
        """A tensor that is read as it is touched. Its pages count as this process's memory until it is dropped.

        A `scattered` one must not be written. In return the system reserves no memory for it, and does not read ahead.
        """
        entry = self.entries[name]
        dtype, lead = _DTYPES[entry.dtype], entry.offset % mmap.ALLOCATIONGRANULARITY
        file = self.files[entry.file]
        map_part = file.map_table if scattered else file.map
        pages = map_part(entry.offset - lead, lead + math.prod(entry.shape) * dtype.itemsize)
        aligned = pages if lead % dtype.itemsize == 0 else bytearray(memoryview(pages)[lead:])
        with warnings.catch_warnings(action="ignore") if scattered else nullcontext():  # torch has no read-only tensors
            return torch.frombuffer(aligned, dtype=dtype, offset=lead if aligned is pages else 0).view(entry.shape)

    def check_unchanged(self) -> None:
        """Raises if any file has changed since its header was read."""
        for file in self.files.values():
            file.check()

    def mapped_files(self) -> list[WeightFile]:
        """The files that steps still read after loading."""
        return [file for file in self.files.values() if file.descriptor is not None]

    def stack(self, names: list[str], shape: Shape, part: tuple[slice, ...] = ()) -> Tensor:
        """The same part of several tensors of one shape and type, joined along its first dimension."""
        first = self.view(names[0]).view(shape)[part]
        if len(names) == 1:
            return first
        joined = first.new_empty(len(names), *first.shape)
        for target, name in zip(joined, names, strict=True):  # one at a time, since a view holds a file open
            target.copy_(self.view(name).view(shape)[part])
        return joined.flatten(0, 1)


def find_files(source: ModelSource) -> list[Path]:
    """The weight files. As in transformers, a single file wins over an index, which an earlier save may have left.

    An index that lists the single file adds those beside it, such as a draft layer's.
    """
    weight_map = source.json(INDEX).get("weight_map")
    shards = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if single := source.find(SINGLE):
        return [path for path in map(source.find, shards) if path] if SINGLE in shards else [single]
    if not shards:
        raise source.lacks(f"{SINGLE} or {INDEX} with a weight_map (--load-format dummy needs no weights)")
    return [source.require(file) for file in shards]


def _read_header(file: Path) -> list[Entry]:
    """safetensors checks the file. It cannot release a part of one, and opening it again parses every entry again."""
    try:
        with safe_open(file, "np"), file.open("rb") as stream:  # "pt" would reserve memory for the whole file
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
    except SafetensorError as error:
        raise LongstrideError(f"{file} is truncated or damaged ({error}); delete it and download it again") from None
    except OSError as error:
        if is_out_of_memory(error):
            raise
        raise LongstrideError(f"cannot read {file}: {error}; check its permissions") from None
    header.pop("__metadata__", None)
    return [
        Entry(file, 8 + length + entry["data_offsets"][0], name, tuple(entry["shape"]), entry["dtype"])
        for name, entry in header.items()
    ]
