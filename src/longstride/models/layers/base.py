"""The interface of a layer, and the context in which it runs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from longstride.cache.storage import Cache
from longstride.kernels.layout import Layout
from longstride.kernels.ops.all_reduce import NextNorm
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import RMSNorm


@dataclass(frozen=True)
class ForwardContext:
    """What every layer of one forward pass reads."""

    kernels: Kernels
    layout: Layout
    cache: Cache
    cos_sin: Tensor  # RoPE at this step's positions
    per_layer_inputs: Tensor | None = None  # Gemma 4's per-layer embeddings: float32 [tokens, layers, width]
    next_norm: NextNorm | None = None  # the next layer's, for this layer's all-reduce to compute

    @property
    def num_tokens(self) -> Tensor:
        return self.layout.num_tokens

    @property
    def applies_adapters(self) -> bool:
        return self.layout.lora_indices is not None


class Layer(ABC):
    """A token mixer or a feed-forward network, with the RMSNorm that precedes it.

    The norm is fused into the first GEMM and the residual add into the last, so both are arguments of `forward`.
    """

    norm: RMSNorm
    # Whether it reads its input only through its norm, and gives `ctx.next_norm` to the all-reduce that ends it.
    fuses_norms = False

    def __call__(self, residual: Tensor, ctx: ForwardContext, normalized: Tensor | None = None) -> None:
        """Computes residual += layer(norm(residual)), in place. The layer before may have computed that norm."""
        with ctx.kernels.trace_range(type(self).__name__):
            if normalized is None:
                self.forward(residual, ctx, self.norm, residual)
            else:
                self.forward(normalized, ctx, None, residual)

    @abstractmethod
    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        """Returns the layer's output in float32. `norm` and `residual` are as in `Kernels.linear`."""


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """Views [..., num_heads * head_dim] as [..., num_heads, head_dim]."""
    return x.view(*x.shape[:-1], -1, head_dim)
