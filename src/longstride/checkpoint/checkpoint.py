"""The interface to a model's stored weights, which also tracks the tensors that the model has asked for."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from copy import copy
from typing import Self

import torch
from torch import Tensor

from longstride.checkpoint.quantization import Quantization
from longstride.checkpoint.tensors import FLOAT_DTYPES, INDEX_DTYPES, Shape, TensorEntry, TensorIndex, split_rows
from longstride.checkpoint.weights.pack_spec import PackSpec
from longstride.checkpoint.weights.reader import MatrixReader
from longstride.kernels.ops.hyper_connections import BlockEncoding
from longstride.kernels.weights import WeightFormat
from longstride.parallel.state import ShardRange, Size


class Checkpoint(ABC):
    """Gives a model's weights by their names in transformers. There is a subclass for each file format."""

    is_dummy = False  # whether it makes up dummy weights for whatever is asked of it

    def __init__(self, tensors: TensorIndex, quantization: Quantization) -> None:
        self.tensors = tensors
        self.quantization = quantization
        self._used_names: set[str] = set()
        self._skipped_patterns: list[str] = []
        self._transposed_suffixes: tuple[str, ...] = ()
        self._rename: Callable[[str], str | None] | None = None
        # Shared with all copies, because a model is built twice and a comparison reads two large matrices.
        self._comparisons: dict[tuple[TensorEntry, TensorEntry], bool] = {}

    # Names.

    def has(self, weight_name: str) -> bool:
        """Tells whether a weight is stored, quantized or not."""
        return weight_name in self.tensors.entries or self.is_quantized(weight_name)

    def is_quantized(self, weight_name: str) -> bool:
        entry = self.tensors.entries.get(weight_name)
        return entry is not None and entry.dtype not in FLOAT_DTYPES

    def stored_formats(self) -> set[WeightFormat]:
        """Returns the formats of its quantized matrices."""
        return {scheme.format for scheme in self.quantization.schemes}

    def rename(self, rename: Callable[[str], str | None]) -> None:
        """Renames all tensors, for a family that is published under several sets of names.

        Tensors for which `rename` gives None are left out.
        """
        self.tensors = self.tensors.renamed(rename)
        self._rename = rename

    def mark_transposed(self, *suffixes: str) -> None:
        """Says that weights whose names end so are stored as [in_features, out_features], unless they are quantized."""
        self._transposed_suffixes = suffixes

    def is_marked_transposed(self, weight_name: str) -> bool:
        return weight_name.endswith(self._transposed_suffixes)

    def translate_name(self, transformers_name: str) -> str:
        """Returns the name by which a tensor of transformers' modules goes after `rename`."""
        if self._rename is None:
            return transformers_name
        return self._rename(transformers_name) or transformers_name

    def differs(self, weight_name: str, other: "Checkpoint", other_name: str) -> bool:
        """Tells whether two weights are both stored, and are not the same floats."""
        if not (self.has(weight_name) and other.has(other_name)):
            return False
        if self.is_quantized(weight_name) or other.is_quantized(other_name):
            return True

        pair = (self.tensors.entries[weight_name], other.tensors.entries[other_name])
        if self.tensors.is_preview or other.tensors.is_preview:  # sharing a weight takes the least memory
            return pair[0].shape != pair[1].shape
        if pair not in self._comparisons:
            self._comparisons[pair] = _are_equal(self.tensors, weight_name, other.tensors, other_name)
        return not self._comparisons[pair]

    # Tracking which tensors are used.

    def fresh_copy(self) -> Self:
        """Returns the same checkpoint with no tensor used or skipped."""
        fresh = copy(self)
        fresh._used_names = set()
        fresh._skipped_patterns = []
        return fresh

    def skip(self, *patterns: str) -> None:
        """Allows tensors to go unused if their name contains one of these strings."""
        self._skipped_patterns += patterns

    def check_all_used(self) -> None:
        """Raises if a tensor went unused, or if the config declares a scheme that is not supported."""
        self.quantization.check_supported()
        for name in self.tensors.entries:
            if name not in self._used_names and not self._may_go_unused(name):
                raise self.tensors.error_for(name, "is not used by this architecture and quantization_config")

    def _may_go_unused(self, name: str) -> bool:
        return any(pattern in name for pattern in self._skipped_patterns)

    # Reading.

    @abstractmethod
    def open_matrices(
        self, weight_names: list[str], out_shard: ShardRange, in_shard: ShardRange, experts: ShardRange | None = None
    ) -> list[MatrixReader]:
        """Checks these weights, and returns a reader for each run of neighbours that are stored in the same way.

        With `experts` there is one name, whose tensor holds a matrix for each expert. Those of the shard are read.
        """

    def open_matrix(
        self, weight_name: str, out_features: Size, in_features: Size, num_experts: int | None = None
    ) -> MatrixReader:
        out_shard = ShardRange.of(out_features)
        in_shard = ShardRange.of(in_features)
        experts = ShardRange.of(num_experts) if num_experts else None
        [reader] = self.open_matrices([weight_name], out_shard, in_shard, experts)
        return reader

    def read_dequantized(self, weight_name: str, shape: Shape) -> Tensor:
        """Reads [out_features, in_features], or such a matrix for each expert, as float32, however it is stored."""
        *experts_dim, out_features, in_features = shape
        reader = self.open_matrix(weight_name, out_features, in_features, *experts_dim)
        blocks = reader.read_blocks(PackSpec(WeightFormat.FLOAT32), torch.device("cpu"))
        return torch.cat([block.values.float() for block in blocks]).view(shape)

    def read_tensor(self, name: str, shape: Shape, dtypes: Collection[str] = FLOAT_DTYPES) -> Tensor:
        """Reads a tensor that is never quantized, such as a norm's weight or a bias."""
        self._use(name, shape, dtypes)
        return self.tensors.view(name).view(shape)

    def read_index_table(self, name: str, shape: Shape, num_choices: int) -> Tensor:
        """Reads a table of indices, which must be below `num_choices`."""
        table = self.read_tensor(name, shape, INDEX_DTYPES).to(torch.int64, copy=True)
        if table.min() < 0 or table.max() >= num_choices:
            raise self.tensors.error_for(name, f"holds an index outside 0 to {num_choices - 1}")
        return table

    def derive_indices(self, length: int, num_choices: int, derive: Callable[[], Tensor]) -> Tensor:
        """Returns `length` indices below `num_choices`, which `derive` computes from the model's other files."""
        return derive()

    def hash_table_size(self, num_rows: int) -> int:
        """Returns the number of rows over which to hash, for a table that the config gives `num_rows`."""
        return num_rows

    def table_encoding(self, name: str) -> BlockEncoding | None:
        """Says how a table is quantized, if it is stored in blocks. `map_table` then gives its bytes."""
        return None

    def map_table(self, name: str, shape: Shape, num_used_rows: int, dtypes: Collection[str] = FLOAT_DTYPES) -> Tensor:
        """Maps a table that stays in its file and is never written, so it may be larger than memory.

        The caller looks up only its first `num_used_rows` rows.
        """
        self._use(name, shape, dtypes)
        return self.tensors.view_table(name).view(shape)

    def _use(self, name: str, shape: Shape, dtypes: Collection[str] = FLOAT_DTYPES) -> None:
        self.tensors.require(name, shape, dtypes)
        self._used_names.add(name)


def _are_equal(tensors: TensorIndex, name: str, other_tensors: TensorIndex, other_name: str) -> bool:
    shape = tensors.entries[name].shape
    if shape != other_tensors.entries[other_name].shape:
        return False

    # Each block is mapped anew, so that the pages of the last one are released.
    for rows in split_rows(shape[0], math.prod(shape[1:])):
        block = tensors.view(name)[rows].float()
        other_block = other_tensors.view(other_name)[rows].float()
        if not torch.equal(block, other_block):
            return False
    return True
