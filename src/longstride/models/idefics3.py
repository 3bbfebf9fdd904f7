"""The text model of Idefics3 and SmolVLM: Llama, under other names."""

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models import llama
from longstride.models.decoder import Decoder, DecoderNames

NAMES = DecoderNames(
    embedding="model.text_model.embed_tokens", norm="model.text_model.norm", layers="model.text_model.layers"
)


def build(config: ModelConfig, loader: Loader) -> Decoder:
    config.get_section("text_config").expect("model_type", "llama")
    loader.checkpoint.skip("model.vision_model.", "model.connector.")  # the tower has a loader of its own
    return llama.build(config, loader, NAMES)
