"""Mistral and Ministral: Llama with a sliding window in all, some or none of its layers.

Ministral 3 and Devstral 2 also scale each query by its position.
"""

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models.decoder import Decoder, pair_layers
from longstride.models.layers.attention import Attention, read_layer_types, read_mask
from longstride.models.layers.base import Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.rope import read_query_scaling, read_rope


def build(config: ModelConfig, loader: Loader) -> Decoder:
    builder = ModelBuilder(config, loader)
    head_dim = builder.read_llama_head_dim()
    rope = read_rope(config, head_dim)
    query_scaling = read_query_scaling(config) if config.get("model_type") == "ministral3" else None
    layer_types = read_layer_types(config, lambda index: "sliding_window" in config.values)

    def build_attention(layer_index: int, prefix: str) -> Layer:
        mask = read_mask(config, layer_types[layer_index], rope)
        return Attention(
            builder, prefix, head_dim, mask=mask, query_scaling=query_scaling, qkv_bias=False, o_bias=False
        )

    return Decoder(builder, rope, pair_layers(builder, build_attention))


def build_text_model(config: ModelConfig, loader: Loader) -> Decoder:
    """Builds Mistral Small 3.1 or 3.2, Ministral 3 or Devstral Small 2 without its vision tower."""
    config.expect("model_type", "mistral", "ministral3")
    loader.checkpoint.rename(lambda name: name.removeprefix("language_model."))
    loader.checkpoint.skip("vision_tower.", "multi_modal_projector.")
    return build(config, loader)
