"""Chooses the format of a weight, and packs its rows with a back end."""

import logging
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from longstride.checkpoint.tensors import DAMAGE_ADVICE, TensorIndex
from longstride.checkpoint.weights.finite import first_non_finite_row
from longstride.checkpoint.weights.pack_spec import PackSpec, find_common_spec
from longstride.checkpoint.weights.reader import MatrixReader
from longstride.checkpoint.weights.rounding import Rounder, rounding_spec
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import GROUP_SIZE, Weight, WeightFormat

log = logging.getLogger("longstride")

# A large matrix is read in this many blocks, so that both the overhead and the extra memory stay a small share.
_NUM_BLOCKS = 64
_MIN_CPU_BLOCK_NUMEL = 2**20
_MIN_GPU_BLOCK_NUMEL = 2**24  # the time for a smaller block goes into kernel launches
_MAX_MERGED_GROWTH = 1.1  # enough to hold Q4_K in the format of Q5_K beside it


@dataclass(frozen=True)
class WeightPlan:
    """Describes one packed weight, whose rows are those of `readers` one after another."""

    readers: list[MatrixReader]
    spec: PackSpec
    gated: bool = False
    num_experts: int = 1
    input_permutation: Tensor | None = None
    num_padding_columns: int = 0

    @property
    def out_features(self) -> int:
        """The number of rows of one expert."""
        return sum(reader.num_rows for reader in self.readers) // self.num_experts

    @property
    def in_features(self) -> int:
        return self.readers[0].in_shard.size


