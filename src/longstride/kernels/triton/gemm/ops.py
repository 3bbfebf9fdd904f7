"""The weight, embedding and GEMM ops of the Triton back end."""

import torch
from torch import Tensor

from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.gemm import packing
from longstride.kernels.triton.gemm.embedding import embed, gather
from longstride.kernels.triton.gemm.linear import linear
from longstride.kernels.triton.tensors import empty_aligned
from longstride.kernels.weights import GROUP, RMSNorm, Weight, WeightFormat


class TritonGemmOps(TritonBase):
    def new_weight(
        self, outputs: int, inputs: int, format: WeightFormat, gated: bool = False, group: int = GROUP, experts: int = 1
    ) -> Weight:
        return packing.new_weight(outputs, inputs, format, gated, group, experts, self.device)

    def pack(
        self, weight: Weight, start: int, values: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None
    ) -> None:
        packing.pack(weight, start, values, scales, zeros)

    def unpack(self, weight: Weight) -> Tensor:
        return packing.unpack(weight)

    def embed(self, table: Weight, ids: Tensor, live: Tensor, first: int | None = None) -> Tensor:
        return embed(self.gpu, table, ids, live, first or 0)

    def gather_rows(self, stream: Tensor, index: Tensor, live: Tensor) -> Tensor:
        return gather(self.gpu, stream, index, live)

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        live: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        width = weight.out_features // 2 if weight.gated else weight.num_experts * weight.out_features
        out = empty_aligned(len(x), width, out_dtype or self.dtype, self.device) if residual is None else residual
        return linear(self.gpu, self._input(x, norm), weight, live, out, add=residual is not None)
