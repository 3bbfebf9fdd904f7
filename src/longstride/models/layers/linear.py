"""Several linear layers in as few GEMMs as possible."""

import torch
from torch import Tensor

from longstride.checkpoint.loader import Projections
from longstride.kernels.weights import RMSNorm
from longstride.models.layers.base import ForwardContext
from longstride.models.layers.builder import ModelBuilder


class MergedLinear:
    """Linear layers that read the same input, such as q, k and v. Neighbours that are stored alike share one GEMM.

    `projections` maps each layer's name to its outputs. `in_features` is hidden_size by default.
    """

    def __init__(
        self, builder: ModelBuilder, projections: Projections, *, bias: bool = False, in_features: int | None = None
    ) -> None:
        self.gemms = builder.loader.merged_linears(projections, in_features or builder.hidden_size, bias=bias)

    def __call__(
        self, x: Tensor, ctx: ForwardContext, norm: RMSNorm | None, out_dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        """Returns each layer's output, in the order of `projections`."""
        weights = [weight for weight, _ in self.gemms]
        results = ctx.kernels.merged_linear(x, weights, ctx.num_tokens, norm=norm, out_dtype=out_dtype)

        outputs: list[Tensor] = []
        for merged, (_, output_sizes) in zip(results, self.gemms, strict=True):
            outputs += merged.split_with_sizes(output_sizes, 1)
        return outputs
