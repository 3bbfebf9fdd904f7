"""Finds a vision tower's config and weights: in the model's own checkpoint, or for a GGUF model in an mmproj file."""

from typing import Any, NamedTuple

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.errors import LongstrideError


class TowerFiles(NamedTuple):
    config: ModelConfig  # of the whole model
    checkpoint: Checkpoint
    preprocessor_config: dict[str, Any]  # what an mmproj file has in place of preprocessor_config.json


def open_tower_files(config: ModelConfig, checkpoint: Checkpoint, given_mmproj: str | None) -> TowerFiles:
    """Takes the language model's config and checkpoint. It downloads a hub model's mmproj file."""
    gguf = config.source.gguf if config.source else None
    if gguf is None and given_mmproj:
        raise LongstrideError("--mmproj is for a GGUF model, and any other holds its own vision tower; leave it out")

    mmproj = gguf.open_mmproj(given_mmproj) if gguf else None
    if mmproj is None:
        return TowerFiles(config, checkpoint, {})
    whole_config = ModelConfig(config.values | mmproj.build_config(), str(mmproj.file))
    return TowerFiles(whole_config, mmproj.open_checkpoint(), mmproj.build_preprocessor_config())
