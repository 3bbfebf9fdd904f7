"""A sublayer with an RMSNorm after it as well as before it."""

from torch import Tensor

from longstride.kernels.weights import RMSNorm
from longstride.models.layers.base import ForwardContext, Layer


class SandwichNorm(Layer):
    """Wraps a layer, and normalizes its output before the residual add."""

    def __init__(self, layer: Layer, post_norm: RMSNorm) -> None:
        self.layer = layer
        self.norm = layer.norm
        self.post_norm = post_norm
        self.residual_scale: Tensor | None = None  # one number, which multiplies the sum

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        assert residual is not None
        output = self.layer.forward(hidden_states, ctx, norm, residual=None)
        ctx.kernels.add_rms_norm(output, self.post_norm, ctx.num_tokens, residual, self.residual_scale)
        return residual
