"""Decides whether an engine takes images, and loads its vision tower.

A tower never keeps a checkpoint from serving text: one that is absent, unsupported or too large is left out.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.config.options import EngineOptions
from longstride.engine.capacity import Capacity
from longstride.engine.image_encoder import ImageEncoder
from longstride.errors import LongstrideError
from longstride.kernels.ops.core import Kernels
from longstride.models.decoder import Decoder
from longstride.models.vision.encoding import FLOAT32_BYTES, Encoding, Pixels, activation_bytes
from longstride.models.vision.registry import TowerFactory, find_tower
from longstride.models.vision.tower import NUM_CHANNELS, VisionTower
from longstride.models.vision.weights import TowerLoader
from longstride.models.vision.workers import Workers
from longstride.startup.capacity_plan import Notice

# The default limits on one image. A tower's attention is quadratic in it.
MAX_IMAGE_TOKENS_ON_GPU = 16384
MAX_IMAGE_TOKENS_ON_CPU = 4096
MIN_MAX_IMAGE_TOKENS = 256  # a long and thin image may not shrink as far as --image-max-tokens asks
WARM_UP_SIDE_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class VisionPlan:
    """What a dry run of a tower finds."""

    factory: TowerFactory
    mrope_axes: list[int] | None
    max_image_tokens: int
    nbytes: int  # on rank 0's device: the weights, the activations of the largest image, and the step's overlay

    def load(self, kernels: Kernels, checkpoint: Checkpoint, model: Decoder, capacity: Capacity) -> ImageEncoder | None:
        """Gives the model its M-RoPE. Only rank 0 loads the tower and gets an encoder; it sends others the results."""
        if self.mrope_axes:
            axes = torch.tensor(self.mrope_axes, dtype=torch.int32, device=kernels.device)
            model.rope = replace(model.rope, axes=axes)
        if model.parallel.rank != 0:
            return None

        tower = self.factory(model.builder.config, TowerLoader(kernels, checkpoint, is_dry_run=False))
        workers = Workers(kernels.device, kernels.num_threads)
        if kernels.device.type != "cpu":
            _warm_up(tower, workers)
        return ImageEncoder(tower, workers, capacity, _prefill_chunk_flops(model, capacity))


def plan_vision(
    options: EngineOptions, kernels: Kernels, checkpoint: Checkpoint, model: Decoder, notice: Notice
) -> VisionPlan | None:
    """Checks the tower without reading a weight. Returns None if the engine is to take no images."""
    config = model.builder.config
    factory = find_tower(config)
    if factory is None or options.language_model_only or options.max_images == 0:
        return None

    loader = TowerLoader(kernels, checkpoint, is_dry_run=True)
    try:
        tower = factory(config, loader)
        mrope_axes = tower.mrope_axes(config, len(model.rope.inv_freq))
    except LongstrideError as error:
        notice("serving text only, since the vision tower cannot be loaded: %s", error)
        return None

    max_image_tokens = _max_image_tokens(options, kernels, tower, model)
    overlay_rows = options.chunked_prefill_size or kernels.default_max_batch_tokens
    overlay_bytes = min(overlay_rows, model.max_model_len) * tower.out_size * FLOAT32_BYTES
    return VisionPlan(
        factory=factory,
        mrope_axes=mrope_axes,
        max_image_tokens=max_image_tokens,
        nbytes=loader.nbytes + activation_bytes(tower, max_image_tokens) + overlay_bytes,
    )


def _max_image_tokens(options: EngineOptions, kernels: Kernels, tower: VisionTower, model: Decoder) -> int:
    if tower.tile_size:
        return (tower.tile_size // tower.token_size) ** 2
    default = MAX_IMAGE_TOKENS_ON_CPU if kernels.device.type == "cpu" else MAX_IMAGE_TOKENS_ON_GPU
    wanted = max(options.image_max_tokens or default, options.image_min_tokens or 0, MIN_MAX_IMAGE_TOKENS)
    return min(wanted, options.context_length or model.max_model_len)


def _prefill_chunk_flops(model: Decoder, capacity: Capacity) -> int:
    """Estimates a rank's work in the largest step. A token uses about 12 * hidden_size ** 2 weights of a layer."""
    num_weights = 12 * model.num_layers * model.builder.hidden_size**2
    return 2 * num_weights * capacity.max_batch_tokens // model.parallel.tp_size


def _warm_up(tower: VisionTower, workers: Workers) -> None:
    """Encodes a black image, so that no request is the first to load torch's GPU libraries."""
    side = tower.tile_size or WARM_UP_SIDE_TOKENS * tower.token_size
    black = np.zeros((side, side, NUM_CHANNELS), np.uint8)
    encoding = Encoding(tower, Pixels(black, mean=(0, 0, 0), std=(1, 1, 1)))
    encoding.advance(workers, math.inf)
    encoding.result()
