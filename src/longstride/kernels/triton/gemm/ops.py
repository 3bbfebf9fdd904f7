"""The weight, embedding and linear ops of the Triton back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.gemm import packing
from longstride.kernels.triton.gemm.embedding import embed, gather_rows
from longstride.kernels.triton.gemm.linear import linear
from longstride.kernels.triton.rms_norm import apply_input_norm
from longstride.kernels.triton.tensors import empty_aligned
from longstride.kernels.weights import GROUP_SIZE, RMSNorm, Weight, WeightFormat


class TritonGemmOps(TritonBase):
    """Implements the ops of `Kernels` that store or read a `Weight`."""

    def new_weight(
        self,
        out_features: int,
        in_features: int,
        format: WeightFormat,
        gated: bool = False,
        group_size: int = GROUP_SIZE,
        num_experts: int = 1,
    ) -> Weight:
        return packing.new_weight(
            out_features,
            in_features,
            format,
            gated=gated,
            group_size=group_size,
            num_experts=num_experts,
            device=self.device,
        )

    def pack(
        self, weight: Weight, start_row: int, values: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None
    ) -> None:
        packing.pack(weight, start_row, values, scales, zeros)

    def unpack(self, weight: Weight) -> Tensor:
        return packing.unpack(weight)

    def embed(self, weight: Weight, token_ids: Tensor, num_tokens: Tensor, vocab_start: int | None = None) -> Tensor:
        return embed(self.gpu, weight, token_ids, num_tokens, vocab_start or 0)

    def gather_rows(self, x: Tensor, indices: Tensor, num_rows: Tensor) -> Tensor:
        return gather_rows(self.gpu, x, indices, num_rows)

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        num_tokens: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        out = self._new_output(len(x), weight, out_dtype) if residual is None else residual
        self._gemm(x, weight, num_tokens, norm, out, add_residual=residual is not None)
        return out

    def merged_linear(
        self,
        x: Tensor,
        weights: Sequence[Weight],
        num_tokens: Tensor,
        *,
        norm: RMSNorm | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> list[Tensor]:
        x = apply_input_norm(self.gpu, x, norm, self.dtype)
        return super().merged_linear(x, weights, num_tokens, out_dtype=out_dtype)

    def _new_output(self, max_tokens: int, weight: Weight, out_dtype: torch.dtype | None) -> Tensor:
        width = weight.out_features // 2 if weight.gated else weight.num_experts * weight.out_features
        return empty_aligned(max_tokens, width, out_dtype or self.dtype, self.device)

    def _gemm(
        self, x: Tensor, weight: Weight, num_tokens: Tensor, norm: RMSNorm | None, out: Tensor, *, add_residual: bool
    ) -> None:
        x = apply_input_norm(self.gpu, x, norm, self.dtype)
        linear(self.gpu, x, weight, num_tokens, out, add_residual=add_residual)
