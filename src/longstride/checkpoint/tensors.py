"""A checkpoint's tensors, read a few rows at a time."""

import zlib
from collections.abc import Hashable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from longstride.checkpoint.source import Source
from longstride.errors import LongstrideError

Shape = tuple[int, ...]

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
TEXT_ONLY, MULTIMODAL = "model.", "model.language_model."


class Tensors(Hashable, Protocol):
    """Names are those of the text-only layout."""

    def check(self, wanted: dict[str, Shape], indices: set[str], skipped: tuple[str, ...]) -> None:
        """Raises unless these are the tensors, apart from those with one of `skipped` in their name.

        Those in `indices` hold integers, and the others floats.
        """

    def shape(self, name: str) -> Shape | None:
        """None unless the tensor is stored."""

    def read(self, name: str, shape: Shape, start: int, stop: int) -> Tensor: ...


def slices(shape: Shape, elements: int = 2**20) -> Iterator[tuple[int, int]]:
    """Ranges of rows of about that many elements."""
    step = max(64, elements // torch.Size(shape[1:]).numel() // 64 * 64)
    return ((start, min(start + step, shape[0])) for start in range(0, shape[0], step))


@lru_cache(maxsize=4)  # a model is built twice
def differ(tensors: Tensors, name: str, other_tensors: Tensors, other: str) -> bool:
    """Whether both tensors are stored, with different values."""
    shape, other_shape = tensors.shape(name), other_tensors.shape(other)
    if shape is None or other_shape is None:
        return False
    return shape != other_shape or not all(
        torch.equal(tensors.read(name, shape, *rows).float(), other_tensors.read(other, shape, *rows).float())
        for rows in slices(shape)
    )


class _Entry(NamedTuple):
    file: Path
    name: str
    shape: Shape
    dtype: str


class StoredTensors:
    """safetensors files, sharded or not."""

    def __init__(self, source: Source) -> None:
        self._entries: dict[str, _Entry] = {}
        for file in _files(source):
            with _open(file) as handle:
                for name in handle.offset_keys():
                    tensor = handle.get_slice(name)
                    entry = _Entry(file, name, tuple(tensor.get_shape()), tensor.get_dtype())
                    twin = self._entries.setdefault(name.replace(MULTIMODAL, TEXT_ONLY, 1), entry)
                    if twin is not entry:
                        raise LongstrideError(f"tensor {name} is in both {twin.file} and {file}; save the model again")
        self._prefix = MULTIMODAL if any(e.name.startswith(MULTIMODAL) for e in self._entries.values()) else TEXT_ONLY

    def check(self, wanted: dict[str, Shape], indices: set[str], skipped: tuple[str, ...]) -> None:
        advice = "use the config.json that was saved with these weights, or download the model again"
        for name, shape in wanted.items():
            entry = self._entries.get(name)
            if entry is None:
                raise LongstrideError(f"tensor {name.replace(TEXT_ONLY, self._prefix, 1)} is missing; {advice}")
            if entry.dtype not in (("I64", "I32") if name in indices else ("F32", "BF16", "F16")):
                raise LongstrideError(f"tensor {entry.name} is {entry.dtype}; use a bf16, fp16 or float32 checkpoint")
            if entry.shape != shape:
                raise LongstrideError(f"tensor {entry.name} is {list(entry.shape)}, not {list(shape)}; {advice}")
        for name, entry in self._entries.items():
            if name not in wanted and not any(part in name for part in skipped):
                raise LongstrideError(f"tensor {entry.name} is not used by this architecture; {advice}")

    def shape(self, name: str) -> Shape | None:
        return self._entries[name].shape if name in self._entries else None

    def read(self, name: str, shape: Shape, start: int, stop: int) -> Tensor:
        # Pages of a mapped file count as this process's memory until it is unmapped, so each slice maps it anew.
        entry = self._entries[name]
        with _open(entry.file) as handle:
            rows: Tensor = handle.get_slice(entry.name)[start:stop]
        return rows


class DummyTensors:
    """Random tensors that keep activations at a usual size, the same on every run."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def check(self, wanted: dict[str, Shape], indices: set[str], skipped: tuple[str, ...]) -> None:
        """Any tensor can be made."""

    def shape(self, name: str) -> Shape | None:
        return None

    def read(self, name: str, shape: Shape, start: int, stop: int) -> Tensor:
        self._generator.manual_seed(zlib.crc32(f"{name} {start}".encode()))
        bound = (3 / shape[-1]) ** 0.5
        low, high = (0.5, 1.0) if len(shape) == 1 else (-bound, bound)
        rows = torch.empty(stop - start, *shape[1:], device=self._generator.device)
        return rows.uniform_(low, high, generator=self._generator)


def open_tensors(source: Source, load_format: str, device: torch.device) -> Tensors:
    return DummyTensors(device) if load_format == "dummy" else StoredTensors(source)


def _files(source: Source) -> list[Path]:
    if not source.find(INDEX, download=False) and (single := source.find(SINGLE)):
        return [single]
    shards = source.json(INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise source.lacks(f"{SINGLE} or {INDEX} with a weight_map (--load-format dummy needs no weights)")
    return [source.require(file) for file in sorted(set(map(str, shards.values())))]


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise LongstrideError(f"{file} is truncated or damaged ({error}); delete it and download it again") from None
    except OSError as error:
        raise LongstrideError(f"cannot read {file}: {error}; check its permissions") from None
