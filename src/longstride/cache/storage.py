"""What a model's layers keep between steps, and the tensors that hold it.

All that a prefix leaves behind lies in its pages and in one state snapshot. A new kind of cache lists its tensors in
`Cache.page_tensors` or `Cache.snapshot_tensors`, and is then copied out and in with the others, as plain bytes.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.cache.window import WindowCache, WindowSpec
from longstride.kernels.ops.attention import KVCache
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.deepseek_v4 import SparseMlaOps


class KVSpec(NamedTuple):
    """One attention layer's paged KV cache."""

    num_kv_heads: int
    head_dim: int
    scales: tuple[float, float] | None  # of the keys and the values, if the cache is FP8
    window: WindowSpec | None = None  # if its pages are recycled once they leave that window

    def token_bytes(self, dtype: torch.dtype) -> int:
        itemsize = 1 if self.scales else dtype.itemsize
        return 2 * self.num_kv_heads * self.head_dim * itemsize


class CompressedKVSpec(NamedTuple):
    """One paged cache of DeepSeek-V4's compressed KV."""

    ratio: int  # the tokens that one entry stands for
    head_dim: int
    values_per_token: int  # a token's share of a page, rounded up
    scale: float | None  # if the cache is FP8
    interleave: int  # with DCP, the consecutive entries that a rank holds
    num_replicas: int  # 1, or the DCP size if every rank holds all entries

    def token_bytes(self, dtype: torch.dtype) -> int:
        itemsize = 1 if self.scale else dtype.itemsize
        return self.values_per_token * itemsize


class StateSpec(NamedTuple):
    """One table with a fixed-size part for each slot, such as a layer's conv state or SSM state."""

    num_rows: int  # a prefill leaves all that it needs in these, so a snapshot holds no more
    row_shape: tuple[int, ...]
    rows_per_draft: int = 0
    num_decode_rows: int = 0
    dtype: torch.dtype = torch.float32
    is_ring: bool = False  # any of its rows may then hold a prompt's token, so a snapshot holds them all

    def slot_rows(self, max_drafts: int) -> int:
        return self.num_rows + self.num_decode_rows + self.rows_per_draft * max_drafts

    def snapshot_rows(self, max_drafts: int) -> int:
        return self.slot_rows(max_drafts) if self.is_ring else self.num_rows

    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize


@dataclass
class CacheSpec:
    """Lists what a model's layers keep. Each layer adds what it needs, and gets its index in `Cache`."""

    kv: list[KVSpec] = field(default_factory=list)
    compressed_kv: list[CompressedKVSpec] = field(default_factory=list)
    states: list[StateSpec] = field(default_factory=list)
    window_page_bytes: dict[WindowSpec, int] = field(default_factory=dict)  # over all layers with that window
    max_drafts: int = 0  # the most draft tokens that one row verifies

    @property
    def needs_snapshots(self) -> bool:
        """Whether a request can resume only from a state snapshot, and not from any cached page."""
        return bool(self.states or self.window_page_bytes)

    def add_kv(self, num_kv_heads: int, head_dim: int, scales: tuple[float, float] | None = None) -> int:
        self.kv.append(KVSpec(num_kv_heads, head_dim, scales))
        return len(self.kv) - 1

    def add_windowed_kv(self, layer: KVSpec, kernels: Kernels) -> int:
        """Adds the cache of a layer that has a `window`."""
        assert layer.window
        page_bytes = layer.token_bytes(kernels.dtype) * kernels.page_size
        self.window_page_bytes[layer.window] = self.window_page_bytes.get(layer.window, 0) + page_bytes
        self.kv.append(layer)
        return len(self.kv) - 1

    def add_compressed_kv(
        self,
        ratio: int,
        head_dim: int,
        page_size: int,
        scale: float | None = None,
        interleave: int = 1,
        num_replicas: int = 1,
    ) -> int:
        entries_per_page = math.ceil(num_replicas * page_size / ratio)
        values_per_token = math.ceil(entries_per_page * head_dim / page_size)
        self.compressed_kv.append(CompressedKVSpec(ratio, head_dim, values_per_token, scale, interleave, num_replicas))
        return len(self.compressed_kv) - 1

    def add_state(self, num_rows: int, *row_shape: int, rows_per_draft: int = 0, num_decode_rows: int = 0) -> int:
        """Adds a float32 state, with more rows for each draft token and more that only a decode uses."""
        self.states.append(
            StateSpec(num_rows, row_shape, rows_per_draft=rows_per_draft, num_decode_rows=num_decode_rows)
        )
        return len(self.states) - 1

    def add_window_cache(self, window_size: int, width: int, dtype: torch.dtype) -> int:
        """Adds a ring buffer of a request's last `window_size` tokens."""
        self.states.append(StateSpec(window_size, (width,), rows_per_draft=1, dtype=dtype, is_ring=True))
        return len(self.states) - 1

    def costliest_window(self) -> WindowSpec:
        """Returns the sliding window whose layers take most of a slot's memory."""
        return max(self.window_page_bytes, key=lambda window: window.size * self.window_page_bytes[window])

    def without_windows(self) -> "CacheSpec":
        """Returns a spec in which sliding-window layers keep all their tokens, as the others do."""
        return replace(self, kv=[layer._replace(window=None) for layer in self.kv], window_page_bytes={})

    def token_bytes(self, dtype: torch.dtype) -> int:
        """Returns the bytes of one token in all the caches that grow with the context."""
        kv_bytes = sum(layer.token_bytes(dtype) for layer in self.kv if layer.window is None)
        return kv_bytes + sum(layer.token_bytes(dtype) for layer in self.compressed_kv)

    def slot_bytes(self) -> int:
        """Returns the bytes of one running request's states."""
        return sum(state.slot_rows(self.max_drafts) * state.row_bytes() for state in self.states)

    def window_bytes(self) -> int:
        """Returns the bytes that a request's sliding windows take once it has filled them."""
        windows = self.window_page_bytes.items()
        return sum(window.slot_pages(self.max_drafts) * page_bytes for window, page_bytes in windows)

    def snapshot_bytes(self) -> int:
        windows = self.window_page_bytes.items()
        return self.state_bytes() + sum(window.snapshot_pages() * page_bytes for window, page_bytes in windows)

    def state_bytes(self) -> int:
        """Returns the part of a snapshot that the states take."""
        return sum(state.snapshot_rows(self.max_drafts) * state.row_bytes() for state in self.states)

    def step_bytes(self, max_batch_tokens: int) -> int:
        """Returns the bytes that sliding-window layers need, beyond the windows, for the tokens of one step."""
        windows = self.window_page_bytes.items()
        return sum(window.step_pages(max_batch_tokens) * page_bytes for window, page_bytes in windows)


