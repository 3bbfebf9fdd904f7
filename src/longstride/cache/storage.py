"""The tensors behind pages and slots."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.kernels.ops.core import Kernels


class State(NamedTuple):
    """A table with a part for each slot. A prompt leaves all that it needs in the first `rows`, unless it is a ring."""

    rows: int
    shape: tuple[int, ...]  # of a row
    per_draft: int
    for_answers: int = 0
    dtype: torch.dtype = torch.float32
    ring: bool = False

    def height(self, drafts: int, checkpoint: bool) -> int:
        return self.rows if checkpoint and not self.ring else self.rows + self.for_answers + self.per_draft * drafts

    def nbytes(self, drafts: int, checkpoint: bool) -> int:
        return self.height(drafts, checkpoint) * math.prod(self.shape) * self.dtype.itemsize


@dataclass
class CacheSpec:
    """What a model's layers keep. Each layer adds its needs, and gets their index in `Cache`."""

    kv: list[tuple[int, int, tuple[float, float] | None]] = field(default_factory=list)
    compressed_kv: list[tuple[int, int, int]] = field(
        default_factory=list
    )  # ratio, size, and the numbers for each position
    states: list[State] = field(default_factory=list)
    max_drafts: int = 0  # the most that one row verifies

    def add_kv(self, heads: int, head_size: int, scales: tuple[float, float] | None = None) -> int:
        """With `scales`, the layer's cache is FP8."""
        self.kv.append((heads, head_size, scales))
        return len(self.kv) - 1

    def add_compressed_kv(self, ratio: int, size: int, page_size: int) -> int:
        self.compressed_kv.append((ratio, size, math.ceil(math.ceil(page_size / ratio) * size / page_size)))
        return len(self.compressed_kv) - 1

    def add_state(self, rows: int, *shape: int, per_draft: int = 0, for_answers: int = 0) -> int:
        self.states.append(State(rows, shape, per_draft, for_answers))
        return len(self.states) - 1

    def add_window_cache(self, span: int, width: int, dtype: torch.dtype) -> int:
        """A state that holds a request's last `span` tokens, as in `kernels.latent`."""
        self.states.append(State(span, (width,), per_draft=1, dtype=dtype, ring=True))
        return len(self.states) - 1

    def token_bytes(self, dtype: torch.dtype) -> int:
        kv = sum(2 * heads * size * (1 if scales else dtype.itemsize) for heads, size, scales in self.kv)
        return kv + sum(numbers for *_, numbers in self.compressed_kv) * dtype.itemsize

    def slot_bytes(self) -> int:
        return sum(state.nbytes(self.max_drafts, checkpoint=False) for state in self.states)

    def snapshot_bytes(self) -> int:
        return sum(state.nbytes(self.max_drafts, checkpoint=True) for state in self.states)


class Cache:
    """Left unwritten, so that a host commits memory only to the pages and slots that are used."""

    def __init__(self, spec: CacheSpec, kernels: Kernels, pages: int, slots: int, checkpoints: int = 0) -> None:
        def tables(count: int, checkpoint: bool) -> list[Tensor]:
            return [
                torch.empty(
                    count, s.height(spec.max_drafts, checkpoint), *s.shape, dtype=s.dtype, device=kernels.device
                )
                for s in spec.states
            ]

        self.kv = [kernels.new_kv_cache(pages, *shape) for shape in spec.kv]
        self.compressed_kv = [kernels.new_compressed_kv(pages, ratio, size) for ratio, size, _ in spec.compressed_kv]
        self.states = tables(slots, checkpoint=False)
        pairs = zip(self.states, tables(checkpoints, checkpoint=True), strict=True)
        self._kept = [(state[:, : s.shape[1]], s) for state, s in pairs if s.shape[1]]

    def save(self, slot: int, checkpoint: int) -> None:
        """Copies the state that the steps already launched leave, which must be that of a prompt."""
        _copy([(saved[checkpoint], state[slot]) for state, saved in self._kept])

    def restore(self, slot: int, checkpoint: int) -> None:
        _copy([(state[slot], saved[checkpoint]) for state, saved in self._kept])


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for target, source in pairs:
        if target.is_cpu:  # torch would wake threads of its own, which then compete with the step's
            target.view(torch.uint8).numpy()[...] = source.view(torch.uint8).numpy()
        else:
            target.copy_(source)
