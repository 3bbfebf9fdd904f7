"""An index of the tensors in a checkpoint's files, which maps each tensor when it is read."""

import math
import mmap
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from longstride.checkpoint.mapped import WeightFile
from longstride.checkpoint.sources.base import StoredFile
from longstride.errors import LongstrideError
from longstride.platform.memory import is_out_of_memory

Shape = tuple[int, ...]

# Stored dtypes go by their names in safetensors.
FLOAT_DTYPES = ("BF16", "F16", "F32")
INDEX_DTYPES = ("I32", "I64")
E8M0_DTYPES = ("U8", "F8_E8M0")  # a byte b stands for 2^(b - 127)
TORCH_DTYPES = {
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

# The language model's tensors have one of these prefixes in a file. They are always looked up by the first.
TEXT_ONLY_PREFIX = "model."
MULTIMODAL_PREFIX = "model.language_model."

MISMATCH_ADVICE = "use the config.json that was saved with these weights, or download the model again"
DAMAGE_ADVICE = "download the model again, or use another checkpoint of it"

BLOCK_NUMEL = 2**20  # how many elements of a matrix are read at a time, by default
_ROW_ALIGNMENT = 64


class TensorEntry(NamedTuple):
    """Describes where one tensor is stored."""

    file: Path
    offset: int  # in bytes from the start of the file
    name: str  # in the file
    shape: Shape
    dtype: str


class TensorIndex:
    """Finds a checkpoint's tensors by name. A file format's subclass fills `entries` from the headers.

    `error_prefix` begins every error about a tensor, as in "the drafter's ". If a file has not been downloaded,
    the index is a *preview*, which serves only a dry run: all its tensors read as zeros.
    """

    def __init__(self, files: Sequence[StoredFile] = (), error_prefix: str = "") -> None:
        self.entries: dict[str, TensorEntry] = {}
        self._files = {file: WeightFile(file) for file in files if isinstance(file, Path)}
        self.is_preview = not all(isinstance(file, Path) for file in files)
        self._error_prefix = error_prefix
        self._stored_prefix = TEXT_ONLY_PREFIX

    def renamed(self, rename: Callable[[str], str | None]) -> Self:
        """Returns an index of the same tensors under other names, without those for which `rename` gives None."""
        renamed = copy(self)
        renamed.entries = {}
        for name, entry in self.entries.items():
            new_name = rename(name)
            if not new_name:
                continue
            if new_name in renamed.entries:
                duplicate = renamed.entries[new_name]
                raise self.error_for(name, f"is also stored as {duplicate.name}", "save the model again")
            renamed.entries[new_name] = entry
        return renamed

    def error_for(self, name: str, problem: str, advice: str = MISMATCH_ADVICE) -> LongstrideError:
        """Builds the error for a wrong or missing tensor, under the name that it has or would have in the file."""
        if name in self.entries:
            stored_name = self.entries[name].name
        else:
            stored_name = name.replace(TEXT_ONLY_PREFIX, self._stored_prefix, 1)
        return LongstrideError(f"{self._error_prefix}tensor {stored_name} {problem}; {advice}")

    def find_mismatch(self, name: str, shape: Shape, dtypes: Collection[str] = FLOAT_DTYPES) -> str | None:
        """Says how a tensor differs from what is expected, or returns None. Dimensions of size 1 are ignored."""
        entry = self.entries.get(name)
        if entry is None:
            return "is missing"
        if entry.dtype not in dtypes:
            return f"is {entry.dtype}, not {' or '.join(dtypes)}"
        if entry.shape != shape and _squeezed(entry.shape) != _squeezed(shape):
            return f"is {list(entry.shape)}, not {list(shape)}"
        return None

    def require(self, name: str, shape: Shape, dtypes: Collection[str] = FLOAT_DTYPES) -> None:
        mismatch = self.find_mismatch(name, shape, dtypes)
        if mismatch:
            raise self.error_for(name, mismatch)

    def view(self, name: str) -> Tensor:
        """Maps a tensor, which is read as it is touched. Its pages count as this process's memory until it is freed."""
        return self._map(name, WeightFile.map)

    def view_table(self, name: str) -> Tensor:
        """Maps a tensor that must never be written. In return it reserves no memory, and is not read ahead."""
        with warnings.catch_warnings(action="ignore"):  # torch warns that it has no read-only tensors
            return self._map(name, WeightFile.map_table)

    def read_concatenated(self, names: list[str], shape: Shape, index: tuple[slice, ...]) -> Tensor:
        """Reads the same slice of several tensors of one shape and dtype, concatenated along the first dimension."""
        first = self.view(names[0]).view(shape)[index]
        if len(names) == 1:
            return first

        stacked = first.new_empty(len(names), *first.shape)
        for target, name in zip(stacked, names, strict=True):  # one at a time, because each view holds a file open
            target.copy_(self.view(name).view(shape)[index])
        return stacked.flatten(0, 1)

    def check_unchanged(self) -> None:
        """Raises if any file has changed since its header was read."""
        for file in self._files.values():
            file.check()

    def paths(self) -> list[Path]:
        return list(self._files)

    def mapped_files(self) -> list[WeightFile]:
        """Returns the files that steps still read after loading."""
        return [file for file in self._files.values() if file.has_mapped_table]

    def _map(self, name: str, map_bytes: Callable[[WeightFile, int, int], mmap.mmap]) -> Tensor:
        entry = self.entries[name]
        dtype = TORCH_DTYPES[entry.dtype]
        if self.is_preview:
            return torch.zeros((), dtype=dtype).expand(entry.shape)
        num_bytes = math.prod(entry.shape) * dtype.itemsize

        # A mapping must begin at a page boundary.
        padding = entry.offset % mmap.ALLOCATIONGRANULARITY
        mapping = map_bytes(self._files[entry.file], entry.offset - padding, padding + num_bytes)

        if padding % dtype.itemsize == 0:
            flat = torch.frombuffer(mapping, dtype=dtype, offset=padding)
        else:
            aligned_copy = bytearray(memoryview(mapping)[padding:])
            flat = torch.frombuffer(aligned_copy, dtype=dtype)
        return flat.view(entry.shape)


def split_rows(num_rows: int, row_numel: int, block_numel: int = BLOCK_NUMEL) -> Iterator[slice]:
    """Splits the rows of a matrix into blocks of about `block_numel` elements."""
    rows_per_block = block_numel // row_numel // _ROW_ALIGNMENT * _ROW_ALIGNMENT
    rows_per_block = max(rows_per_block, _ROW_ALIGNMENT)
    for start in range(0, num_rows, rows_per_block):
        yield slice(start, min(start + rows_per_block, num_rows))


def unreadable_file_error(path: Path, error: OSError) -> Exception:
    """Returns what to raise for a weight file that cannot be opened. Start-up explains a lack of memory itself."""
    if is_out_of_memory(error):
        return error
    return LongstrideError(f"cannot read {path}: {error}; check its permissions")


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
