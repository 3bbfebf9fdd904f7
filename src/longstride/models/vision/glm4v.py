"""The vision tower of GLM-4.1V, which takes an image of any shape."""

from torch import Tensor
from torch.nn import functional

from longstride.checkpoint.config import ModelConfig
from longstride.models.layers.rope import read_sectioned_mrope_axes
from longstride.models.vision.layers import MLP, AxialRope, PositionGrid, VisionLayer, read_activation
from longstride.models.vision.tower import NUM_CHANNELS, VisionTower, read_vision_config
from longstride.models.vision.weights import TowerLoader

PREFIX = "model.visual"
MERGER_EPS = 1e-5


class Glm4vTower(VisionTower):
    family = "glm4v"

    def __init__(self, config: ModelConfig, loader: TowerLoader) -> None:
        vision = read_vision_config(config)
        num_heads = vision.get_size("num_heads")
        super().__init__(config, loader, num_heads=num_heads, merge_size=vision.get_size("spatial_merge_size"))
        size = self.hidden_size
        out_size = self.out_size
        eps = vision.get_float("rms_norm_eps", 1e-5)
        activation = read_activation(vision, "silu")

        self.num_frames = vision.get_size("temporal_patch_size")
        patch_shape = (NUM_CHANNELS, self.num_frames, self.patch_size, self.patch_size)
        self._patch_embedding = loader.linear(f"{PREFIX}.patch_embed.proj", size, *patch_shape)
        self._patch_norm = loader.rms_norm(f"{PREFIX}.post_conv_layernorm", size, eps)
        num_positions = (vision.get_size("image_size") // self.patch_size) ** 2
        self._positions = PositionGrid(
            loader, f"{PREFIX}.embeddings.position_embedding", num_positions, size, mode="bicubic", align_corners=False
        )
        self.rope = AxialRope(vision, self.head_dim, loader.device)

        self.layers = []
        for index in range(vision.get_size("depth")):
            prefix = f"{PREFIX}.blocks.{index}"
            layer = VisionLayer(
                attention_norm=loader.rms_norm(f"{prefix}.norm1", size, eps),
                qkv=loader.linear(f"{prefix}.attn.qkv", 3 * size, size, bias=vision.get_bool("attention_bias")),
                out=loader.linear(f"{prefix}.attn.proj", size, size, bias=False),
                mlp_norm=loader.rms_norm(f"{prefix}.norm2", size, eps),
                mlp=_load_gated_mlp(loader, f"{prefix}.mlp", size, out_size, activation),
            )
            self.layers.append(layer)

        self._final_norm = loader.rms_norm(f"{PREFIX}.post_layernorm", size, eps)
        self._downsample = loader.linear(f"{PREFIX}.downsample", out_size, size, self.merge_size, self.merge_size)
        self._projection = loader.linear(f"{PREFIX}.merger.proj", out_size, out_size, bias=False)
        self._merger_norm = loader.layer_norm(f"{PREFIX}.merger.post_projection_norm", out_size, MERGER_EPS)
        merger_size = vision.get_size("intermediate_size")
        self._merger = _load_gated_mlp(loader, f"{PREFIX}.merger", out_size, merger_size, activation)

    def embed_positions(self, num_rows: int, num_columns: int) -> Tensor:
        return self._positions(num_rows, num_columns)

    def embed(self, patches: Tensor) -> Tensor:
        return self._patch_norm(self._patch_embedding(patches))

    def merge(self, hidden_states: Tensor) -> Tensor:
        by_token = self._final_norm(hidden_states).view(-1, self.patches_per_token, self.hidden_size)
        tokens = self._downsample(by_token.transpose(1, 2).flatten(1))  # a convolution has its channels first
        return self._merger(functional.gelu(self._merger_norm(self._projection(tokens))))

    def mrope_axes(self, config: ModelConfig, num_freqs: int) -> list[int]:
        return read_sectioned_mrope_axes(config, num_freqs, default_sections=[8, 12, 12])


def _load_gated_mlp(loader: TowerLoader, prefix: str, size: int, intermediate_size: int, activation: str) -> MLP:
    return MLP(
        gate=loader.linear(f"{prefix}.gate_proj", intermediate_size, size, bias=False),
        up=loader.linear(f"{prefix}.up_proj", intermediate_size, size, bias=False),
        down=loader.linear(f"{prefix}.down_proj", size, intermediate_size, bias=False),
        activation=activation,
    )
