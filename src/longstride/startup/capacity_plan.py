"""Sizes an engine's caches and steps for the memory that its weights leave.

A default is lowered, with a notice, to what fits. A value that the user gave is met or refused. The KV cache's size
is `Capacity.num_pages` (vLLM's `num_gpu_blocks`).
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from longstride.cache.storage import CacheSpec
from longstride.config.options import EngineOptions
from longstride.engine.capacity import Capacity
from longstride.errors import LongstrideError, format_bytes
from longstride.kernels.ops.core import Kernels

log = logging.getLogger("longstride")

DEFAULT_MEM_FRACTION = 0.85  # of free memory; more is taken if a few requests need it, until SCRATCH_BYTES are left
SCRATCH_BYTES = 5 * 2**28
MAX_GPU_MEM_FRACTION = 0.92  # the default rises to this on a GPU with tight caches, keeping 2 * SCRATCH_BYTES free
DEFAULT_NUM_SLOTS = 64
FEW_SLOTS = 4
SLOTS_PER_SPARE = 16  # spare slots also take at most this fraction of the memory that pages would have
MAX_SNAPSHOTS = 256
USEFUL_CONTEXT = 8192
STEP_MEM_FRACTION = 1 / 8  # of the cache memory, for the sliding-window pages of a default step
MIN_BATCH_TOKENS = 512  # a default step is halved no further to save those
HOST_CACHE_BYTES = 2**31  # for cached pages and again for snapshots, where other programs share the memory
MAX_STEP_DRAFTS = 256  # past this many in one step, verifying a token costs about as much as decoding it
MIN_EXTRA_OUTPUTS = 32
INT32_BYTES = 4

Notice = Callable[..., None]  # takes the arguments of a logging call


class DoesNotFitError(LongstrideError):
    """A lack of memory, which smaller weights might mend."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}; {remedy}")
        self.cause = cause
        self.remedy = remedy


@dataclass(frozen=True, kw_only=True)
class ModelNeeds:
    """What a dry run of a model and its drafter finds."""

    weight_bytes: int
    cache_spec: CacheSpec
    max_model_len: int
    num_drafts: int = 0  # that the draft model makes for one request, if there is a draft model
    expert_bytes: Sequence[int] = ()  # the part of the weights that each MoE layer's routed experts take


class _CacheSizes(NamedTuple):
    num_slots: int
    num_pages: int
    num_snapshots: int
    num_spare_slots: int
    num_windows: int


def plan_capacity(
    options: EngineOptions, kernels: Kernels, needs: ModelNeeds, free_bytes: int, notice: Notice = log.warning
) -> Capacity:
    """`needs.weight_bytes` are those on the device whose `free_bytes` are given.

    Sliding-window layers recycle their pages, unless keeping all tokens, as the other layers do, serves more requests.
    """

    def try_plan(candidate: ModelNeeds) -> Capacity | None:
        try:
            return _CapacityPlanner(options, kernels, candidate, free_bytes, no_notice).plan()
        except DoesNotFitError:
            return None

    spec = needs.cache_spec
    if spec.window_page_bytes:
        without_windows = replace(needs, cache_spec=spec.without_windows())
        keeping = try_plan(without_windows)
        recycling = try_plan(needs)
        if keeping and not _recycling_pays(spec.costliest_window().size, recycling, keeping):
            if recycling and recycling.max_model_len > keeping.max_model_len:
                notice(
                    "sliding-window layers keep all their tokens; --context-length %d also fits, with fewer cache hits",
                    recycling.max_model_len,
                )
            needs = without_windows
    return _CapacityPlanner(options, kernels, needs, free_bytes, notice).plan()


def _recycling_pays(window_size: int, recycling: Capacity | None, keeping: Capacity) -> bool:
    """Compares the plans with and without recycling.

    A recycled window is held twice, by its request and by a state snapshot, so it saves memory only in a request of
    more than twice its size. If few are that long, it must lengthen the context or fit every running request.
    """
    if recycling is None or recycling.max_model_len < keeping.max_model_len:
        return False
    if 2 * window_size < min(recycling.max_model_len, USEFUL_CONTEXT):
        return True

    def has_room_for(num_requests: int) -> bool:
        has_snapshots = recycling.num_snapshots >= num_requests or not keeping.prefix_caching
        return has_snapshots and recycling.num_windows >= num_requests

    if recycling.max_model_len > keeping.max_model_len:
        return keeping.max_model_len < USEFUL_CONTEXT or has_room_for(min(keeping.max_running_requests, FEW_SLOTS))
    return window_size < recycling.max_model_len and has_room_for(keeping.max_running_requests)


