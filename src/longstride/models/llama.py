"""Llama, and models in its layout such as SmolLM2."""

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models.attention import Attention
from longstride.models.decoder import Decoder
from longstride.models.layers import ModelBuilder
from longstride.models.rope import read_rope


def build(config: ModelConfig, loader: Loader) -> Decoder:
    builder = ModelBuilder(config, loader)
    size = builder.head_size("head_dim", builder.hidden_size // config.size("num_attention_heads"))
    return Decoder(builder, read_rope(config, size), lambda _, name: Attention(builder, name, size))
