"""The LoRA ops of the Triton back end.

The weight's own GEMM runs unchanged, in whatever kernel its format takes, but leaves its sums in float32. The adapters'
term is added to those before the GEMM's epilogue. A small tier computes that term beside the GEMM. A large one computes
it afterwards, and never writes it to memory.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.lora import (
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
from longstride.kernels.triton.tensors import empty_aligned, ensure_aligned
from longstride.kernels.weights import RMSNorm, Weight, WeightFormat

_ROW_ALIGNMENT = 16


class TritonLoraOps(TritonGemmOps, LoraOps):
    """Implements `LoraOps`. `LoraArg` gives the layout of A and B."""

    def new_lora(self, weight: Weight, part_sizes: Sequence[int], max_loras: int, max_rank: int) -> LoraWeights:
        rows = column_rows(weight, PANEL_ROWS)
        a_width = triton.cdiv(weight.in_features, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        a = torch.zeros(max_loras, len(part_sizes), max_rank, a_width, dtype=self.dtype, device=self.device)
        b = a.new_zeros(max_loras, max_rank, len(rows))
        return describe_lora(part_sizes, max_rank, a, b, rows)

    def pack_lora(self, lora: LoraWeights, index: int, pairs: Sequence[LoraPair | None]) -> None:
        store_ranks_and_scales(lora, index, pairs)
        lora.b[index] = merge_b(lora, pairs, lora.max_rank).T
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
        gpu = self.gpu
        indices = layout.lora_indices
        assert indices is not None
        out = residual
        if out is None:
            width = weight.out_features // 2 if weight.gated else weight.out_features
            out = empty_aligned(len(x), width, out_dtype or self.dtype, self.device)

        normed = ensure_aligned(apply_input_norm(gpu, x, norm, self.dtype))
        branch = None
        if layout.max_tokens <= MAX_FORKED_TOKENS:
            branch = self.fork(
                layout.max_tokens, lambda: expand(gpu, shrink(gpu, normed, lora, indices), lora, indices)
            )

        if weight.format is WeightFormat.FP8_W8A8:  # a kernel that normalizes and rounds to FP8 has bits of its own
            sums = self._gemm_sums(x, weight, lora, layout.num_tokens, norm)
        else:
            sums = self._gemm_sums(normed, weight, lora, layout.num_tokens, norm=None)

        add_residual = tl.constexpr(residual is not None)
        gemm = EpilogueArg(sums, sums.stride(0), layout.num_tokens, out, out.stride(0), add_residual)
        if branch:
            finish(gpu, branch.join(), gemm, weight_arg(gpu, weight))
        else:
            expand_and_finish(gpu, shrink(gpu, normed, lora, indices), lora, indices, gemm, weight_arg(gpu, weight))
        return out

    def _gemm_sums(
        self, x: Tensor, weight: Weight, lora: LoraWeights, num_tokens: Tensor, norm: RMSNorm | None
    ) -> Tensor:
        """Returns the float32 sums from which `linear` would go on to its epilogue."""
        view = without_epilogue(weight, lora)
        sums = empty_aligned(len(x), view.out_features, torch.float32, self.device)
        gemm = TritonGemmOps._gemm if self._needs_triton_gemm(weight) else type(self)._gemm
        gemm(self, x, view, num_tokens, norm, sums, add_residual=False)
        return sums

    def _needs_triton_gemm(self, weight: Weight) -> bool:
        """Whether a weight's epilogue keeps it from a subclass's kernels, whose sums may have other bits."""
        return False
