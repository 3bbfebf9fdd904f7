"""Rounds matrices that are stored as floats, for `--quantization`."""

import copy
import re
from functools import cached_property

import torch
from torch import Tensor

from longstride.checkpoint.tensors import TensorIndex
from longstride.checkpoint.weights.pack_spec import PackSpec, RowBlock, convert_to_spec
from longstride.checkpoint.weights.reader import MatrixReader
from longstride.kernels.affine import IMPORTANCE_ROWS, column_importance
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import WeightFormat
from longstride.parallel.state import ShardRange

# Projections that read the same input. Some checkpoints store them as one matrix, in this order.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("in_proj_z", "in_proj_qkv"))
_MODULE = re.compile(r"\w+(?=\.weight$)")
_FIRST_SIBLING = {module: siblings[0] for siblings in _SIBLINGS for module in siblings}
_LAST_SIBLING = {module: siblings[-1] for siblings in _SIBLINGS for module in siblings}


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

    def __init__(self, kernels: Kernels, reader: MatrixReader, spec: PackSpec, tensors: TensorIndex) -> None:
        self._kernels = kernels
        self._spec = spec
        self._reader = reader
        self._tensors = tensors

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
        """Samples the first and the last rows that multiply each matrix's input, whichever rank holds them."""
        first = self._open_siblings(_FIRST_SIBLING)
        last = self._open_siblings(_LAST_SIBLING)
        samples = [
            _sum_squares(first, range(first.out_shard.total)[:IMPORTANCE_ROWS], self._kernels.device),
            _sum_squares(last, range(last.out_shard.total)[-IMPORTANCE_ROWS:], self._kernels.device),
        ]
        return column_importance(torch.stack(samples))

    def _open_siblings(self, sibling_by_module: dict[str, str]) -> MatrixReader:
        """Returns a reader of each matrix's sibling, or the matrices' own if those are not all stored alike."""
        reader = self._reader
        names = [_MODULE.sub(lambda module: sibling_by_module.get(module[0], module[0]), name) for name in reader.names]
        own_entry = self._tensors.entries.get(reader.names[0])
        entries = [self._tensors.entries.get(name) for name in names]
        if names == reader.names or own_entry is None or entries[0] is None:
            return reader

        num_rows = entries[0].shape[0]
        expected = (own_entry.dtype, (num_rows, reader.in_shard.total))
        if not all(entry and (entry.dtype, entry.shape) == expected for entry in entries):
            return reader

        siblings = copy.copy(reader)
        siblings.names = names
        siblings.out_shard = ShardRange.of(num_rows)
        return siblings


def _sum_squares(reader: MatrixReader, rows: range, device: torch.device) -> Tensor:
    """Returns each column's sum over these rows of the whole matrices, as [matrices, in_features]."""
    num_rows = len(rows)
    sample = copy.copy(reader)
    sample.out_shard = ShardRange(reader.out_shard.total, (rows,))

    in_features = reader.in_shard.size
    # These are float64, so that the order of the additions does not show in the result.
    sums = torch.zeros(reader.num_matrices, in_features, dtype=torch.float64, device=device)
    start_row = 0
    for block in sample.read_blocks(PackSpec(WeightFormat.FLOAT32), device):
        matrices = block.values.float().reshape(-1, min(num_rows, len(block.values)), in_features)
        first_matrix = start_row // num_rows
        sums[first_matrix : first_matrix + len(matrices)] += matrices.square().sum(1, dtype=torch.float64)
        start_row += len(block.values)
    return sums
