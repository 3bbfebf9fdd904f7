"""Maps the architecture that config.json names to its vision tower."""

from collections.abc import Callable

from longstride.checkpoint.config import ModelConfig
from longstride.models.vision.glm4v import Glm4vTower
from longstride.models.vision.idefics3 import Idefics3Tower
from longstride.models.vision.qwen3_5 import Qwen35Tower
from longstride.models.vision.tower import VisionTower
from longstride.models.vision.weights import TowerLoader

TowerFactory = Callable[[ModelConfig, TowerLoader], VisionTower]

TOWERS: dict[str, TowerFactory] = {
    "Qwen3_5ForConditionalGeneration": Qwen35Tower,
    "Qwen3_5MoeForConditionalGeneration": Qwen35Tower,
    "Qwen4ForConditionalGeneration": Qwen35Tower,
    "Qwen4MoeForConditionalGeneration": Qwen35Tower,
    "Qwen4ExpForConditionalGeneration": Qwen35Tower,
    "Qwen3_8FlashNextForConditionalGeneration": Qwen35Tower,
    "Glm4vForConditionalGeneration": Glm4vTower,
    "Idefics3ForConditionalGeneration": Idefics3Tower,
}


def find_tower(config: ModelConfig) -> TowerFactory | None:
    """Returns the class of a supported architecture's tower, or None if the config describes none."""
    if "vision_config" not in config.values:
        return None
    return TOWERS.get(config.values["architectures"][0])
