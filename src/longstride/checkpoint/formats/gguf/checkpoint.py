"""Reads the weights of a GGUF file for the loader."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.formats.gguf.quant_types import QUANT_TYPES, QuantType
from longstride.checkpoint.formats.gguf.tensors import SCALE_SUFFIX, GgufIndex
from longstride.checkpoint.quantization import Quantization
from longstride.checkpoint.tensors import BLOCK_NUMEL, FLOAT_DTYPES, Shape, split_rows
from longstride.checkpoint.weights.pack_spec import PackSpec, RowBlock, convert_to_spec
from longstride.checkpoint.weights.reader import MatrixReader
from longstride.kernels.ops.hyper_connections import BlockEncoding
from longstride.kernels.weights import GROUP_SIZE, IQ4_VALUES, WeightFormat, dequantize
from longstride.parallel.state import ShardRange

_E8M0_NAN = 255
# For each type that a table on the host may have, the number that each code stands for.
TABLE_LEVELS: dict[str, Sequence[int]] = {
    "Q8_0": (*range(128), *range(-128, 0)),
    "Q5_0": range(-16, 16),
    "Q5_1": range(32),
    "Q4_0": range(-8, 8),
    "Q4_1": range(16),
    "IQ4_NL": IQ4_VALUES,
}


class GgufCheckpoint(Checkpoint):
    tensors: GgufIndex

    def __init__(self, tensors: GgufIndex) -> None:
        super().__init__(tensors, Quantization())

    def stored_formats(self) -> set[WeightFormat]:
        type_names = {entry.dtype for entry in self.tensors.weights.values()}
        return {QUANT_TYPES[name].format for name in type_names if name in QUANT_TYPES}

    def read_tensor(self, name: str, shape: Shape, dtypes: Collection[str] = FLOAT_DTYPES) -> Tensor:
        stored = super().read_tensor(name, shape, dtypes)
        return self.tensors.undo_conversion(name, stored)

    def table_encoding(self, name: str) -> BlockEncoding | None:
        if not self.is_quantized(name):
            return None
        type_name = self.tensors.weights[name].dtype
        if type_name not in TABLE_LEVELS:
            raise self.tensors.error_for(name, f"is {type_name}, not floats or one of {', '.join(TABLE_LEVELS)}")
        levels = torch.tensor(TABLE_LEVELS[type_name], dtype=torch.float32)
        return BlockEncoding(levels, has_minimum=type_name in ("Q4_1", "Q5_1"))

    def open_matrices(
        self, weight_names: list[str], out_shard: ShardRange, in_shard: ShardRange, experts: ShardRange | None = None
    ) -> list[MatrixReader]:
        shape = (out_shard.total, in_shard.total)
        readers: list[MatrixReader] = []
        for type_name, names in groupby(weight_names, key=lambda name: self._use_weight(name, shape)):
            quant_type = QUANT_TYPES.get(type_name)
            readers.append(_GgufMatrixReader(self.tensors, list(names), out_shard, in_shard, quant_type))
        return readers

    def _use_weight(self, name: str, shape: Shape) -> str:
        """Checks a weight and marks it as used. Returns the name of its type."""
        entry = self.tensors.weights.get(name)
        if entry is None:
            raise self.tensors.error_for(name, "is missing")
        if shape not in (entry.shape, (1, *entry.shape)):  # the converter stores a single row as a vector
            raise self.tensors.error_for(name, f"is {list(entry.shape)}, not {list(shape)}")
        self._used_names.add(name)
        if entry.dtype == "NVFP4":
            self._used_names.add(name + SCALE_SUFFIX)
        return entry.dtype


class _GgufMatrixReader(MatrixReader):
    """Reads whole rows, and then selects this rank's columns.

    If the shard or the order of the value heads cuts through GGUF's blocks, the groups become smaller, and each gets
    the scales of its block.
    """

    def __init__(
        self,
        tensors: GgufIndex,
        names: list[str],
        out_shard: ShardRange,
        in_shard: ShardRange,
        quant_type: QuantType | None,
    ) -> None:
        super().__init__(names, len(names), out_shard, in_shard)
        self._tensors = tensors
        self._quant_type = quant_type
        self._columns = self._find_columns()

        # The wanted columns come in aligned runs of this length, none of which crosses a block.
        self._run_length = quant_type.block_size if quant_type else in_shard.size
        if self._columns is not None:
            self._run_length = math.gcd(self._run_length, _aligned_run_length(self._columns))
        if quant_type:
            has_row_scales = quant_type.format is WeightFormat.NVFP4 and self._run_length % GROUP_SIZE == 0
            self.stored_spec = PackSpec(quant_type.format, in_shard.size if has_row_scales else self._run_length)

    def read_blocks(self, spec: PackSpec, device: torch.device, block_numel: int = BLOCK_NUMEL) -> Iterator[RowBlock]:
        row_ids = torch.cat([torch.arange(rows.start, rows.stop, rows.step) for rows in self.out_shard.ranges])
        row_numel = self.in_shard.total

        # Small matrices are read several at a time, and large ones in blocks of rows.
        matrices_per_block = max(1, block_numel // (len(row_ids) * row_numel))
        row_blocks = [row_ids]
        if matrices_per_block == 1:
            row_blocks = [row_ids[rows] for rows in split_rows(len(row_ids), row_numel, block_numel)]

        for first_matrix in range(0, self.num_matrices, matrices_per_block):
            names = self.names[first_matrix : first_matrix + matrices_per_block]
            for block_row_ids in row_blocks:
                parts = [self._read_rows(name, block_row_ids) for name in names]
                stored = parts[0] if len(parts) == 1 else torch.cat(parts)
                yield self._convert(stored.to(device), spec, names)

    def _find_columns(self) -> Tensor | None:
        """Returns the position in the file of each of this rank's inputs, or None if they are all, in order."""
        [inputs] = self.in_shard.ranges
        column_order = self._tensors.column_order(self.names[0])
        if column_order is not None:
            return column_order[inputs.start : inputs.stop]
        if len(inputs) < self.in_shard.total:
            return torch.arange(inputs.start, inputs.stop)
        return None

    def _read_rows(self, name: str, row_ids: Tensor) -> Tensor:
        row_order = self._tensors.row_order(name)
        if row_order is not None:
            row_ids = row_order[row_ids]
        matrix = self._tensors.view(name).view(self.out_shard.total, -1)
        return matrix.index_select(0, row_ids)

    def _convert(self, stored: Tensor, spec: PackSpec, names: list[str]) -> RowBlock:
        if self._quant_type is None:
            return RowBlock(self._select_columns(stored))

        format = self._quant_type.format
        values, scales, factors = self._quant_type.unpack(stored)
        assert scales is not None
        if format is WeightFormat.NVFP4:
            matrix_scales = scales.new_tensor([self._tensors.matrix_scale(name) for name in names])
            scales = matrix_scales.repeat_interleave(len(values) // len(names))[:, None]
        is_finite = scales != _E8M0_NAN if scales.dtype == torch.uint8 else scales.isfinite()
        if not is_finite.all():
            raise self._tensors.error_for(names[0], "holds a scale that is not finite")

        if not spec.format.quantized:
            floats = dequantize(values, scales, factors, format)
            return RowBlock(self._select_columns(floats))

        values = self._select_columns(values, inputs_per_column=format.inputs_per_value)
        if format is not WeightFormat.NVFP4:
            scales = self._select_columns(scales, inputs_per_column=self._quant_type.block_size)
        if factors is not None:
            factors = self._select_columns(factors, inputs_per_column=GROUP_SIZE)
        return convert_to_spec(values, scales, factors, spec)

    def _select_columns(self, tensor: Tensor, inputs_per_column: int = 1) -> Tensor:
        """Selects the columns that cover this rank's inputs, in their order."""
        if self._columns is None:
            return tensor

        run_starts = self._columns[:: self._run_length].to(tensor.device)
        first_columns = run_starts // inputs_per_column
        if inputs_per_column > self._run_length:
            return tensor.index_select(1, first_columns)

        # Copying whole runs is quicker than copying single columns.
        columns_per_run = self._run_length // inputs_per_column
        windows = tensor.unfold(1, columns_per_run, 1).movedim(-1, 2)
        return windows[:, first_columns].flatten(1, 2)


def _aligned_run_length(columns: Tensor) -> int:
    """Returns the largest n such that `columns` is made of runs of n consecutive numbers from a multiple of n."""
    jumps = (columns.diff() != 1).nonzero().flatten() + 1
    run_indices = [0, *jumps.tolist()]
    run_starts = columns[run_indices].tolist()
    return math.gcd(len(columns), *run_indices, *run_starts)
