"""What every vision tower has: a vision transformer (Dosovitskiy et al., 2020) and a merger of neighbouring patches."""

from abc import ABC, abstractmethod
from typing import Literal

from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.settings import Settings
from longstride.models.vision.layers import AxialRope, VisionLayer
from longstride.models.vision.weights import TowerLoader

NUM_CHANNELS = 3


class VisionTower(ABC):
    """A tower's shape and weights. An `Encoding` runs it on one image.

    A token stands for a square of `merge_size` patches a side. Patches are always listed token by token, and both the
    tokens and each token's patches go row by row.
    """

    family: Literal["qwen3_5", "glm4v", "idefics3"]
    layers: list[VisionLayer]
    rope: AxialRope | None = None
    num_frames = 1  # the temporal patch size; a still image is repeated in each frame
    tile_size: int | None = None  # the side in pixels of the only shape that it takes, if there is just one

    def __init__(self, config: ModelConfig, loader: TowerLoader, *, num_heads: int, merge_size: int) -> None:
        vision_config = read_vision_config(config)
        self.ops = loader.ops
        self.device = loader.device
        self.gemm_dtype = loader.gemm_dtype
        self.image_token_id = config.get_token_id("image_token_id")
        self.out_size = config.get_size("hidden_size")
        self.hidden_size = vision_config.get_size("hidden_size", multiple_of=num_heads)
        self.num_heads = num_heads
        self.head_dim = self.hidden_size // num_heads
        self.patch_size = vision_config.get_size("patch_size")
        self.merge_size = merge_size

    @property
    def token_size(self) -> int:
        """The side in pixels of the square that one token covers."""
        return self.patch_size * self.merge_size

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2

    @property
    def embedding_bytes(self) -> int:
        """The size of one token's finished embedding."""
        return self.out_size * self.ops.activation_dtype.itemsize

    @abstractmethod
    def embed_positions(self, num_rows: int, num_columns: int) -> Tensor:
        """Returns the position embeddings of an image with that many patches: [rows, columns, hidden_size]."""

    @abstractmethod
    def embed(self, patches: Tensor) -> Tensor:
        """Embeds normalized [patches, channels * frames * patch_size * patch_size], without their positions."""

    @abstractmethod
    def merge(self, hidden_states: Tensor) -> Tensor:
        """Turns the last layer's output for the patches of whole tokens into embeddings: [tokens, out_size]."""

    def mrope_axes(self, config: ModelConfig, num_freqs: int) -> list[int] | None:
        """Returns the M-RoPE axis of each of the decoder's frequencies, or None if images take plain positions."""
        return None


def read_vision_config(config: ModelConfig) -> Settings:
    return Settings(config.get_dict("vision_config"), f"the vision_config of {config.file}")