class _SnapshotTables(NamedTuple):
    by_slot: Tensor  # the rows of a state that a snapshot holds
    by_snapshot: Tensor


class Cache:
    """The tensors of a `CacheSpec`. They are left unwritten, so that a host commits memory only to what is used.

    Only sliding windows need `num_windows`, `max_model_len` and `max_batch_tokens`.
    """

    def __init__(
        self,
        spec: CacheSpec,
        kernels: Kernels,
        num_pages: int,
        num_slots: int,
        num_snapshots: int = 0,
        *,
        num_windows: int = 0,
        max_model_len: int = 0,
        max_batch_tokens: int = 0,
    ) -> None:
        def new_table(count: int, num_rows: int, state: StateSpec) -> Tensor:
            return torch.empty(count, num_rows, *state.row_shape, dtype=state.dtype, device=kernels.device)

        self.windows: dict[WindowSpec, WindowCache] = {}
        for window in spec.window_page_bytes:
            pool_size = num_windows * window.slot_pages(spec.max_drafts) + window.step_pages(max_batch_tokens)
            table_width = math.ceil(max_model_len / window.page_size)
            page_table = torch.zeros(num_slots, table_width, dtype=torch.int32, device=kernels.device)
            self.windows[window] = WindowCache(window, pool_size, num_snapshots, page_table)

        self.kv = [self._new_kv_cache(layer, kernels, num_pages) for layer in spec.kv]
        self.compressed_kv = [
            kernels.require(SparseMlaOps).new_compressed_kv(
                num_pages, layer.ratio, layer.head_dim, layer.scale, layer.interleave, layer.num_replicas
            )
            for layer in spec.compressed_kv
        ]
        self.states = [new_table(num_slots, state.slot_rows(spec.max_drafts), state) for state in spec.states]

        self._snapshot_tables = []
        for state, table in zip(spec.states, self.states, strict=True):
            num_rows = state.snapshot_rows(spec.max_drafts)
            if num_rows:
                snapshots = new_table(num_snapshots, num_rows, state)
                self._snapshot_tables.append(_SnapshotTables(table[:, :num_rows], snapshots))

    def _new_kv_cache(self, layer: KVSpec, kernels: Kernels, num_pages: int) -> KVCache:
        if layer.window is None:
            return kernels.new_kv_cache(num_pages, layer.num_kv_heads, layer.head_dim, layer.scales)
        window = self.windows[layer.window]
        kv_cache = kernels.new_kv_cache(window.num_pages, layer.num_kv_heads, layer.head_dim, layer.scales)
        window.add_layer(kv_cache)
        return replace(kv_cache, page_table=window.page_table)

    def page_tensors(self) -> list[Tensor]:
        """Returns every tensor that holds a part of each page. Each is contiguous, with the page as its first index."""
        tensors: list[Tensor] = []
        for kv_cache in self.kv:
            if kv_cache.page_table is None:
                tensors += (kv_cache.keys, kv_cache.values)
        for compressed_kv in self.compressed_kv:
            tensors.append(compressed_kv.data)
        return tensors

    def snapshot_tensors(self) -> list[Tensor]:
        """Returns the same for state snapshots."""
        tensors = [tables.by_snapshot for tables in self._snapshot_tables]
        for window in self.windows.values():
            tensors += window.snapshots
        return tensors

    def save(self, slot: int, snapshot: int) -> None:
        """Copies the state that the launched steps leave in a slot, whose last row must have been a prefill."""
        for tables in self._snapshot_tables:
            _copy(tables.by_snapshot[snapshot], tables.by_slot[slot])

    def restore(self, slot: int, snapshot: int) -> None:
        for tables in self._snapshot_tables:
            _copy(tables.by_slot[slot], tables.by_snapshot[snapshot])

    def save_windows(self, snapshot: int, depth: int) -> None:
        for window in self.windows.values():
            window.save(snapshot, depth)

    def restore_windows(self, snapshot: int, depth: int) -> None:
        for window in self.windows.values():
            window.restore(snapshot, depth)


def _copy(target: Tensor, source: Tensor) -> None:
    if target.is_cpu:  # torch would wake threads of its own, which then compete with the step's
        target.view(torch.uint8).numpy()[...] = source.view(torch.uint8).numpy()
    else:
        target.copy_(source)
