"""The tensors behind pages and slots."""

import math
from dataclasses import dataclass, field

import torch

from longstride.kernels.interface import Kernels


@dataclass
class CacheSpec:
    """What a model's layers keep. Each layer adds its needs, and gets their index in `Cache`."""

    kv: list[tuple[int, int, tuple[float, float] | None]] = field(default_factory=list)
    states: list[tuple[int, int, tuple[int, ...]]] = field(default_factory=list)
    drafts: int = 0  # the most that one row verifies

    def add_kv(self, heads: int, head_size: int, scales: tuple[float, float] | None = None) -> int:
        """With `scales`, the layer's cache is FP8."""
        self.kv.append((heads, head_size, scales))
        return len(self.kv) - 1

    def add_state(self, rows: int, *shape: int, per_draft: int = 0) -> int:
        self.states.append((rows, per_draft, shape))
        return len(self.states) - 1

    def state_shapes(self) -> list[tuple[int, ...]]:
        return [(rows + per_draft * self.drafts, *shape) for rows, per_draft, shape in self.states]

    def token_bytes(self, dtype: torch.dtype) -> int:
        return sum(2 * heads * size * (1 if scales else dtype.itemsize) for heads, size, scales in self.kv)

    def slot_bytes(self) -> int:
        return sum(4 * math.prod(shape) for shape in self.state_shapes())


class Cache:
    """Left unwritten, so that a host commits memory only to the pages and slots that are used."""

    def __init__(self, spec: CacheSpec, kernels: Kernels, pages: int, slots: int) -> None:
        self.kv = [kernels.new_kv_cache(pages, *shape) for shape in spec.kv]
        self.states = [
            torch.empty(slots, *shape, dtype=torch.float32, device=kernels.device) for shape in spec.state_shapes()
        ]
