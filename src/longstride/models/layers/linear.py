"""Linear layers. Those that are built from these classes take LoRA adapters."""

from itertools import islice
from typing import Self

import torch
from torch import Tensor

from longstride.checkpoint.loader import Projections
from longstride.kernels.ops.lora import LoraOps, LoraWeights
from longstride.kernels.weights import RMSNorm, Weight
from longstride.models.layers.base import ForwardContext
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.lora_target import LoraTarget
from longstride.parallel.state import ShardRange, Size


class Linear:
    """One GEMM over a step's tokens. Its weight was loaded from `projections`, one below the other."""

    def __init__(self, builder: ModelBuilder, weight: Weight, projections: Projections, in_features: Size) -> None:
        self.weight = weight
        out_shards = {name: ShardRange.of(size) for name, size in projections.items()}
        self.output_sizes = [shard.size for shard in out_shards.values()]
        self._target = LoraTarget(weight, out_shards, ShardRange.of(in_features))
        builder.lora_targets.append(self._target)

    @classmethod
    def load(
        cls, builder: ModelBuilder, name: str, out_features: Size, in_features: Size, *, bias: bool = False
    ) -> Self:
        """Loads one linear layer."""
        projections = {name: out_features}
        return cls(builder, builder.loader.linear(projections, in_features, bias=bias), projections, in_features)

    @property
    def lora(self) -> LoraWeights | None:
        return self._target.lora

    def __call__(
        self,
        x: Tensor,
        ctx: ForwardContext,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Computes `Kernels.linear`, with each token's adapter if the step has adapters."""
        lora = self.lora
        if lora is None or not ctx.applies_adapters:
            return ctx.kernels.linear(x, self.weight, ctx.num_tokens, norm=norm, residual=residual, out_dtype=out_dtype)

        return ctx.kernels.require(LoraOps).lora_linear(
            x, self.weight, lora, ctx.layout, norm=norm, residual=residual, out_dtype=out_dtype
        )


class RowParallelLinear:
    """A layer's output projection. Ranks split its inputs, and sum their results in float32."""

    def __init__(self, builder: ModelBuilder, name: str, in_features: Size, *, bias: bool = False) -> None:
        self.parallel = builder.parallel
        self._linear = Linear.load(builder, name, builder.hidden_size, in_features, bias=bias)
        self.weight = self._linear.weight

    def __call__(self, x: Tensor, ctx: ForwardContext, residual: Tensor | None) -> Tensor:
        if self.parallel.tp_size == 1:
            return self._linear(x, ctx, residual=residual, out_dtype=torch.float32)
        if not ctx.applies_adapters:
            return self.parallel.row_parallel_linear(
                ctx.kernels, x, self.weight, ctx.num_tokens, residual, ctx.next_norm
            )
        partial = self._linear(x, ctx, out_dtype=torch.float32)
        return self.parallel.all_reduce(ctx.kernels, partial, ctx.num_tokens, residual, ctx.next_norm)


class MergedLinear:
    """Linear layers that read the same input, such as q, k and v. Neighbours that are stored alike share one GEMM.

    `projections` maps each layer's name to its outputs. `in_features` is hidden_size by default.
    """

    def __init__(
        self, builder: ModelBuilder, projections: Projections, *, bias: bool = False, in_features: int | None = None
    ) -> None:
        in_features = in_features or builder.hidden_size
        remaining = iter(projections.items())
        self.gemms: list[Linear] = []
        for weight, output_sizes in builder.loader.merged_linears(projections, in_features, bias=bias):
            merged = dict(islice(remaining, len(output_sizes)))
            self.gemms.append(Linear(builder, weight, merged, in_features))

    def __call__(
        self, x: Tensor, ctx: ForwardContext, norm: RMSNorm | None, out_dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        """Returns each layer's output, in the order of `projections`."""
        results = run_together(self.gemms, x, ctx, norm, out_dtype)
        outputs: list[Tensor] = []
        for merged, gemm in zip(results, self.gemms, strict=True):
            outputs += merged.split_with_sizes(gemm.output_sizes, 1)
        return outputs


def run_together(
    gemms: list[Linear], x: Tensor, ctx: ForwardContext, norm: RMSNorm | None, out_dtype: torch.dtype | None = None
) -> list[Tensor]:
    """Computes GEMMs of the same input, which share its norm and may overlap."""
    weights = [gemm.weight for gemm in gemms]
    loras = [gemm.lora for gemm in gemms if gemm.lora]
    if loras and ctx.applies_adapters:
        ops = ctx.kernels.require(LoraOps)
        return ops.merged_lora_linear(x, weights, loras, ctx.layout, norm=norm, out_dtype=out_dtype)
    return ctx.kernels.merged_linear(x, weights, ctx.num_tokens, norm=norm, out_dtype=out_dtype)


def load_gate_up(builder: ModelBuilder, projections: Projections) -> list[Linear]:
    """Loads a gated MLP's first projections as one gated GEMM, or as two plain ones if their formats differ."""
    weights = builder.loader.gate_and_up(projections, builder.hidden_size)
    if len(weights) == 1:
        return [Linear(builder, weights[0], projections, builder.hidden_size)]

    linears = []
    for weight, (name, size) in zip(weights, projections.items(), strict=True):
        linears.append(Linear(builder, weight, {name: size}, builder.hidden_size))
    return linears
