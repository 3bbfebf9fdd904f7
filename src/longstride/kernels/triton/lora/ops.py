"""The LoRA ops of the Triton back end.

The weight's own GEMM runs unchanged, in whatever kernel its format takes, but leaves its sums in float32. The adapters'
term is added to those before the GEMM's epilogue. A small tier computes that term beside the GEMM. A large one computes
it afterwards, and never writes it to memory.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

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
    without_epilogue,
)
from longstride.kernels.triton.branches import MAX_FORKED_TOKENS
from longstride.kernels.triton.gemm.ops import TritonGemmOps
from longstride.kernels.triton.gemm.packing import PANEL_ROWS
from longstride.kernels.triton.gemm.weight_arg import weight_arg
from longstride.kernels.triton.lora.expand import EpilogueArg, expand, expand_and_finish, finish
from longstride.kernels.triton.lora.shrink import shrink
from longstride.kernels.triton.rms_norm import apply_input_norm
from longstride.kernels.triton.tensors import ensure_aligned
from longstride.kernels.weights import RMSNorm, Weight, WeightFormat

_ROW_ALIGNMENT = 16


class AdaptedGemm(NamedTuple):
    weight: Weight
    lora: LoraWeights
    out: Tensor


class TritonLoraOps(TritonGemmOps, LoraOps):
    """Implements `LoraOps`. `LoraArg` gives the layout of A and B."""

    def new_lora(self, weight: Weight, part_sizes: Sequence[int], max_loras: int, max_rank: int) -> LoraWeights:
        rows = column_rows(weight, PANEL_ROWS)
        a_width = triton.cdiv(weight.num_inputs, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        a = torch.zeros(max_loras, len(part_sizes), max_rank, a_width, dtype=self.dtype, device=self.device)
        b = a.new_zeros(max_loras, max_rank // RANK_MULTIPLE, len(rows), RANK_MULTIPLE)
        return describe_lora(part_sizes, max_rank, a, b, rows)

    def pack_lora(self, lora: LoraWeights, index: int, pairs: Sequence[LoraPair | None]) -> None:
        store_ranks_and_scales(lora, index, pairs)
        b = merge_b(lora, pairs, lora.max_rank)
        lora.b[index] = b.view(len(b), -1, RANK_MULTIPLE).transpose(0, 1)
        lora.a[index] = 0
        for part, pair in enumerate(pairs):
            if pair:
                rank, in_features = pair.a.shape
                lora.a[index, part, :rank, :in_features] = pair.a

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
        out = self._new_output(len(x), weight, out_dtype) if residual is None else residual
        self._adapted_gemms(x, [AdaptedGemm(weight, lora, out)], layout, norm, add_residual=residual is not None)
        return out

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
        gemms = []
        for weight, lora in zip(weights, loras, strict=True):
            gemms.append(AdaptedGemm(weight, lora, self._new_output(len(x), weight, out_dtype)))
        self._adapted_gemms(x, gemms, layout, norm, add_residual=False)
        return [gemm.out for gemm in gemms]

    def _adapted_gemms(
        self, x: Tensor, gemms: Sequence[AdaptedGemm], layout: Layout, norm: RMSNorm | None, *, add_residual: bool
    ) -> None:
        gpu = self.gpu
        indices = layout.lora_indices
        num_tokens = layout.num_tokens
        assert indices is not None
        normed = self._adapter_input(x, [gemm.weight for gemm in gemms], norm, num_tokens)

        def compute_delta(lora: LoraWeights) -> Tensor:
            return expand(gpu, self._shrink(normed, lora, indices), lora, indices)

        branches = []
        if layout.max_tokens <= MAX_FORKED_TOKENS:
            branches = [self.fork(layout.max_tokens, partial(compute_delta, gemm.lora)) for gemm in gemms]

        views = [without_epilogue(gemm.weight, gemm.lora) for gemm in gemms]
        if any(view.format is WeightFormat.FP8_W8A8 for view in views):  # a norm that rounds to FP8 has its own bits
            all_sums = self.merged_linear(x, views, num_tokens, norm=norm, out_dtype=torch.float32)
        else:
            all_sums = self.merged_linear(normed, views, num_tokens, out_dtype=torch.float32)

        for index, (weight, lora, out) in enumerate(gemms):
            sums = all_sums[index]
            epilogue = EpilogueArg(sums, sums.stride(0), num_tokens, out, out.stride(0), tl.constexpr(add_residual))
            w = weight_arg(gpu, weight)
            if branches:
                finish(gpu, branches[index].join(), epilogue, w)
            else:
                expand_and_finish(gpu, self._shrink(normed, lora, indices), lora, indices, epilogue, w)

    def _adapter_input(self, x: Tensor, weights: Sequence[Weight], norm: RMSNorm | None, num_tokens: Tensor) -> Tensor:
        return ensure_aligned(apply_input_norm(self.gpu, x, norm, self.dtype))

    def _shrink(self, x: Tensor, adapters: LoraWeights, lora_indices: Tensor) -> Tensor:
        return shrink(self.gpu, x, adapters, lora_indices)
