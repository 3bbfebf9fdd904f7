"""Llama, and models with its architecture, such as SmolLM2."""

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models.decoder import HF_DECODER_NAMES, Decoder, DecoderNames, pair_layers
from longstride.models.layers.attention import Attention
from longstride.models.layers.base import Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.rope import read_rope


def build(config: ModelConfig, loader: Loader, names: DecoderNames = HF_DECODER_NAMES) -> Decoder:
    builder = ModelBuilder(config, loader)
    head_dim = builder.read_llama_head_dim()

    def build_attention(layer_index: int, prefix: str) -> Layer:
        return Attention(builder, prefix, head_dim)

    return Decoder(builder, read_rope(config, head_dim), pair_layers(builder, build_attention), names)
