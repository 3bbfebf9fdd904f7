"""Qwen3-Next: Qwen3.5's MoE model, with the input projections of Gated DeltaNet stored in another order."""

from functools import partial

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models import qwen3_5
from longstride.models.decoder import Decoder
from longstride.models.layers.gated_delta_net import GatedDeltaNet


def build(config: ModelConfig, loader: Loader) -> Decoder:
    return qwen3_5.build_moe(config, loader, build_gdn=partial(GatedDeltaNet, by_key_head=True))
