"""Qwen3: Llama with normalised queries and keys."""

from longstride.checkpoint.config import Config
from longstride.checkpoint.loader import Loader
from longstride.models.decoder import Decoder
from longstride.models.layers import Attention, Builder
from longstride.models.rope import read_rope


def build(config: Config, loader: Loader) -> Decoder:
    config.expect("use_sliding_window", False)
    builder = Builder(config, loader)
    size = builder.head_size("head_dim", 128)
    return Decoder(builder, read_rope(config, size), lambda _, name: Attention(builder, name, size, qk_norm=True))