class WeightPacker:
    """Builds the weights of one back end. In a dry run it reads no rows, and its weights hold no data."""

    def __init__(self, kernels: Kernels, *, is_dry_run: bool) -> None:
        self._kernels = kernels
        self._is_dry_run = is_dry_run
        dtype_name = str(kernels.dtype).removeprefix("torch.")
        self.float_spec = PackSpec(WeightFormat(dtype_name))

    def choose_spec(self, readers: list[MatrixReader], quantize_to: WeightFormat | None) -> PackSpec | None:
        """Returns the spec that holds all these matrices, if there is one. Floats are quantized to `quantize_to`."""
        specs = {self._preferred_spec(reader, quantize_to) for reader in readers}
        return find_common_spec(specs, readers[0].in_shard.size)

    def is_worth_merging(self, *parts: list[MatrixReader], quantize_to: WeightFormat | None) -> bool:
        """Whether these lists of matrices take little more memory in one weight than in a weight each."""

        def count_bytes(readers: list[MatrixReader]) -> int:
            plan = self._plan_exactly(readers, quantize_to) or WeightPlan(readers, self.float_spec)
            return self.count_bytes(plan)

        all_readers = [reader for part in parts for reader in part]
        return count_bytes(all_readers) <= _MAX_MERGED_GROWTH * sum(map(count_bytes, parts))

    def plan_halves(
        self, gates: list[MatrixReader], ups: list[MatrixReader], quantize_to: WeightFormat | None, num_experts: int
    ) -> tuple[WeightPlan, WeightPlan] | None:
        """Plans gate and up projections as `Weight.halves`, or returns None if they should share a format."""
        is_permuted = any(reader.input_permutations is not None for reader in gates + ups)
        if is_permuted or self.is_worth_merging(gates, ups, quantize_to=quantize_to):
            return None

        def plan_half(readers: list[MatrixReader]) -> WeightPlan:
            plan = self.plan(readers, quantize_to, num_experts=num_experts)
            return replace(plan, spec=_without_fp8_inputs(plan.spec))  # both halves take the same input

        return plan_half(gates), plan_half(ups)

    def plan(
        self,
        readers: list[MatrixReader],
        quantize_to: WeightFormat | None,
        *,
        gated: bool = False,
        num_experts: int = 1,
    ) -> WeightPlan:
        """Plans one weight. If no packed format holds it exactly, it is dequantized, with a warning."""
        plan = self._plan_exactly(readers, quantize_to, num_experts)
        if plan is not None:
            return replace(plan, gated=gated)

        if not self._is_dry_run:
            self._warn_of_dequantization(readers)
        return WeightPlan(readers, self.float_spec, gated, num_experts)

    def count_bytes(self, plan: WeightPlan) -> int:
        """Returns the size of the packed matrices, without their input permutation."""
        format, group_size = plan.spec
        expert_bytes = self._kernels.weight_bytes(plan.out_features, plan.in_features, format, group_size)
        return plan.num_experts * expert_bytes

    def pack(self, plan: WeightPlan, tensors: TensorIndex) -> Weight:
        """Reads and packs the rows. `tensors` names any tensor that is damaged."""
        format, group_size = plan.spec
        if self._is_dry_run:
            weight = Weight(plan.out_features, plan.in_features, format, plan.gated, torch.empty(0))
            weight.input_permutation = plan.input_permutation
            return weight

        weight = self._kernels.new_weight(
            plan.out_features, plan.in_features, format, plan.gated, group_size, plan.num_experts
        )
        start_row = 0
        for reader in plan.readers:
            self._pack_rows(weight, start_row, reader, plan.spec, tensors)
            start_row += reader.num_rows

        if plan.input_permutation is not None:
            weight.input_permutation = plan.input_permutation.contiguous().to(self._kernels.device)
            weight.num_padding_columns = plan.num_padding_columns
        return weight

    def _plan_exactly(
        self, readers: list[MatrixReader], quantize_to: WeightFormat | None, num_experts: int = 1
    ) -> WeightPlan | None:
        """Returns None unless these matrices share a spec, and each expert's share the order of their columns."""
        spec = self.choose_spec(readers, quantize_to)
        if spec is None:
            return None
        plan = WeightPlan(readers, spec, num_experts=num_experts)
        if all(reader.input_permutations is None for reader in readers):
            return plan
        input_permutation = _find_common_permutation(readers, num_experts)
        return None if input_permutation is None else replace(plan, input_permutation=input_permutation)

    def _preferred_spec(self, reader: MatrixReader, quantize_to: WeightFormat | None) -> PackSpec:
        """Returns the spec in which these matrices would be packed on their own."""
        stored_spec = reader.stored_spec
        if stored_spec is not None:
            keeps_float32_inputs = self.float_spec.format is WeightFormat.FLOAT32
            return _without_fp8_inputs(stored_spec) if keeps_float32_inputs else stored_spec

        in_features = reader.in_shard.size
        if quantize_to is None or in_features % GROUP_SIZE:
            return self.float_spec
        return rounding_spec(quantize_to, in_features)

    def _pack_rows(
        self, weight: Weight, start_row: int, reader: MatrixReader, spec: PackSpec, tensors: TensorIndex
    ) -> None:
        device = self._kernels.device
        min_block_numel = _MIN_CPU_BLOCK_NUMEL if device.type == "cpu" else _MIN_GPU_BLOCK_NUMEL
        numel = reader.num_rows * reader.in_shard.size
        block_numel = max(min_block_numel, numel // _NUM_BLOCKS)

        rounder = Rounder(self._kernels, reader, spec, tensors)
        num_rows_done = 0
        for block in reader.read_blocks(spec, device, block_numel):
            bad_row = first_non_finite_row(block.values)
            if bad_row is not None:
                name = reader.matrix_name((num_rows_done + bad_row) // reader.out_shard.size)
                raise tensors.error_for(name, "holds a weight that is NaN or infinite", DAMAGE_ADVICE)

            if block.scales is None:
                block = rounder.round(block.values, num_rows_done)
            self._kernels.pack(weight, start_row + num_rows_done, *block)
            num_rows_done += len(block.values)

    def _warn_of_dequantization(self, readers: list[MatrixReader]) -> None:
        problem = "has parts that share no packed format"
        if len(readers) == 1:
            problem = "has groups that no kernel takes"
        name = readers[0].names[0]
        log.warning("the weight of %s %s, so it is held in %s", name, problem, self.float_spec.format.value)


def _without_fp8_inputs(spec: PackSpec) -> PackSpec:
    return spec._replace(format=WeightFormat.FP8) if spec.format is WeightFormat.FP8_W8A8 else spec


def _find_common_permutation(readers: list[MatrixReader], num_experts: int) -> Tensor | None:
    """Returns each expert's input permutation, or None if the matrices that make up one expert disagree."""
    in_features = readers[0].in_shard.size
    identity = torch.arange(in_features, dtype=torch.int32)

    permutations = []
    for reader in readers:
        if reader.input_permutations is None:
            permutations.append(identity.expand(reader.num_matrices, -1))
        else:
            permutations.append(reader.input_permutations)

    by_expert = torch.cat(permutations).view(num_experts, -1, in_features)
    if (by_expert == by_expert[:, :1]).all():
        return by_expert[:, 0]
    return None
