"""Decides which adapters the device holds."""

from collections import Counter

from longstride.engine.protocol import LoraAdapter
from longstride.kernels.ops.lora import NO_LORA


class LoraPool:
    """Gives each running request's adapter a LoRA index. One that is idle keeps its index until another needs it.

    Every method takes None for a request of the base model, which needs no index.
    """

    def __init__(self, max_loras: int) -> None:
        self._max_loras = max_loras
        self._indices: dict[bytes, int] = {}  # by digest, the least recently used first
        self._lock_counts: Counter[bytes] = Counter()  # only of the adapters that have running requests

    def has_room_for(self, adapter: LoraAdapter | None) -> bool:
        return adapter is None or adapter.digest in self._lock_counts or len(self._lock_counts) < self._max_loras

    def lock(self, adapter: LoraAdapter | None) -> int:
        """Returns the adapter's index, which is its own until `unlock`. There must be room for it."""
        if adapter is None:
            return NO_LORA
        if adapter.digest not in self._indices:
            self._indices[adapter.digest] = self._take_index()
        self._lock_counts[adapter.digest] += 1
        return self._indices[adapter.digest]

    def unlock(self, adapter: LoraAdapter | None) -> None:
        if adapter is None:
            return
        digest = adapter.digest
        self._lock_counts[digest] -= 1
        if self._lock_counts[digest] == 0:
            del self._lock_counts[digest]
            self._indices[digest] = self._indices.pop(digest)

    def _take_index(self) -> int:
        if len(self._indices) < self._max_loras:
            return len(self._indices)
        evicted = next(digest for digest in self._indices if digest not in self._lock_counts)
        return self._indices.pop(evicted)
