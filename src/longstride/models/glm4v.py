"""GLM-4.1V's text model: Llama with a norm after each layer too, and adjacent dimensions that turn together."""

from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.weights import RMSNorm
from longstride.models.attention import Attention
from longstride.models.decoder import Decoder
from longstride.models.layers import MLP, ForwardContext, Layer, ModelBuilder
from longstride.models.rope import read_rope


class _Normalized(Layer):
    def __init__(self, layer: Layer, after: RMSNorm) -> None:
        self.layer, self.norm, self.after = layer, layer.norm, after

    def apply(self, x: Tensor, step: ForwardContext, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        kernels, live, result = step.kernels, step.layout.num_tokens, self.layer.apply(x, step, norm, None)
        kernels.rms_norm(result, self.after, live, result)
        return kernels.sum_ranks(result[:, None], live, residual)


def build(config: ModelConfig, loader: Loader) -> Decoder:
    builder = ModelBuilder(config, loader, eps=1e-5)
    size = builder.head_size("head_dim", builder.hidden_size // config.size("num_attention_heads"))
    rope = read_rope(config, size, share=1)
    # Reordering the rows of q and k alike changes no score, and gives the pairs that the kernels turn.
    turned = 2 * len(rope.frequencies)
    order = (range(0, turned, 2), range(1, turned, 2), range(turned, size))

    def attention(_: int, layer: str) -> Layer:
        made = Attention(builder, layer, size, biases=(True, False), order=order)
        return _Normalized(made, builder.norm(f"{layer}.post_self_attn_layernorm"))

    def feed_forward(builder: ModelBuilder, _: int, layer: str) -> Layer:
        return _Normalized(MLP(builder, layer), builder.norm(f"{layer}.post_mlp_layernorm"))

    return Decoder(builder, rope, attention, feed_forward)
