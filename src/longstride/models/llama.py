"""Llama, and models in its layout such as SmolLM2."""

from longstride.checkpoint.config import Config
from longstride.checkpoint.loader import Loader
from longstride.models.attention import Attention
from longstride.models.decoder import Decoder
from longstride.models.layers import Builder
from longstride.models.rope import read_rope


def build(config: Config, loader: Loader) -> Decoder:
    builder = Builder(config, loader)
    size = builder.head_size("head_dim", builder.hidden // config.size("num_attention_heads"))
    return Decoder(builder, read_rope(config, size), lambda _, name: Attention(builder, name, size))
