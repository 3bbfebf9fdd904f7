"""Keeps a rank's shard of a quantized matrix's inputs packed where the shard is not made of whole groups.

The weight then stores more columns than the rank has inputs. Its input permutation is -1 for the extra ones, which
therefore multiply zeros.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from longstride.checkpoint.tensors import BLOCK_NUMEL
from longstride.checkpoint.weights.pack_spec import PackSpec, RowBlock
from longstride.checkpoint.weights.packer import WeightPacker, WeightPlan
from longstride.checkpoint.weights.reader import MatrixReader
from longstride.kernels.weights import GROUP_SIZE, WeightFormat
from longstride.parallel.state import ShardRange

_PADDING = -1

Count = TypeVar("Count", int, Tensor)


def plan_padded_shard(
    packer: WeightPacker,
    readers: list[MatrixReader],
    reopen: Callable[[ShardRange], list[MatrixReader]],
    quantize_to: WeightFormat | None,
    *,
    gated: bool,
    num_experts: int = 1,
) -> WeightPlan | None:
    """Plans a weight of one matrix for each expert, or returns None if padding is not needed or saves no memory.

    `reopen` opens the matrices of `readers` again, for other inputs.
    """
    in_shard = readers[0].in_shard
    is_one_matrix_each = sum(reader.num_matrices for reader in readers) == num_experts
    own_spec = packer.choose_spec(readers, quantize_to)
    if in_shard.size == in_shard.total or not is_one_matrix_each or (own_spec and own_spec.format.quantized):
        return None

    [inputs] = in_shard.ranges
    if any(reader.input_permutations is not None for reader in readers):
        plan = _plan_scattered(packer, reopen(ShardRange.of(in_shard.total)), inputs, num_experts)
    elif inputs.start % GROUP_SIZE == 0 and inputs.stop % GROUP_SIZE == 0:
        return None
    else:
        start = inputs.start // GROUP_SIZE * GROUP_SIZE
        stop = min(_round_up(inputs.stop), in_shard.total)
        widened = reopen(ShardRange(in_shard.total, (range(start, stop),)))
        plan = _plan_widened(packer, widened, inputs, quantize_to, num_experts)

    unpacked_bytes = packer.count_bytes(WeightPlan(readers, packer.float_spec, num_experts=num_experts))
    if plan is None or packer.count_bytes(plan) >= unpacked_bytes:
        return None
    return replace(plan, gated=gated, num_padding_columns=plan.in_features - len(inputs))


def _plan_widened(
    packer: WeightPacker, readers: list[MatrixReader], inputs: range, quantize_to: WeightFormat | None, num_experts: int
) -> WeightPlan | None:
    """Plans a shard that cuts a group at either end. The readers have those groups whole."""
    spec = packer.choose_spec(readers, quantize_to)
    if spec is None or not spec.format.quantized:
        return None
    [columns] = readers[0].in_shard.ranges
    permutation = _to_own_inputs(torch.arange(columns.start, columns.stop), inputs)
    return WeightPlan(readers, spec, num_experts=num_experts, input_permutation=permutation.expand(num_experts, -1))


def _plan_scattered(
    packer: WeightPacker, readers: list[MatrixReader], inputs: range, num_experts: int
) -> WeightPlan | None:
    """Plans a shard under GPTQ's `desc_act`, which has some inputs of every group. The readers have all inputs."""
    spec = packer.choose_spec(readers, quantize_to=None)
    if spec is None or not spec.format.quantized:
        return None

    own_inputs = []  # of each matrix's stored columns
    for reader in readers:
        permutations = reader.input_permutations
        if permutations is None:
            permutations = torch.arange(reader.in_shard.total).expand(reader.num_matrices, -1)
        own_inputs.append(_to_own_inputs(permutations, inputs))
    all_own_inputs = torch.cat(own_inputs)

    columns = _compact_groups(all_own_inputs != _PADDING, spec.group_size)
    permutation = all_own_inputs.gather(1, columns.clamp_min(0)).where(columns != _PADDING, _PADDING)
    columns_by_reader = columns.clamp_min(0).split_with_sizes([reader.num_matrices for reader in readers])
    gathered: list[MatrixReader] = [_ColumnReader(*pair) for pair in zip(readers, columns_by_reader, strict=True)]
    return WeightPlan(gathered, PackSpec(spec.format), num_experts=num_experts, input_permutation=permutation)


def _to_own_inputs(all_inputs: Tensor, inputs: range) -> Tensor:
    is_own = (all_inputs >= inputs.start) & (all_inputs < inputs.stop)
    return (all_inputs - inputs.start).where(is_own, _PADDING).int()


def _compact_groups(is_kept: Tensor, group_size: int) -> Tensor:
    """Lists the kept columns of each matrix, padding each group's to a multiple of GROUP_SIZE and all to one length."""
    by_group = is_kept.view(len(is_kept), -1, group_size)
    widths = _round_up(by_group.sum(2, keepdim=True))
    group_starts = widths.cumsum(1) - widths
    places = group_starts + by_group.cumsum(2) - 1

    columns = torch.full((len(is_kept), int(widths.sum(1).max())), _PADDING)
    matrix, column = is_kept.nonzero(as_tuple=True)
    columns[matrix, places.flatten(1)[matrix, column]] = column
    return columns


def _round_up(count: Count) -> Count:
    return count + -count % GROUP_SIZE


class _ColumnReader(MatrixReader):
    """Reads some stored columns of quantized matrices. Each GROUP_SIZE of them take the scale of their first."""

    def __init__(self, whole: MatrixReader, columns: Tensor) -> None:
        super().__init__(whole.names, whole.num_matrices, whole.out_shard, ShardRange.of(columns.shape[1]))
        self._whole = whole
        self._columns = columns

    def read_blocks(self, spec: PackSpec, device: torch.device, block_numel: int = BLOCK_NUMEL) -> Iterator[RowBlock]:
        all_columns = self._columns.to(device)
        start_row = 0
        for values, scales, zeros in self._whole.read_blocks(spec, device, block_numel):
            assert scales is not None
            rows = torch.arange(start_row, start_row + len(values), device=device)
            columns = all_columns[rows // self.out_shard.size]
            groups = columns[:, ::GROUP_SIZE] // GROUP_SIZE
            yield RowBlock(
                values.gather(1, columns), scales.gather(1, groups), None if zeros is None else zeros.gather(1, groups)
            )
            start_row += len(values)
