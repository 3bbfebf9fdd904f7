"""A model's config.json."""

from typing import Any

from longstride.checkpoint.sentence_transformers import EmbeddingSpec, read_task
from longstride.checkpoint.settings import Settings, without_nulls
from longstride.checkpoint.source import ModelSource


class ModelConfig(Settings):
    """Holds a model's settings. In a multimodal model, those in `text_config` override those at the top level."""

    def __init__(self, values: dict[str, Any], file: str = "config.json", source: ModelSource | None = None) -> None:
        super().__init__(values, file)
        self.source = source
        self.is_embedding_model = False  # whether a pooling head takes the place of the LM head

        text_config = values.get("text_config")
        if isinstance(text_config, dict):
            self.values |= without_nulls(text_config)

        # The top level names the whole model. The LM head belongs to that, so it also decides whether the head is tied.
        for key in ("architectures", "tie_word_embeddings"):
            if values.get(key) is not None:
                self.values[key] = values[key]

    @classmethod
    def read(cls, source: ModelSource) -> "ModelConfig":
        source.require("config.json")
        file = source.name if source.gguf else "config.json"
        config = cls(source.read_json("config.json"), file, source)
        config.is_embedding_model = isinstance(read_task(source), EmbeddingSpec)
        return config

    def get_layer_types(self, default: list[str], *supported: str, key: str = "layer_types") -> list[str]:
        """Returns the type of each layer. `default` has one entry for each layer, and so gives their number."""
        num_layers = len(default)
        layer_types = self.get(key, default)
        has_one_per_layer = isinstance(layer_types, list) and len(layer_types) == num_layers
        if has_one_per_layer and all(layer_type in supported for layer_type in layer_types):
            return list(layer_types)
        raise self.error_for(key, f"{' or '.join(supported)} for each of {num_layers} layers")
