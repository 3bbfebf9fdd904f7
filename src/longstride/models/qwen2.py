"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and optionally a sliding window in the later layers."""

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models.decoder import Decoder, pair_layers
from longstride.models.layers.attention import FULL_ATTENTION, Attention, read_layer_types, read_mask
from longstride.models.layers.base import Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.rope import read_rope

_DEFAULT_NUM_FULL_LAYERS = 28


def build(config: ModelConfig, loader: Loader) -> Decoder:
    builder = ModelBuilder(config, loader)
    head_dim = builder.read_llama_head_dim()
    rope = read_rope(config, head_dim)

    has_window = config.get_bool("use_sliding_window") and "sliding_window" in config.values
    num_full_layers = config.get("max_window_layers", _DEFAULT_NUM_FULL_LAYERS)
    if not isinstance(num_full_layers, int):
        raise config.error_for("max_window_layers", "a number of layers")
    layer_types = read_layer_types(config, lambda index: has_window and index >= num_full_layers)

    def build_attention(layer_index: int, prefix: str) -> Layer:
        mask = read_mask(config, layer_types[layer_index] if has_window else FULL_ATTENTION, rope)
        return Attention(builder, prefix, head_dim, mask=mask, qkv_bias=True, o_bias=False)

    return Decoder(builder, rope, pair_layers(builder, build_attention))