def no_notice(*_: object) -> None:
    """The `Notice` of a plan that is only tried."""


class _CapacityPlanner:
    def __init__(
        self, options: EngineOptions, kernels: Kernels, needs: ModelNeeds, free_bytes: int, notice: Notice
    ) -> None:
        self._options = options
        self._kernels = kernels
        self._needs = needs
        self._free_bytes = free_bytes
        self._notice = notice

        spec = needs.cache_spec
        self._wanted_len = options.context_length or needs.max_model_len
        self._page_size = kernels.page_size * options.dcp_size
        self._page_bytes = max(1, spec.token_bytes(kernels.dtype)) * kernels.page_size
        num_page_tables = 1 + len(spec.window_page_bytes)
        table_words = self._wanted_len + num_page_tables * self._num_pages(self._wanted_len)  # and its tokens
        self._slot_bytes = spec.slot_bytes() + INT32_BYTES * table_words
        self._snapshot_bytes = 0 if options.disable_radix_cache else spec.snapshot_bytes()
        self._state_snapshot_bytes = 0 if options.disable_radix_cache else spec.state_bytes()  # without its windows
        self._window_bytes = spec.window_bytes()
        asked_tokens = options.max_total_tokens or options.context_length or 1
        self._asked_kv_bytes = self._num_pages(asked_tokens) * self._page_bytes

        is_sized_by_user = options.mem_fraction_static or options.max_total_tokens
        self._shares_memory = kernels.device.type == "cpu" and not is_sized_by_user  # with other programs
        self._wanted_batch_tokens = options.chunked_prefill_size or self._default_batch_tokens()

    def plan(self) -> Capacity:
        options = self._options
        spec = self._needs.cache_spec
        if self._wanted_len > self._needs.max_model_len:
            raise LongstrideError(
                f"--context-length {self._wanted_len} is past the model's limit; "
                f"use at most {self._needs.max_model_len}"
            )

        sizes = self._divide_memory()
        num_slots = sizes.num_slots
        num_pages = sizes.num_pages
        max_model_len = self._max_model_len(num_pages)
        max_cached_pages = num_pages
        if self._shares_memory:
            host_cache_pages = max(HOST_CACHE_BYTES // self._page_bytes, self._num_pages(max_model_len))
            max_cached_pages = min(num_pages, host_cache_pages)

        chunk_alignment = self._kernels.gdn_chunk_size if spec.states else 1
        max_batch_tokens = self._max_batch_tokens(num_slots, max_model_len, chunk_alignment)
        # Beside every request's next token there is room for draft tokens, or for a chunk of a prompt that is scored.
        max_step_drafts = min(num_slots * spec.max_drafts, MAX_STEP_DRAFTS)
        num_extra_outputs = max(chunk_alignment, MIN_EXTRA_OUTPUTS, max_step_drafts)

        can_resume = sizes.num_snapshots > 0 or not spec.needs_snapshots
        return Capacity(
            max_model_len=max_model_len,
            num_slots=num_slots + sizes.num_spare_slots,
            num_spare_slots=sizes.num_spare_slots,
            num_pages=num_pages,
            page_size=self._page_size,
            max_batch_tokens=max_batch_tokens,
            max_batch_outputs=num_slots + num_extra_outputs,
            chunk_alignment=chunk_alignment,
            tiers=_tiers(max_batch_tokens, options.cudagraph_capture_sizes),
            draft_tiers=self._draft_tiers(num_slots),
            prefix_caching=can_resume and not options.disable_radix_cache,
            max_cached_pages=max_cached_pages,
            num_snapshots=sizes.num_snapshots,
            decode_kv_reusable=self._kernels.prefill_matches_decode and not spec.needs_snapshots,
            num_windows=sizes.num_windows,
            window_pages=min((window.slot_pages(spec.max_drafts) for window in spec.window_page_bytes), default=0),
        )

    def _default_batch_tokens(self) -> int:
        """Halves the device's default while the sliding-window pages of a step would take much of the memory."""
        spec = self._needs.cache_spec
        cache_bytes = max(0, self._allowed_bytes(step_bytes=0) - self._needs.weight_bytes)
        num_tokens = self._kernels.default_max_batch_tokens
        while num_tokens > MIN_BATCH_TOKENS and spec.step_bytes(num_tokens) > STEP_MEM_FRACTION * cache_bytes:
            num_tokens //= 2
        return num_tokens

    def _divide_memory(self) -> _CacheSizes:
        """Slots come first, then sliding windows, state snapshots and spare slots, and pages take the rest."""
        cache_bytes = self._cache_bytes()
        num_slots = self._num_slots(cache_bytes - self._window_bytes)
        cache_bytes -= num_slots * self._slot_bytes

        num_windows = self._num_windows(cache_bytes, num_slots)
        cache_bytes -= num_windows * self._window_bytes

        num_snapshots = self._num_snapshots(cache_bytes, num_slots)
        cache_bytes -= num_snapshots * self._snapshot_bytes

        num_spare_slots = self._num_spare_slots(cache_bytes, num_slots)
        cache_bytes -= num_spare_slots * (self._slot_bytes + self._window_bytes)

        num_pages = self._num_kv_pages(cache_bytes, num_slots)
        cache_bytes -= num_pages * self._page_bytes

        if num_windows:  # the window pool also takes the memory that the pages leave
            num_windows = min(num_slots, num_windows + cache_bytes // self._window_bytes) + num_spare_slots
        if 0 < num_windows < num_slots:
            self._notice("running requests limited to %d once they fill their sliding windows", num_windows)
        return _CacheSizes(num_slots, num_pages, num_snapshots, num_spare_slots, num_windows)

    def _num_windows(self, cache_bytes: int, num_slots: int) -> int:
        """Returns the size of the window pool. Short requests share a window, so it may hold fewer than the slots."""
        if self._window_bytes == 0:
            return 0
        spare_bytes = min(cache_bytes // 2, cache_bytes - self._asked_kv_bytes - self._snapshot_bytes)
        return max(1, min(num_slots, spare_bytes // self._window_bytes))

    def _num_spare_slots(self, cache_bytes: int, num_slots: int) -> int:
        """They never shorten the context."""
        if self._options.scheduling_policy == "fcfs":
            return 0
        context_bytes = self._num_pages(self._wanted_len) * self._page_bytes
        spare_bytes = max(0, cache_bytes - max(self._asked_kv_bytes, context_bytes))
        return min(num_slots, spare_bytes // (self._slot_bytes + self._window_bytes)) // SLOTS_PER_SPARE

    def _cache_bytes(self) -> int:
        """Returns the memory that --mem-fraction-static allows beside the weights and a step's window pages."""
        step_bytes = self._needs.cache_spec.step_bytes(self._wanted_batch_tokens)
        fixed_bytes = self._needs.weight_bytes + step_bytes
        allowed = self._allowed_bytes(step_bytes)

        least = fixed_bytes + self._slot_bytes + self._window_bytes + self._page_bytes
        if allowed < least:
            raise DoesNotFitError(
                f"too little memory: the model needs {format_bytes(least)}, and --mem-fraction-static allows "
                f"{format_bytes(allowed)} of the {format_bytes(self._free_bytes)} free on {self._kernels.device}",
                "raise that share, free some memory or take a smaller model",
            )
        return allowed - fixed_bytes

    def _allowed_bytes(self, step_bytes: int) -> int:
        """Returns the memory for weights and caches. The default fraction rises for what the requests need."""
        options = self._options
        if options.mem_fraction_static:
            return int(self._free_bytes * options.mem_fraction_static)

        fixed_bytes = self._needs.weight_bytes + step_bytes
        num_slots = options.max_running_requests or FEW_SLOTS
        window_snapshot_bytes = self._snapshot_bytes - self._state_snapshot_bytes
        needed = fixed_bytes + self._asked_kv_bytes + num_slots * (self._slot_bytes + self._state_snapshot_bytes)
        needed += self._window_bytes + window_snapshot_bytes  # one window is enough, since requests share it
        allowed = max(int(self._free_bytes * DEFAULT_MEM_FRACTION), min(needed, self._free_bytes - SCRATCH_BYTES))
        if self._kernels.device.type == "cpu":
            return allowed

        limit = min(int(self._free_bytes * MAX_GPU_MEM_FRACTION), self._free_bytes - 2 * SCRATCH_BYTES)
        return max(allowed, min(fixed_bytes + self._ample_cache_bytes(), limit))

    def _ample_cache_bytes(self) -> int:
        """Returns what holds all snapshots, and the whole context or a request of a useful length in every slot."""
        num_slots = self._options.max_running_requests or DEFAULT_NUM_SLOTS
        num_tokens = max(self._wanted_len, num_slots * min(self._wanted_len, USEFUL_CONTEXT))
        kv_bytes = self._num_pages(self._options.max_total_tokens or num_tokens) * self._page_bytes
        return kv_bytes + num_slots * (self._slot_bytes + self._window_bytes) + MAX_SNAPSHOTS * self._snapshot_bytes

    def _num_slots(self, cache_bytes: int) -> int:
        max_slots = (cache_bytes - self._page_bytes) // self._slot_bytes
        asked = self._options.max_running_requests
        if asked:
            if asked > max_slots:
                cause = f"too little memory for --max-running-requests {asked}"
                raise DoesNotFitError(cause, f"use fewer than {max_slots + 1}")
            return asked

        beside_asked_kv = (cache_bytes - self._asked_kv_bytes) // (self._slot_bytes + self._state_snapshot_bytes)
        num_slots = max(1, min(DEFAULT_NUM_SLOTS, max_slots // 2, beside_asked_kv))
        if num_slots < DEFAULT_NUM_SLOTS:
            self._notice("running requests limited to %d, to leave memory for the KV cache", num_slots)
        return num_slots

    def _num_snapshots(self, cache_bytes: int, num_slots: int) -> int:
        if self._snapshot_bytes == 0:
            return 0
        share_bytes = max(cache_bytes // 4, min(self._snapshot_bytes, cache_bytes // 2))  # up to half, to fit one
        spare_bytes = min(share_bytes, cache_bytes - self._asked_kv_bytes)
        if self._shares_memory:
            spare_bytes = min(spare_bytes, HOST_CACHE_BYTES)

        wanted = max(MAX_SNAPSHOTS, 2 * num_slots)
        num_snapshots = min(wanted, max(0, spare_bytes) // self._snapshot_bytes)
        if num_snapshots == 0:
            self._notice("the prefix cache is off: no memory is left for a state snapshot")
        return num_snapshots

    def _num_kv_pages(self, cache_bytes: int, num_slots: int) -> int:
        options = self._options
        max_pages = cache_bytes // self._page_bytes
        num_pages = self._num_pages(options.max_total_tokens) if options.max_total_tokens else max_pages

        # More pages than for this many full contexts would not be used.
        num_sequences = num_slots if options.disable_radix_cache else max(num_slots, DEFAULT_NUM_SLOTS)
        num_pages = min(num_pages, num_sequences * self._num_pages(self._wanted_len))
        if num_pages > max_pages:
            cause = f"too little memory for --max-total-tokens {options.max_total_tokens}"
            raise DoesNotFitError(cause, f"use at most {max_pages * self._page_size}")
        return num_pages

    def _max_model_len(self, num_pages: int) -> int:
        wanted = self._wanted_len
        cache_tokens = min(num_pages * self._page_size, self._options.max_total_tokens or wanted)
        if cache_tokens >= wanted:
            return wanted
        if self._options.context_length:
            raise DoesNotFitError(
                f"--context-length {wanted} is more than the {cache_tokens} tokens that the KV cache holds",
                "lower the context, or raise --max-total-tokens or --mem-fraction-static",
            )
        self._notice("context lowered from %d to %d tokens, which is what the KV cache holds", wanted, cache_tokens)
        return cache_tokens

    def _max_batch_tokens(self, num_slots: int, max_model_len: int, chunk_alignment: int) -> int:
        all_tokens = num_slots * max_model_len
        max_batch_tokens = min(self._wanted_batch_tokens, all_tokens)

        least = chunk_alignment + num_slots - 1
        if chunk_alignment > 1 and max_batch_tokens < min(least, all_tokens):
            self._notice("--chunked-prefill-size raised to %d, to hold a scan chunk beside the other requests", least)
            return least
        return max_batch_tokens

    def _draft_tiers(self, num_slots: int) -> tuple[int, ...]:
        num_drafts = self._needs.num_drafts
        if num_drafts == 0:
            return ()
        max_requests = max(1, MAX_STEP_DRAFTS // (num_drafts + 1))
        return _tiers(min(num_slots, max_requests))

    def _num_pages(self, num_tokens: int) -> int:
        return -(-num_tokens // self._page_size)


def _tiers(largest: int, sizes: Sequence[int] | None = None) -> tuple[int, ...]:
    """Returns the given sizes, or else the powers of two, that are below `largest`, and then `largest`."""
    if not sizes:
        sizes = [2**power for power in range(largest.bit_length())]
    smaller = {size for size in sizes if size < largest}
    return (*sorted(smaller), largest)
