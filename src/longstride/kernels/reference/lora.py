"""LoRA adapters, a token at a time."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.lora import (
    NO_LORA,
    LoraOps,
    LoraPair,
    LoraWeights,
    describe_lora,
    merge_b,
    store_ranks_and_scales,
)
from longstride.kernels.reference.common import rms_norm
from longstride.kernels.weights import RMSNorm, Weight


class ReferenceLoraOps(LoraOps):
    def new_lora(self, weight: Weight, part_sizes: Sequence[int], max_loras: int, max_rank: int) -> LoraWeights:
        a = torch.zeros(max_loras, len(part_sizes), max_rank, weight.num_inputs)
        b = torch.zeros(max_loras, weight.out_features, max_rank)
        return describe_lora(part_sizes, max_rank, a, b, rows=torch.arange(weight.out_features))

    def pack_lora(self, lora: LoraWeights, index: int, pairs: Sequence[LoraPair | None]) -> None:
        store_ranks_and_scales(lora, index, pairs)
        lora.b[index] = merge_b(lora, pairs, lora.max_rank)
        lora.a[index] = 0
        for part, pair in enumerate(pairs):
            if pair:
                lora.a[index, part, : len(pair.a)] = pair.a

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
        """An adapter's term lies where a bias does, so each token is a GEMM with a bias of its own."""
        width = weight.out_features // 2 if weight.gated else weight.out_features
        out = torch.zeros(len(x), width) if residual is None else residual
        one_token = torch.ones(1, dtype=torch.int32)

        assert layout.lora_indices is not None
        for token, index in enumerate(layout.lora_indices[: int(layout.num_tokens)].tolist()):
            rows = slice(token, token + 1)
            bias = torch.zeros(weight.out_features) if weight.bias is None else weight.bias
            if index != NO_LORA:
                inputs = rms_norm(x[token], norm) if norm else x[token]
                low_rank = lora.a[index] @ inputs * lora.scales[index, :, None]
                bias = bias + (lora.b[index] * low_rank[lora.column_parts]).sum(1)
            self.linear(x[rows], replace(weight, bias=bias), one_token, norm=norm, residual=out[rows])
        return out
