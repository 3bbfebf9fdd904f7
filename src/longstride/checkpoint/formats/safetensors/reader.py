"""Reads the matrices of a safetensors checkpoint, and repacks quantized ones without changing any weight."""

import logging
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.checkpoint.quantization.scheme import QuantScheme, TensorLayout
from longstride.checkpoint.tensors import BLOCK_NUMEL, DAMAGE_ADVICE, FLOAT_DTYPES, TensorIndex, split_rows
from longstride.checkpoint.weights.pack_spec import PackSpec, RowBlock, convert_to_spec
from longstride.checkpoint.weights.reader import MatrixReader
from longstride.kernels.weights import E8M0_BIAS, FP4_VALUES, WeightFormat, dequantize
from longstride.parallel.state import ShardRange
from longstride.platform.bulk_copy import bulk_to

log = logging.getLogger("longstride")

_FLOAT_LAYOUT = TensorLayout("", FLOAT_DTYPES)
_TRANSPOSED_FLOAT_LAYOUT = TensorLayout("", FLOAT_DTYPES, is_transposed=True)
_E4M3_NAN = 0x7F  # greater bytes are negative


class _Region(NamedTuple):
    """The same contiguous outputs and inputs of several consecutive matrices."""

    matrices: range
    outputs: range
    inputs: range


