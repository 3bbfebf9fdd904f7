"""LoRA adapters on the CPU. csrc/kernels/lora/lora.cpp describes the layout of their matrices."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.checks import require
from longstride.kernels.cpu.recording import FLOAT_FORMATS, Recording
from longstride.kernels.cpu.weights import convert_weight
from longstride.kernels.layout import Layout
from longstride.kernels.ops.lora import (
    RANK_MULTIPLE,
    LoraOps,
    LoraPair,
    LoraWeights,
    column_rows,
    describe_lora,
    merge_b,
    store_ranks_and_scales,
)
from longstride.kernels.weights import RMSNorm, Weight

RANK_BLOCK = _native.LORA_RANK_BLOCK


class CpuLoraOps(CpuBase, LoraOps):
    def new_lora(self, weight: Weight, part_sizes: Sequence[int], max_loras: int, max_rank: int) -> LoraWeights:
        require(max_rank > 0 and max_rank % RANK_MULTIPLE == 0, f"a max_rank that is a multiple of {RANK_MULTIPLE}")
        require(sum(part_sizes) == weight.out_features, "parts that make up the weight's rows")

        rows = column_rows(weight, self._native_isa.panel_width)
        a = self._arena.tensor([max_loras, len(part_sizes), max_rank * self._pad(weight.num_inputs)], self.dtype)
        b = self._arena.tensor([max_loras, max_rank * len(rows)], self.dtype)
        return describe_lora(part_sizes, max_rank, a, b, rows)

    def pack_lora(self, lora: LoraWeights, index: int, pairs: Sequence[LoraPair | None]) -> None:
        panel_width = self._native_isa.panel_width
        store_ranks_and_scales(lora, index, pairs)

        highest_rank = 0
        for part, pair in enumerate(pairs):
            if pair is None:
                continue
            rank, in_features = pair.a.shape
            padded_rank = math.ceil(rank / RANK_BLOCK) * RANK_BLOCK
            highest_rank = max(highest_rank, padded_rank)
            a = F.pad(pair.a, (0, self._pad(in_features) - in_features, 0, padded_rank - rank))
            blocks = a.view(padded_rank // RANK_BLOCK, RANK_BLOCK, -1, panel_width)
            _store_panel_rows(lora.a[index, part], blocks.transpose(1, 2))

        if highest_rank:
            panels = merge_b(lora, pairs, highest_rank).view(-1, panel_width, highest_rank)
            _store_panel_rows(lora.b[index], panels.transpose(1, 2))

    def lora_linear(
        self,
        x: Tensor,
        weight: Weight,
        lora: LoraWeights,
        layout: Layout,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,  # the output is always float32
    ) -> Tensor:
        assert layout.lora_indices is not None
        require(weight.num_experts == 1 and weight.halves is None, "one matrix in one format under an adapter")
        max_tokens = len(x)
        out_width = weight.out_features // 2 if weight.gated else weight.out_features

        with self._record() as rec:
            out = rec.new_output(max_tokens, out_width) if residual is None else residual
            rec.program.lora_linear(
                x=rec.tensor(x, max_tokens, weight.num_inputs),
                norm=rec.norm(norm, weight.in_features),
                weight=convert_weight(rec, weight),
                lora=self._convert_lora(rec, lora, weight),
                lora_indices=rec.address(layout.lora_indices, torch.int32, max_tokens),
                num_tokens=rec.row_count(layout.num_tokens, max_tokens),
                accumulate=residual is not None,
                out=rec.tensor(out, max_tokens, out_width),
            )
        return out

    def _convert_lora(self, rec: Recording, lora: LoraWeights, weight: Weight) -> _native.LoraWeights:
        max_loras, num_parts = lora.ranks.shape
        num_columns = self._pad(weight.out_features)
        return _native.LoraWeights(
            a=rec.address(lora.a, self.dtype, max_loras, num_parts, lora.max_rank * self._pad(weight.num_inputs)),
            b=rec.address(lora.b, self.dtype, max_loras, lora.max_rank * num_columns),
            ranks=rec.address(lora.ranks, torch.int32, max_loras, num_parts),
            scales=rec.address(lora.scales, torch.float32, max_loras, num_parts),
            column_parts=rec.address(lora.column_parts, torch.int32, num_columns),
            max_loras=max_loras,
            num_parts=num_parts,
            max_rank=lora.max_rank,
            format=FLOAT_FORMATS[self.dtype],
        )

    def _pad(self, num_columns: int) -> int:
        """Rounds up to whole panels."""
        panel_width = self._native_isa.panel_width
        return math.ceil(num_columns / panel_width) * panel_width


def _store_panel_rows(target: Tensor, rows: Tensor) -> None:
    """Writes [..., panel_width] to the start of `target`. In bfloat16 a row's two vectors are interleaved."""
    if rows.dtype == torch.bfloat16:
        rows = torch.unflatten(rows, -1, (2, -1)).transpose(-1, -2)
    target[: rows.numel()].view(rows.shape).copy_(rows)
