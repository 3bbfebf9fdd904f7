"""The tensors behind pages and slots."""

import math
from dataclasses import dataclass, field

import torch

from longstride.kernels.interface import Kernels


@dataclass
class CacheSpec:
    """What a model's layers keep. Each layer adds its needs, and gets their index in `Cache`."""

    kv: list[tuple[int, int]] = field(default_factory=list)
    states: list[tuple[int, ...]] = field(default_factory=list)

    def add_kv(self, heads: int, head_size: int) -> int:
        self.kv.append((heads, head_size))
        return len(self.kv) - 1

    def add_state(self, *shape: int) -> int:
        self.states.append(shape)
        return len(self.states) - 1

    def token_bytes(self, dtype: torch.dtype) -> int:
        return sum(2 * heads * head_size * dtype.itemsize for heads, head_size in self.kv)

    def slot_bytes(self) -> int:
        return sum(4 * math.prod(shape) for shape in self.states)


class Cache:
    """Left unwritten, so that a host commits memory only to the pages and slots that are used."""

    def __init__(self, spec: CacheSpec, kernels: Kernels, pages: int, slots: int) -> None:
        self.kv = [kernels.new_kv_cache(pages, *shape) for shape in spec.kv]
        self.states = [torch.empty(slots, *shape, dtype=torch.float32, device=kernels.device) for shape in spec.states]
