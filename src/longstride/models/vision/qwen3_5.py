"""The vision tower of Qwen3.5, Qwen3.6 and Qwen4, which takes an image of any shape."""

from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.models.layers.rope import read_interleaved_mrope_axes
from longstride.models.vision.layers import MLP, AxialRope, PositionGrid, VisionLayer, read_activation
from longstride.models.vision.tower import NUM_CHANNELS, VisionTower, read_vision_config
from longstride.models.vision.weights import TowerLoader

PREFIX = "model.visual"
EPS = 1e-6


class Qwen35Tower(VisionTower):
    family = "qwen3_5"

    def __init__(self, config: ModelConfig, loader: TowerLoader) -> None:
        vision = read_vision_config(config)
        vision.expect("deepstack_visual_indexes", [])
        num_heads = vision.get_size("num_heads")
        super().__init__(config, loader, num_heads=num_heads, merge_size=vision.get_size("spatial_merge_size"))
        size = self.hidden_size

        self.num_frames = vision.get_size("temporal_patch_size")
        patch_shape = (NUM_CHANNELS, self.num_frames, self.patch_size, self.patch_size)
        self._patch_embedding = loader.linear(f"{PREFIX}.patch_embed.proj", size, *patch_shape)
        num_positions = vision.get_size("num_position_embeddings")
        self._positions = PositionGrid(
            loader, f"{PREFIX}.pos_embed", num_positions, size, mode="bilinear", align_corners=True
        )
        self.rope = AxialRope(vision, self.head_dim, loader.device)

        intermediate_size = vision.get_size("intermediate_size")
        self.layers = []
        for index in range(vision.get_size("depth")):
            prefix = f"{PREFIX}.blocks.{index}"
            layer = VisionLayer(
                attention_norm=loader.layer_norm(f"{prefix}.norm1", size, EPS),
                qkv=loader.linear(f"{prefix}.attn.qkv", 3 * size, size),
                out=loader.linear(f"{prefix}.attn.proj", size, size),
                mlp_norm=loader.layer_norm(f"{prefix}.norm2", size, EPS),
                mlp=MLP(
                    up=loader.linear(f"{prefix}.mlp.linear_fc1", intermediate_size, size),
                    down=loader.linear(f"{prefix}.mlp.linear_fc2", size, intermediate_size),
                    activation=read_activation(vision, "gelu_pytorch_tanh"),
                ),
            )
            self.layers.append(layer)

        self._merged_size = self.patches_per_token * size
        self._merger_norm = loader.layer_norm(f"{PREFIX}.merger.norm", size, EPS)
        self._merger = MLP(
            up=loader.linear(f"{PREFIX}.merger.linear_fc1", self._merged_size, self._merged_size),
            down=loader.linear(f"{PREFIX}.merger.linear_fc2", self.out_size, self._merged_size),
            activation="gelu",
        )

    def embed_positions(self, num_rows: int, num_columns: int) -> Tensor:
        return self._positions(num_rows, num_columns)

    def embed(self, patches: Tensor) -> Tensor:
        return self._patch_embedding(patches)

    def merge(self, hidden_states: Tensor) -> Tensor:
        return self._merger(self._merger_norm(hidden_states).view(-1, self._merged_size))

    def mrope_axes(self, config: ModelConfig, num_freqs: int) -> list[int]:
        return read_interleaved_mrope_axes(config, num_freqs, default_sections=[11, 11, 10])
