"""Decides whether an engine takes images, and loads its vision tower.

A tower never keeps a checkpoint from serving text: one that is absent, unsupported or too large is left out. Only a
file that the user names with --mmproj must be right.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.config.options import EngineOptions
from longstride.engine.capacity import Capacity
from longstride.engine.image_encoder import ImageEncoder, max_cached_tokens
from longstride.errors import LongstrideError
from longstride.kernels.ops.core import Kernels
from longstride.models.decoder import Decoder
from longstride.models.vision.encoding import FLOAT32_BYTES, Encoding, Pixels, activation_bytes
from longstride.models.vision.registry import TowerFactory, find_tower
from longstride.models.vision.tower import NUM_CHANNELS, VisionTower
from longstride.models.vision.weights import TowerLoader
from longstride.models.vision.workers import Workers
from longstride.startup.capacity_plan import Notice
from longstride.startup.tower_files import TowerFiles, open_tower_files

# The default limits on one image. A tower's attention is quadratic in it.
MAX_IMAGE_TOKENS_ON_GPU = 16384
MAX_IMAGE_TOKENS_ON_CPU = 4096
MAX_SHARE_OF_CONTEXT = 3 / 4  # the rest is for the question and the answer
MIN_MAX_IMAGE_TOKENS = 256  # a long and thin image may not shrink as far as --image-max-tokens asks
WARM_UP_SIDE_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class VisionPlan:
    """What a dry run of a tower finds."""

    factory: TowerFactory
    files: TowerFiles
    mrope_axes: list[int] | None
    max_image_tokens: int
    nbytes: int  # on rank 0's device: the weights, the largest image's activations, the cache and the step's overlay

    def load(self, kernels: Kernels, model: Decoder, capacity: Capacity) -> ImageEncoder | None:
        """Gives the model its M-RoPE. Only rank 0 loads the tower and gets an encoder; it sends others the results."""
        if self.mrope_axes:
            axes = torch.tensor(self.mrope_axes, dtype=torch.int32, device=kernels.device)
            model.rope = replace(model.rope, axes=axes)
        if model.parallel.rank != 0:
            return None

        files = self.files
        tower = self.load_tower(kernels, files.checkpoint)
        files.checkpoint.tensors.check_unchanged()
        workers = Workers(kernels.device, kernels.num_threads)
        if kernels.device.type != "cpu":
            _warm_up(tower, workers)
        return ImageEncoder(tower, workers, capacity, _flops_per_token(model), files.preprocessor_config)

    def load_tower(self, kernels: Kernels, checkpoint: Checkpoint) -> VisionTower:
        return self.factory(self.files.config, TowerLoader(kernels, checkpoint, is_dry_run=False))


def plan_vision(
    options: EngineOptions, kernels: Kernels, checkpoint: Checkpoint, model: Decoder, notice: Notice
) -> VisionPlan | None:
    """Checks the tower without reading a weight. Returns None if the engine is to take no images."""
    if options.language_model_only or options.max_images == 0:
        return None
    try:
        return _dry_run(options, kernels, checkpoint, model)
    except LongstrideError as error:
        if options.mmproj:
            raise
        notice("serving text only, since the vision tower cannot be loaded: %s", error)
        return None


def _dry_run(options: EngineOptions, kernels: Kernels, checkpoint: Checkpoint, model: Decoder) -> VisionPlan | None:
    files = open_tower_files(model.builder.config, checkpoint, options.mmproj)
    factory = find_tower(files.config)
    if factory is None:
        return None
    loader = TowerLoader(kernels, files.checkpoint, is_dry_run=True)
    tower = factory(files.config, loader)

    max_image_tokens = _max_image_tokens(options, kernels, tower, model)
    max_batch_tokens = min(options.chunked_prefill_size or kernels.default_max_batch_tokens, model.max_model_len)
    overlay_bytes = max_batch_tokens * tower.out_size * FLOAT32_BYTES
    cache_bytes = max_cached_tokens(max_image_tokens, max_batch_tokens) * tower.embedding_bytes
    return VisionPlan(
        factory=factory,
        files=files,
        mrope_axes=tower.mrope_axes(files.config, len(model.rope.inv_freq)),
        max_image_tokens=max_image_tokens,
        nbytes=loader.nbytes + activation_bytes(tower, max_image_tokens) + cache_bytes + overlay_bytes,
    )


def _max_image_tokens(options: EngineOptions, kernels: Kernels, tower: VisionTower, model: Decoder) -> int:
    if tower.tile_size:
        return (tower.tile_size // tower.token_size) ** 2
    context_length = options.context_length or model.max_model_len
    default = MAX_IMAGE_TOKENS_ON_CPU if kernels.device.type == "cpu" else MAX_IMAGE_TOKENS_ON_GPU
    default = min(default, int(context_length * MAX_SHARE_OF_CONTEXT))
    wanted = max(options.image_max_tokens or default, options.image_min_tokens or 0, MIN_MAX_IMAGE_TOKENS)
    return min(wanted, context_length)


def _flops_per_token(model: Decoder) -> int:
    """Estimates a rank's work on a prefill token, which uses about 12 * hidden_size ** 2 weights of a layer."""
    num_weights = 12 * model.num_layers * model.builder.hidden_size**2
    return 2 * num_weights // model.parallel.tp_size


def _warm_up(tower: VisionTower, workers: Workers) -> None:
    """Encodes a black image, so that no request waits for a compile, or for torch's GPU libraries to load."""
    side = tower.tile_size or WARM_UP_SIDE_TOKENS * tower.token_size
    black = np.zeros((side, side, NUM_CHANNELS), np.uint8)
    encoding = Encoding(tower, Pixels(black, mean=(0, 0, 0), std=(1, 1, 1)))
    encoding.advance(workers, math.inf)
