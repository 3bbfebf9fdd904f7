"""Runs a vision tower on one image, in pieces between which the engine can take steps.

One task cuts the image into patches. Then come the stages: the embedding, two for each layer, and the merger. A stage
has one task for each block of patches. The blocks depend on the image's shape alone, so no bit depends on which tasks
run together, or when.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.models.vision.layers import VisionLayer
from longstride.models.vision.tower import NUM_CHANNELS, VisionTower
from longstride.models.vision.workers import Task, Workers

CPU_BLOCK_PATCHES = 128  # enough for an efficient GEMM, and few enough that a small image keeps several cores busy
GPU_BLOCK_PATCHES = 8192  # it bounds the activations
FLOAT32_BYTES = 4


class Pixels(NamedTuple):
    """An image as the front end has resized it. The tower reads (value / 255 - mean) / std."""

    values: NDArray[np.uint8]  # [height, width, RGB]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


class _Stage(NamedTuple):
    """The tasks that are left of a stage. Each needs all tasks of the stage before."""

    tasks: deque[Task]
    task_flops: int


class Encoding:
    """The unfinished work on one image."""

    def __init__(self, tower: VisionTower, pixels: Pixels) -> None:
        activations = _Activations(tower, pixels)
        self._embeddings = activations.embeddings
        self._later_stages = _list_stages(tower, activations)
        self._stage: _Stage | None = next(self._later_stages)

    @property
    def is_done(self) -> bool:
        return self._stage is None

    def advance(self, workers: Workers, max_flops: float) -> float:
        """Runs tasks until about that much work is done, and returns how much it was."""
        flops = 0
        while self._stage and flops < max_flops:
            stage = self._stage
            tasks: list[Task] = []
            while stage.tasks and (flops < max_flops or len(tasks) % workers.num_parallel):
                tasks.append(stage.tasks.popleft())
                flops += stage.task_flops

            workers.run(tasks)
            if not stage.tasks:
                self._stage = next(self._later_stages, None)
        return flops

    def result(self) -> Tensor:
        """Returns the finished image's embeddings, on the device: [tokens, out_size]."""
        assert self.is_done
        return self._embeddings


def activation_bytes(tower: VisionTower, num_tokens: int) -> int:
    """Estimates the device memory that the encoding of an image with that many tokens takes, beside the weights."""
    num_patches = num_tokens * tower.patches_per_token
    gemm_bytes = tower.gemm_dtype.itemsize
    patch_bytes = tower.hidden_size * (2 * FLOAT32_BYTES + 3 * gemm_bytes) + 2 * NUM_CHANNELS * tower.patch_size**2
    whole_image = num_patches * patch_bytes + num_tokens * tower.embedding_bytes

    intermediate_size = tower.layers[0].mlp.up.out_features
    temporaries = 8 * tower.hidden_size * FLOAT32_BYTES + 3 * intermediate_size * gemm_bytes
    return whole_image + min(num_patches, GPU_BLOCK_PATCHES) * temporaries


def _list_stages(tower: VisionTower, activations: "_Activations") -> Iterator[_Stage]:
    """Yields the stages one by one, so that a GPU need not wait for the whole list."""
    num_patches = len(activations.residual)
    size = tower.hidden_size
    yield _Stage(deque([activations.patchify]), num_patches * size)

    block_size = min(num_patches, _block_size(tower))
    blocks = [slice(start, start + block_size) for start in range(0, num_patches, block_size)]

    def stage(function: Callable[[slice], None], multiplications_per_patch: int) -> _Stage:
        tasks: deque[Task] = deque(partial(function, block) for block in blocks)
        return _Stage(tasks, 2 * block_size * multiplications_per_patch)

    yield stage(activations.embed, size * size)
    for layer in tower.layers:
        yield stage(partial(activations.project, layer), 3 * size * size)
        yield stage(partial(activations.attend, layer), 2 * num_patches * size + size * size + layer.mlp.num_weights)
    yield stage(activations.merge, size * (tower.patches_per_token * size + tower.out_size))


