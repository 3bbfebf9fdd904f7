"""The vision tower of Idefics3 and SmolVLM: SigLIP (Zhai et al., 2023), which takes square tiles of one size."""

from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.models.vision.layers import MLP, VisionLayer, read_activation
from longstride.models.vision.tower import NUM_CHANNELS, VisionTower, read_vision_config
from longstride.models.vision.weights import TowerLoader

PREFIX = "model.vision_model"
CONNECTOR = "model.connector.modality_projection.proj"


class Idefics3Tower(VisionTower):
    family = "idefics3"

    def __init__(self, config: ModelConfig, loader: TowerLoader) -> None:
        vision = read_vision_config(config)
        num_heads = vision.get_size("num_attention_heads", 16)
        super().__init__(config, loader, num_heads=num_heads, merge_size=config.get_size("scale_factor", 2))
        size = self.hidden_size
        eps = vision.get_float("layer_norm_eps", 1e-6)

        self.tile_size = vision.get_size("image_size")
        side = self.tile_size // self.patch_size
        if side % self.merge_size:
            raise config.error_for("scale_factor", f"a divisor of the {side} patches along a tile's side")
        patch_shape = (NUM_CHANNELS, self.patch_size, self.patch_size)
        self._patch_embedding = loader.linear(f"{PREFIX}.embeddings.patch_embedding", size, *patch_shape)
        positions = loader.tensor(f"{PREFIX}.embeddings.position_embedding.weight", (side * side, size))
        self._positions = positions.view(side, side, size)

        intermediate_size = vision.get_size("intermediate_size", 3072)
        self.layers = []
        for index in range(vision.get_size("num_hidden_layers", 12)):
            prefix = f"{PREFIX}.encoder.layers.{index}"
            layer = VisionLayer(
                attention_norm=loader.layer_norm(f"{prefix}.layer_norm1", size, eps),
                qkv=loader.merged_linear([f"{prefix}.self_attn.{name}_proj" for name in "qkv"], size, size),
                out=loader.linear(f"{prefix}.self_attn.out_proj", size, size),
                mlp_norm=loader.layer_norm(f"{prefix}.layer_norm2", size, eps),
                mlp=MLP(
                    up=loader.linear(f"{prefix}.mlp.fc1", intermediate_size, size),
                    down=loader.linear(f"{prefix}.mlp.fc2", size, intermediate_size),
                    activation=read_activation(vision, "gelu_pytorch_tanh"),
                ),
            )
            self.layers.append(layer)

        self._merged_size = self.patches_per_token * size
        self._final_norm = loader.layer_norm(f"{PREFIX}.post_layernorm", size, eps)
        self._connector = loader.linear(CONNECTOR, self.out_size, self._merged_size, bias=False)

    def embed_positions(self, num_rows: int, num_columns: int) -> Tensor:
        return self._positions

    def embed(self, patches: Tensor) -> Tensor:
        return self._patch_embedding(patches)

    def merge(self, hidden_states: Tensor) -> Tensor:
        """In our order of patches, the model's pixel shuffle is only a view."""
        return self._connector(self._final_norm(hidden_states).view(-1, self._merged_size))
