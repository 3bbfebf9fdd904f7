"""Decides, before any weight is read, how much the engine will hold."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from longstride.cache.storage import CacheSpec
from longstride.config.options import EngineOptions
from longstride.errors import LongstrideError
from longstride.kernels.ops.core import Kernels

log = logging.getLogger("longstride")

USUAL_SHARE = 0.85  # of free memory; more is taken if the model needs it for a few requests, until SCRATCH is left
SCRATCH = 5 * 2**28
DEFAULT_SLOTS, FEW_SLOTS = 64, 4
MOST_CHECKPOINTS = 256
HOST_CACHE = 2**31  # for cached pages and again for checkpoints, where other programs share the memory
MOST_DRAFTS = 256  # in one step: past this, verifying a token costs about as much as decoding it

Notice = Callable[..., None]


class NoRoom(LongstrideError):
    """An error that smaller weights might mend."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}; {remedy}")
        self.cause, self.remedy = cause, remedy


@dataclass(frozen=True)
class Capacity:
    max_model_len: int
    num_slots: int
    num_pages: int
    page_size: int  # in positions, of which each rank of a context group holds its share
    max_batch_tokens: int
    max_batch_outputs: int
    chunk_alignment: int  # prompts are cut at its multiples
    tiers: tuple[int, ...]
    draft_tiers: tuple[int, ...]  # the request counts for which the drafter's step is captured
    prefix_caching: bool  # whether there is a prefix cache
    max_cached_pages: int  # the most that it holds for no request
    num_snapshots: int  # the recurrent states that it holds
    decode_kv_reusable: bool  # whether an answer's keys and values are those that it would have as a prompt

    @property
    def cache_tokens(self) -> int:
        return self.num_pages * self.page_size


