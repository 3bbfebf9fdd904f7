"""Rounds matrices that are stored as floats, for `--quantization`."""

import copy
from functools import cached_property

import torch
from torch import Tensor

from longstride.checkpoint.weights.pack_spec import PackSpec, RowBlock, convert_to_spec
from longstride.checkpoint.weights.reader import MatrixReader
from longstride.kernels.affine import IMPORTANCE_ROWS, column_importance
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import WeightFormat
from longstride.parallel.state import ShardRange


def formats_for(quantization: str | None) -> tuple[WeightFormat | None, WeightFormat | None]:
    """Returns the formats to which `--quantization` rounds most matrices, and the LM head."""
    if quantization == "int4":
        return WeightFormat.INT4_AFFINE, WeightFormat.INT6
    format = WeightFormat(quantization) if quantization else None
    return format, format


def rounding_spec(format: WeightFormat, in_features: int) -> PackSpec:
    return PackSpec(format, group_size=in_features) if format is WeightFormat.FP8 else PackSpec(format)


class Rounder:
    """Rounds the rows of one reader's matrices. No result depends on the shard, or on how the rows are cut."""

    def __init__(self, kernels: Kernels, reader: MatrixReader, spec: PackSpec) -> None:
        self._kernels = kernels
        self._spec = spec
        self._reader = reader

    def round(self, floats: Tensor, start_row: int) -> RowBlock:
        """Takes the reader's rows from `start_row` on, which are whole matrices or lie within one."""
        format = self._spec.format
        if not format.quantized:
            return RowBlock(floats.to(format.dtype))

        importance = None
        if format is WeightFormat.INT4_AFFINE:
            rows_per_matrix = self._reader.out_shard.size
            first_matrix = start_row // rows_per_matrix
            num_matrices = max(1, len(floats) // rows_per_matrix)
            importance = self._importance[first_matrix : first_matrix + num_matrices]

        symmetric_format = WeightFormat(format.value.removesuffix("-zeros"))
        values, scales = self._kernels.quantize(floats, symmetric_format, importance)
        return convert_to_spec(values, scales, None, self._spec)

    @cached_property
    def _importance(self) -> Tensor:
        return _read_importance(self._reader, self._kernels.device)


def _read_importance(reader: MatrixReader, device: torch.device) -> Tensor:
    """Reads the first rows of each whole matrix, whichever rank holds them."""
    num_rows = min(IMPORTANCE_ROWS, reader.out_shard.total)
    first_rows = copy.copy(reader)
    first_rows.out_shard = ShardRange(reader.out_shard.total, (range(num_rows),))

    in_features = reader.in_shard.size
    # These are float64, so that the order of the additions does not show in the result.
    sums = torch.zeros(reader.num_matrices, in_features, dtype=torch.float64, device=device)
    start_row = 0
    for block in first_rows.read_blocks(PackSpec(WeightFormat.FLOAT32), device):
        matrices = block.values.float().reshape(-1, min(num_rows, len(block.values)), in_features)
        first_matrix = start_row // num_rows
        sums[first_matrix : first_matrix + len(matrices)] += matrices.square().sum(1, dtype=torch.float64)
        start_row += len(block.values)
    return column_importance(sums)