class _SafetensorsReader(MatrixReader):
    """Walks over a shard in regions. Small matrices are read several at a time, and large ones in blocks of rows.

    With `experts` there is one name, whose tensor holds all experts, and only those of the shard are read.
    """

    def __init__(
        self,
        tensors: TensorIndex,
        names: list[str],
        experts: ShardRange | None,
        out_shard: ShardRange,
        in_shard: ShardRange,
    ) -> None:
        super().__init__(names, experts.size if experts else len(names), out_shard, in_shard)
        self._experts = experts
        self._tensors = tensors
        self._inputs_to_read = in_shard.ranges[0]

    def read_blocks(self, spec: PackSpec, device: torch.device, block_numel: int = BLOCK_NUMEL) -> Iterator[RowBlock]:
        inputs = self._inputs_to_read
        matrices_per_block = self._count_matrices_per_block(block_numel)

        for first_matrix in range(0, self.num_matrices, matrices_per_block):
            matrices = range(first_matrix, min(first_matrix + matrices_per_block, self.num_matrices))
            for outputs in self._split_outputs(matrices_per_block, block_numel):
                # A strided range is read whole, and thinned out afterwards.
                region = _Region(matrices, range(outputs[0], outputs[-1] + 1), inputs)
                block = self._read_block(region, spec, device)
                yield block.select_rows(slice(None, None, outputs.step))

    @abstractmethod
    def _read_block(self, region: _Region, spec: PackSpec, device: torch.device) -> RowBlock: ...

    def _count_matrices_per_block(self, block_numel: int) -> int:
        ranges = self.out_shard.ranges
        is_contiguous = len(ranges) == 1 and ranges[0].step == 1
        if not is_contiguous:
            return 1
        matrix_numel = self.out_shard.size * len(self._inputs_to_read)
        return max(1, block_numel // matrix_numel)

    def _split_outputs(self, matrices_per_block: int, block_numel: int) -> Iterator[range]:
        for outputs in self.out_shard.ranges:
            if matrices_per_block > 1:
                yield outputs
                continue
            for rows in split_rows(len(outputs), len(self._inputs_to_read), block_numel):
                yield outputs[rows]

    def _read_tensor(self, layout: TensorLayout, region: _Region, device: torch.device) -> Tensor:
        """Reads and decodes a region of one of the matrices' tensors, as [matrices * outputs, columns]."""
        matrices = slice(region.matrices.start, region.matrices.stop)
        matrix_shape = layout.shape(self.out_shard.total, self.in_shard.total)
        matrix_index = layout.index(region.outputs, region.inputs)

        if self._experts:
            experts = self._experts.ranges[0][matrices]
            weight_names = self.names
            shape = (self._experts.total, *matrix_shape)
            index = (slice(experts.start, experts.stop), *matrix_index)
        else:
            weight_names = self.names[matrices]
            shape = (1, *matrix_shape)
            index = (slice(None), *matrix_index)

        names = [layout.name(weight_name) for weight_name in weight_names]
        stored = self._tensors.read_concatenated(names, shape, index)
        return layout.decode(bulk_to(stored, device), region.outputs).flatten(0, 1)


class FloatMatrixReader(_SafetensorsReader):
    def _read_block(self, region: _Region, spec: PackSpec, device: torch.device) -> RowBlock:
        return RowBlock(self._read_tensor(_FLOAT_LAYOUT, region, device))


class TransposedMatrixReader(_SafetensorsReader):
    """Reads floats that are stored as [inputs, outputs]."""

    def _read_block(self, region: _Region, spec: PackSpec, device: torch.device) -> RowBlock:
        return RowBlock(self._read_tensor(_TRANSPOSED_FLOAT_LAYOUT, region, device).contiguous())


class QuantizedMatrixReader(_SafetensorsReader):
    def __init__(
        self,
        tensors: TensorIndex,
        names: list[str],
        experts: ShardRange | None,
        out_shard: ShardRange,
        in_shard: ShardRange,
        scheme: QuantScheme,
    ) -> None:
        super().__init__(tensors, names, experts, out_shard, in_shard)
        self._scheme = scheme
        self._has_warned_of_underflow = False
        self.stored_spec = scheme.pack_spec(in_shard)

        is_row_parallel = in_shard.size < in_shard.total
        if is_row_parallel and self.input_permutations is not None:
            # This rank's inputs are scattered over all groups. No kernel takes groups of 1; see `padded_shard`.
            self._inputs_to_read = range(in_shard.total)
            self.stored_spec = PackSpec(scheme.format, group_size=1)

    @cached_property
    def input_permutations(self) -> Tensor | None:
        """The order of the inputs that makes each group of `g_idx` contiguous, unless they already are."""
        layout = self._scheme.g_idx
        if layout is None or not self._is_stored(layout) or self._tensors.is_preview:
            return None

        in_features = self.in_shard.total
        region = _Region(matrices=range(self.num_matrices), outputs=range(1), inputs=range(in_features))
        g_idx = self._read_tensor(layout, region, torch.device("cpu"))
        contiguous_g_idx = torch.arange(in_features) // self._scheme.group_size
        if (g_idx == contiguous_g_idx).all():
            return None

        sorted_g_idx, permutations = g_idx.sort(dim=1, stable=True)
        has_equal_groups = sorted_g_idx == contiguous_g_idx
        self._check(has_equal_groups, layout, region, "does not give each group its share of the inputs")
        return permutations.int()

    def _read_block(self, region: _Region, spec: PackSpec, device: torch.device) -> RowBlock:
        values = self._read_values(region, device)
        scales = self._read_scales(region, spec, device)
        zeros = self._read_zeros(region, device)

        stored_groups = self._stored_group_indices(region.inputs, device)
        scales = scales[:, stored_groups]
        if zeros is not None:
            zeros = zeros[:, stored_groups]

        permutations = None
        if self.input_permutations is not None:
            permutations = self.input_permutations[region.matrices.start : region.matrices.stop].to(device).long()
            values = _gather_columns(values, permutations)

        if spec.format.quantized:
            return convert_to_spec(values.contiguous(), scales, zeros, spec)

        floats = dequantize(values, scales, zeros)
        if permutations is not None:
            [own_inputs] = self.in_shard.ranges
            inverse_permutations = permutations.argsort(1)
            floats = _gather_columns(floats, inverse_permutations[:, own_inputs.start : own_inputs.stop])
        return RowBlock(floats)

    def _stored_group_indices(self, inputs: range, device: torch.device) -> Tensor:
        """Splits the inputs into equal groups, and returns the column of the scales that were read for each.

        The groups are smaller than the stored ones if a shard cuts through those, or if the last one is short.
        """
        group_size = self._scheme.shard_group_size(inputs, self.in_shard.total)
        group_starts = torch.arange(inputs.start, inputs.stop, group_size, device=device)
        first_stored_group = inputs.start // self._scheme.group_size
        return group_starts // self._scheme.group_size - first_stored_group

    def _read_values(self, region: _Region, device: torch.device) -> Tensor:
        layout = self._scheme.values
        padded_values = self._read_tensor(layout, region, device)
        start = region.inputs.start % layout.span.num_inputs
        values = padded_values[:, start : start + len(region.inputs)]

        is_int4_in_bytes = layout.dtypes == ("I8",) and self._scheme.format.bits < 8
        if is_int4_in_bytes:
            fits_int4 = (values >= -8) & (values < 8)
            self._check(fits_int4, layout, region, "holds more bits than its config says")
        return values

    def _read_scales(self, region: _Region, spec: PackSpec, device: torch.device) -> Tensor:
        """Reads the scales in the dtype that `spec` needs."""
        layout = self._scheme.scales
        stored_scales = self._read_tensor(layout, region, device)
        scales = stored_scales.float()
        if stored_scales.dtype == torch.uint8:
            scales = torch.exp2(scales - E8M0_BIAS)
        if self._scheme.divides_by_scale:
            scales = scales.reciprocal()
        self._check(scales.isfinite(), layout, region, "holds a scale that is not finite")

        if self._scheme.format is WeightFormat.MXFP4:
            return stored_scales
        if spec.format.quantized and spec.format.scale_dtype == torch.float16:
            return self._scales_to_float16(scales, region)
        return scales

    def _scales_to_float16(self, scales: Tensor, region: _Region) -> Tensor:
        layout = self._scheme.scales
        half_scales = scales.half()
        self._check(half_scales.isfinite(), layout, region, "holds a scale outside the range of float16")
        if self._has_warned_of_underflow:
            return half_scales

        is_preserved = (half_scales != 0) | (scales == 0)
        if not is_preserved.all():
            self._has_warned_of_underflow = True
            name = self._name_of_first_failure(is_preserved, layout, region)
            log.warning("%s has scales below float16's 3e-8, which become zero", name)
        return half_scales

    def _read_zeros(self, region: _Region, device: torch.device) -> Tensor | None:
        layout = self._scheme.zeros
        if layout is None or not self._is_stored(layout):
            return None
        zeros = self._read_tensor(layout, region, device)
        if self._scheme.format.has_zeros:
            return zeros

        # Symmetric zero points need only be equal. Qwen's checkpoints hold 8 where the convention asks for 7.
        zeros_by_matrix = zeros.reshape(len(region.matrices), -1)
        are_equal = zeros_by_matrix == zeros_by_matrix[:, :1]
        self._check(are_equal, layout, region, "is not symmetric, as the quantization_config says")
        return None

    def _is_stored(self, layout: TensorLayout) -> bool:
        return layout.name(self.names[0]) in self._tensors.entries

    def _check(self, is_valid: Tensor, layout: TensorLayout, region: _Region, problem: str) -> None:
        """Raises for the first tensor of the region that has an invalid element."""
        if not is_valid.all():
            name = self._name_of_first_failure(is_valid, layout, region)
            raise self._tensors.error_for(name, problem, DAMAGE_ADVICE)

    def _name_of_first_failure(self, is_valid: Tensor, layout: TensorLayout, region: _Region) -> str:
        is_matrix_valid = is_valid.reshape(len(region.matrices), -1).all(1)
        matrix = region.matrices[int(is_matrix_valid.byte().argmin())]
        return layout.name(self.matrix_name(matrix))


class Nvfp4MatrixReader(QuantizedMatrixReader):
    """Gives every row its matrix's global scale, so that matrices with different ones can share a weight."""

    def _read_block(self, region: _Region, spec: PackSpec, device: torch.device) -> RowBlock:
        layout = self._scheme.sub_scales
        assert layout is not None
        values = self._read_values(region, device)
        scales = self._read_scales(region, spec, device)
        sub_scales = self._read_tensor(layout, region, device)
        is_valid = sub_scales.view(torch.uint8) < _E4M3_NAN
        self._check(is_valid, layout, region, "holds a scale that is negative or not finite")

        if spec.format.quantized:
            pairs = sub_scales.view(torch.int8).reshape(len(values), -1, 2)
            return RowBlock(values.contiguous().view(torch.int8), scales.contiguous(), pairs.contiguous())

        # These inputs may begin or end inside a group, so each gets a scale of its own.
        group_size = layout.span.num_inputs
        start = region.inputs.start % group_size
        input_scales = (sub_scales.float() * scales).repeat_interleave(group_size, dim=1)
        floats = torch.tensor(FP4_VALUES, device=device)[values.int()]
        return RowBlock(floats * input_scales[:, start : start + len(region.inputs)])


def _gather_columns(rows: Tensor, columns: Tensor) -> Tensor:
    """Takes [matrices * outputs, inputs], and selects from each matrix the columns in its row of `columns`."""
    matrices = rows.reshape(len(columns), -1, rows.shape[1])
    index = columns[:, None].expand(-1, matrices.shape[1], -1)
    return matrices.gather(2, index).flatten(0, 1)