def plan_capacity(
    options: EngineOptions,
    kernels: Kernels,
    spec: CacheSpec,
    max_context: int,
    weights: int,
    free: int,
    step_drafts: int = 0,  # in a chain of the draft step, if there is one
    notice: Notice = log.warning,
) -> Capacity:
    """A default is lowered, with a notice, to what fits. A value that the user gave is met or refused."""
    context = options.context_length or max_context
    if context > max_context:
        raise LongstrideError(f"--context-length {context} is past the model's limit; use at most {max_context}")
    page_size = kernels.page_size * options.dcp_size
    slots, pages, checkpoints = _fit_memory(options, kernels, spec, context, weights, free, notice)
    if (tokens := min(pages * page_size, options.max_total_tokens or context)) < context:
        if options.context_length:
            raise NoRoom(
                f"--context-length {context} is more than the {tokens} tokens that the KV cache holds",
                "lower the context, or raise --max-total-tokens or --mem-fraction-static",
            )
        notice("context lowered from %d to %d tokens, which is what the KV cache holds", context, tokens)
        context = tokens

    grid = kernels.gdn_chunk_size if spec.states else 1
    step_tokens = min(options.chunked_prefill_size or kernels.default_max_batch_tokens, slots * context)
    if grid > 1 and step_tokens < min(least := grid + slots - 1, slots * context):
        notice("--chunked-prefill-size raised to %d, to hold a scan chunk beside the other requests", least)
        step_tokens = least
    tiers = _tiers(step_tokens, options.cudagraph_capture_sizes)
    draft_tiers = _tiers(min(slots, max(1, MOST_DRAFTS // (step_drafts + 1)))) if step_drafts else ()
    # Room for every request's next token, and for drafts or a piece of a prompt that is being scored.
    step_outputs = slots + max(grid, 32, min(slots * spec.max_drafts, MOST_DRAFTS))
    prefixes = not options.disable_radix_cache and (checkpoints > 0 or not spec.states)
    sizes = (context, slots, pages, page_size, step_tokens, step_outputs, grid, tiers, draft_tiers)
    kept = pages
    if _shares_memory(options, kernels):
        page_bytes = max(1, spec.token_bytes(kernels.dtype)) * kernels.page_size
        kept = min(pages, max(HOST_CACHE // page_bytes, -(-context // page_size)))
    return Capacity(
        *sizes, prefixes, kept, checkpoints, decode_kv_reusable=kernels.prefill_matches_decode and not spec.states
    )


def memory_summary(capacity: Capacity, spec: CacheSpec, kernels: Kernels, weights: int, on_host: int) -> str:
    parts = {
        "weights": weights,
        f"KV cache of {capacity.cache_tokens} tokens": capacity.num_pages
        * kernels.page_size
        * spec.token_bytes(kernels.dtype),
        f"states of {capacity.num_slots} requests": capacity.num_slots * spec.slot_bytes(),
        f"{capacity.num_snapshots} states in the prefix cache": capacity.num_snapshots * spec.snapshot_bytes(),
        "experts on the host": on_host,
    }
    return ", ".join(f"{size(nbytes)} for {part}" for part, nbytes in parts.items() if nbytes)


def _shares_memory(options: EngineOptions, kernels: Kernels) -> bool:
    return kernels.device.type == "cpu" and not (options.mem_fraction_static or options.max_total_tokens)


def _tiers(largest: int, sizes: Sequence[int] | None = None) -> tuple[int, ...]:
    sizes = sizes or [2**power for power in range(largest.bit_length())]
    return tuple(sorted({min(size, largest) for size in (*sizes, largest)}))


def _fit_memory(
    options: EngineOptions, kernels: Kernels, spec: CacheSpec, context: int, weights: int, free: int, notice: Notice
) -> tuple[int, int, int]:
    """The numbers of slots, pages and checkpoints."""
    page_size = kernels.page_size * options.dcp_size
    page_bytes = max(1, spec.token_bytes(kernels.dtype)) * kernels.page_size
    slot_bytes = spec.slot_bytes() + 4 * context + 4 * -(-context // page_size)
    checkpoint_bytes = 0 if options.disable_radix_cache else spec.snapshot_bytes()
    asked = -(-(options.max_total_tokens or options.context_length or 1) // page_size) * page_bytes

    allowed = int(free * (options.mem_fraction_static or USUAL_SHARE))
    if options.mem_fraction_static is None:
        needed = weights + asked + (options.max_running_requests or FEW_SLOTS) * (slot_bytes + checkpoint_bytes)
        allowed = max(allowed, min(needed, free - SCRATCH))
    room = allowed - weights
    if room < slot_bytes + page_bytes:
        raise NoRoom(
            f"too little memory: the model needs {size(weights + slot_bytes + page_bytes)}, and --mem-fraction-static "
            f"allows {size(allowed)} of the {size(free)} free on {kernels.device}",
            "raise that share, free some memory or take a smaller model",
        )

    most_slots, beside_asked = (room - page_bytes) // slot_bytes, (room - asked) // (slot_bytes + checkpoint_bytes)
    slots = options.max_running_requests or max(1, min(DEFAULT_SLOTS, most_slots // 2, beside_asked))
    if slots > most_slots:
        raise NoRoom(f"too little memory for --max-running-requests {slots}", f"use fewer than {most_slots + 1}")
    if options.max_running_requests is None and slots < DEFAULT_SLOTS:
        notice("running requests limited to %d, to leave memory for the KV cache", slots)

    room -= slots * slot_bytes
    checkpoints = 0
    if checkpoint_bytes:
        spare = max(0, min(room // 4, room - asked, HOST_CACHE if _shares_memory(options, kernels) else room))
        checkpoints = min(max(MOST_CHECKPOINTS, 2 * slots), spare // checkpoint_bytes)
        room -= checkpoints * checkpoint_bytes
        if not checkpoints:
            notice("the prefix cache is off: no memory is left for a recurrent state")

    most_pages = room // page_bytes
    pages = -(-options.max_total_tokens // page_size) if options.max_total_tokens else most_pages
    sequences = slots if options.disable_radix_cache else max(slots, DEFAULT_SLOTS)
    pages = min(pages, sequences * -(-context // page_size))
    if pages > most_pages:
        raise NoRoom(
            f"too little memory for --max-total-tokens {options.max_total_tokens}",
            f"use at most {most_pages * page_size}",
        )
    return slots, pages, checkpoints


def size(nbytes: int) -> str:
    power = min(3, max(1, (nbytes.bit_length() - 1) // 10))
    return f"{nbytes / 1024**power:.1f} {'KMG'[power - 1]}iB"