def _block_size(tower: VisionTower) -> int:
    """A block holds the patches of whole tokens."""
    wanted = CPU_BLOCK_PATCHES if tower.device.type == "cpu" else GPU_BLOCK_PATCHES
    return max(1, wanted // tower.patches_per_token) * tower.patches_per_token


@lru_cache
def _normalization(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the scale and the shift of a pixel's bytes, each as float32 [channels, 1, 1, 1]."""
    means, stds = torch.tensor([mean, std], dtype=torch.float32, device=device).view(2, NUM_CHANNELS, 1, 1, 1)
    return 1 / 255 / stds, -means / stds


class _Activations:
    """Holds what lasts from one stage to the next. Each public method is a task, and writes only its block."""

    def __init__(self, tower: VisionTower, pixels: Pixels) -> None:
        self._tower = tower
        device = tower.device
        height, width, _ = pixels.values.shape
        self._num_rows = height // tower.token_size * tower.merge_size
        self._num_columns = width // tower.token_size * tower.merge_size

        self._image = torch.empty(pixels.values.shape, dtype=torch.uint8, device=device)
        self._finish_upload = tower.ops.start_upload(self._image, pixels.values)
        self._scale, self._shift = _normalization(pixels.mean, pixels.std, device)

        num_patches = self._num_rows * self._num_columns
        empty = partial(torch.empty, device=device)
        self._patches = empty(num_patches, NUM_CHANNELS, tower.patch_size, tower.patch_size, dtype=torch.uint8)
        self._cos_sin = empty(num_patches, 2, tower.head_dim // 2, dtype=torch.float32)
        self.residual = empty(num_patches, tower.hidden_size, dtype=torch.float32)
        self._addends: dict[int, Tensor] = {}  # by the start of their block, until a norm adds them to the residual
        self.embeddings = empty(
            num_patches // tower.patches_per_token, tower.out_size, dtype=tower.ops.activation_dtype
        )
        self._attention = tower.ops.new_vision_attention(num_patches, tower.num_heads, tower.head_dim, tower.gemm_dtype)

    def patchify(self) -> None:
        """Computes the position embeddings and RoPE's cosines and sines, and cuts the whole image into patches."""
        tower = self._tower
        self._copy_in_token_order(self.residual, tower.embed_positions(self._num_rows, self._num_columns))
        if tower.rope:
            self._copy_in_token_order(self._cos_sin, tower.rope.cos_sin(self._num_rows, self._num_columns))

        patch_size = tower.patch_size
        cropped = self._image[: self._num_rows * patch_size, : self._num_columns * patch_size]
        patch_grid = cropped.unfold(0, patch_size, patch_size).unfold(1, patch_size, patch_size)
        self._finish_upload()
        self._copy_in_token_order(self._patches, patch_grid)

    def embed(self, block: slice) -> None:
        frames = self._patches[block, :, None].expand(-1, -1, self._tower.num_frames, -1, -1)
        normalized = frames.new_empty(frames.shape, dtype=self._tower.gemm_dtype)
        torch.addcmul(self._shift, frames, self._scale, out=normalized)
        self._addends[block.start] = self._tower.embed(normalized.flatten(1))

    def project(self, layer: VisionLayer, block: slice) -> None:
        projected = layer.project(self.residual[block], self._addends.pop(block.start))
        cos_sin = self._cos_sin[block] if self._tower.rope else None
        self._attention.store(block, projected, cos_sin)

    def attend(self, layer: VisionLayer, block: slice) -> None:
        self._addends[block.start] = layer.finish(self.residual[block], self._attention.attend(block))

    def merge(self, block: slice) -> None:
        self.residual[block] += self._addends.pop(block.start)
        tokens = self._tower.merge(self.residual[block])
        first = block.start // self._tower.patches_per_token
        self.embeddings[first : first + len(tokens)] = tokens

    def _copy_in_token_order(self, out: Tensor, grid: Tensor) -> None:
        """Copies [rows, columns, ...] to [patches, ...], in the tower's order of patches."""
        merge_size = self._tower.merge_size
        squares = grid.view(self._num_rows // merge_size, merge_size, -1, merge_size, *grid.shape[2:]).transpose(1, 2)
        out.view(squares.shape).copy_(squares)
