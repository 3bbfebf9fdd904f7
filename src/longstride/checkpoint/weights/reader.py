"""The interface through which every file format hands over its matrices."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from longstride.checkpoint.tensors import BLOCK_NUMEL
from longstride.checkpoint.weights.pack_spec import PackSpec, RowBlock
from longstride.parallel.state import ShardRange


class MatrixReader(ABC):
    """Reads this rank's shard of consecutive matrices that have one shape and are stored in the same way."""

    stored_spec: PackSpec | None = None  # None if the matrices are stored as floats

    def __init__(self, names: list[str], num_matrices: int, out_shard: ShardRange, in_shard: ShardRange) -> None:
        self.names = names
        self.num_matrices = num_matrices  # more than the names if one tensor holds all experts
        self.out_shard = out_shard
        self.in_shard = in_shard  # always one contiguous range

    @property
    def num_rows(self) -> int:
        return self.num_matrices * self.out_shard.size

    @property
    def input_permutations(self) -> Tensor | None:
        """The `Weight.input_permutation` of each matrix, as [num_matrices, in_features], if any has one."""
        return None

    def matrix_name(self, index: int) -> str:
        return self.names[index % len(self.names)]

    @abstractmethod
    def read_blocks(self, spec: PackSpec, device: torch.device, block_numel: int = BLOCK_NUMEL) -> Iterator[RowBlock]:
        """Yields all rows in order, about `block_numel` elements at a time.

        A block is either quantized as `spec` says, with its columns in the order of `input_permutations`, or it holds
        floats in the order of the inputs, which the caller rounds to `spec`.
        """


class RowSubsetReader(MatrixReader):
    """Reads a matrix whose row i is row `row_ids[i]` of another. The ids ascend, and `out_shard` indexes them."""

    def __init__(self, full_matrix: MatrixReader, row_ids: Tensor, out_shard: ShardRange) -> None:
        super().__init__(full_matrix.names, full_matrix.num_matrices, out_shard, full_matrix.in_shard)
        self.stored_spec = full_matrix.stored_spec
        self._full_matrix = full_matrix
        self._row_ids = row_ids

    @property
    def input_permutations(self) -> Tensor | None:
        return self._full_matrix.input_permutations

    def read_blocks(self, spec: PackSpec, device: torch.device, block_numel: int = BLOCK_NUMEL) -> Iterator[RowBlock]:
        for rows in self.out_shard.ranges:
            row_ids = self._row_ids[rows.start : rows.stop]
            start = 0
            for block in self._full_matrix.read_blocks(spec, device, block_numel):
                stop = start + len(block.values)
                is_in_block = (row_ids >= start) & (row_ids < stop)
                index = row_ids[is_in_block] - start
                if len(index):
                    yield block.select_rows(index.to(device))
                start = stop
