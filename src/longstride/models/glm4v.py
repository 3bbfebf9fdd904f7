"""GLM-4.1V's text model: Llama with a norm after each layer too, and adjacent dimensions that turn together."""

from torch import Tensor

from longstride.checkpoint.config import Config
from longstride.checkpoint.loader import Loader
from longstride.kernels.weights import Norm
from longstride.models.attention import Attention
from longstride.models.decoder import Decoder
from longstride.models.layers import Builder, FeedForward, Layer, Step
from longstride.models.rope import read_rope


class _Normalized(Layer):
    def __init__(self, layer: Layer, after: Norm) -> None:
        self.layer, self.norm, self.after = layer, layer.norm, after

    def apply(self, x: Tensor, step: Step, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        kernels, live, result = step.kernels, step.layout.live_tokens, self.layer.apply(x, step, norm, None)
        kernels.normalize(result, self.after, live, result)
        return kernels.add_ranks(result[:, None], live, add_to)


def build(config: Config, loader: Loader) -> Decoder:
    builder = Builder(config, loader, eps=1e-5)
    size = builder.head_size("head_dim", builder.hidden // config.size("num_attention_heads"))
    rope = read_rope(config, size, share=1)
    # Reordering the rows of q and k alike changes no score, and gives the pairs that the kernels turn.
    turned = 2 * len(rope.frequencies)
    order = (range(0, turned, 2), range(1, turned, 2), range(turned, size))

    def attention(_: int, layer: str) -> Layer:
        made = Attention(builder, layer, size, biases=(True, False), order=order)
        return _Normalized(made, builder.norm(f"{layer}.post_self_attn_layernorm"))

    def feed_forward(builder: Builder, _: int, layer: str) -> Layer:
        return _Normalized(FeedForward(builder, layer), builder.norm(f"{layer}.post_mlp_layernorm"))

    return Decoder(builder, rope, attention, feed_forward)
