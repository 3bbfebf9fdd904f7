"""The optional op set of an engine that serves LoRA adapters (Hu et al., 2021).

An adapter adds scale * (x @ A.T) @ B.T to a linear layer's output. The device holds up to `max_loras` adapters, each
under its *LoRA index*, and every token of a step names one of them or none.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import Activation, RMSNorm, Weight

NO_LORA = -1  # the LoRA index of a token of the base model, and of padding
RANK_MULTIPLE = 16  # of `max_rank`


class LoraPair(NamedTuple):
    """One adapter's matrices for one linear layer, in the model's type."""

    a: Tensor  # [rank, in_features]
    b: Tensor  # [out_features, rank]
    scale: float


@dataclass(frozen=True, kw_only=True)
class LoraWeights:
    """All adapters' matrices for one `Weight`. Each linear layer that is merged into that weight is a *part*."""

    part_sizes: tuple[int, ...]  # the weight's rows, in order
    max_rank: int
    a: Tensor  # these two have the back end's own layout, whose first axis is the LoRA index
    b: Tensor
    ranks: Tensor  # int32 [max_loras, parts]; 0 where an adapter leaves a part alone
    scales: Tensor  # float32 [max_loras, parts]
    column_rows: Tensor  # see `column_rows`
    column_parts: Tensor  # int32: the part of each of those rows


class LoraOps(Kernels):
    """A back end whose linear layers can add each token's own adapter."""

    @abstractmethod
    def new_lora(self, weight: Weight, part_sizes: Sequence[int], max_loras: int, max_rank: int) -> LoraWeights:
        """Allocates room for adapters, all of rank 0. The weight is one matrix."""

    @abstractmethod
    def pack_lora(self, lora: LoraWeights, index: int, pairs: Sequence[LoraPair | None]) -> None:
        """Replaces one adapter, after the steps already launched. `pairs` is on this device, with one for each part."""

    @abstractmethod
    def lora_linear(
        self,
        x: Tensor,
        weight: Weight,
        lora: LoraWeights,
        layout: Layout,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Computes `linear`, with each token's adapter added to the sums, before the bias and the activation.

        An adapter reads the normalized input before it is permuted or rounded for the weight's format. The layout has
        `lora_indices`, and a token with NO_LORA there gets the bits of `linear`. Another's bits depend on neither its
        adapter's index nor `max_loras` nor `max_rank`.
        """

    def merged_lora_linear(
        self,
        x: Tensor,
        weights: Sequence[Weight],
        loras: Sequence[LoraWeights],
        layout: Layout,
        *,
        norm: RMSNorm | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> list[Tensor]:
        """Does for `merged_linear` what `lora_linear` does for `linear`."""
        pairs = zip(weights, loras, strict=True)
        return [self.lora_linear(x, weight, lora, layout, norm=norm, out_dtype=out_dtype) for weight, lora in pairs]


def column_rows(weight: Weight, panel_width: int) -> Tensor:
    """Returns the weight's row for each column of a GEMM's sums, if rows are stored in panels of this many.

    Half of a gated panel holds gate rows, and the other half their up rows. Padding repeats the last real row.
    """
    num_panels = -(-weight.out_features // panel_width)
    columns = torch.arange(num_panels * panel_width)
    if not weight.gated:
        return columns.clamp_max(weight.out_features - 1)

    intermediate_size = weight.out_features // 2
    half_width = panel_width // 2
    channels = columns // panel_width * half_width + columns % half_width
    halves = columns // half_width % 2
    return halves * intermediate_size + channels.clamp_max(intermediate_size - 1)


def describe_lora(part_sizes: Sequence[int], max_rank: int, a: Tensor, b: Tensor, rows: Tensor) -> LoraWeights:
    """Completes a back end's `a` and `b`. `rows` comes from `column_rows`."""
    device = a.device
    row_parts = torch.repeat_interleave(torch.tensor(part_sizes))
    return LoraWeights(
        part_sizes=tuple(part_sizes),
        max_rank=max_rank,
        a=a,
        b=b,
        ranks=torch.zeros(len(a), len(part_sizes), dtype=torch.int32, device=device),
        scales=torch.zeros(len(a), len(part_sizes), device=device),
        column_rows=rows.to(device),
        column_parts=row_parts[rows].to(device, torch.int32),
    )


def store_ranks_and_scales(lora: LoraWeights, index: int, pairs: Sequence[LoraPair | None]) -> None:
    ranks = [len(pair.a) if pair else 0 for pair in pairs]
    scales = [pair.scale if pair else 0.0 for pair in pairs]
    assert max(ranks) <= lora.max_rank
    lora.ranks[index] = torch.tensor(ranks, dtype=torch.int32)
    lora.scales[index] = torch.tensor(scales)


def merge_b(lora: LoraWeights, pairs: Sequence[LoraPair | None], rank: int) -> Tensor:
    """Returns all parts' B as [columns of the sums, rank], with zeros where a part has a lower rank or no adapter."""
    merged = lora.b.new_zeros(sum(lora.part_sizes), rank)
    for rows, pair in zip(merged.split_with_sizes(lora.part_sizes), pairs, strict=True):
        if pair:
            rows[:, : len(pair.a)] = pair.b
    return merged[lora.column_rows]


def without_epilogue(weight: Weight, lora: LoraWeights) -> Weight:
    """Returns a view of a weight whose GEMM gives its plain sums, in the order of `column_rows`."""
    assert weight.num_experts == 1 and weight.halves is None
    out_features = len(lora.column_rows) if weight.gated else weight.out_features
    return replace(
        weight, out_features=out_features, gated=False, bias=None, activation=Activation.IDENTITY, output_scale=1.0
    )
