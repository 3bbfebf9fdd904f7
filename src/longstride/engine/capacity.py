"""Decides, before any weight is read, how much the engine will hold."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from longstride.cache.storage import CacheSpec
from longstride.engine.options import EngineOptions
from longstride.errors import LongstrideError
from longstride.kernels.interface import Kernels

log = logging.getLogger("longstride")

DEFAULT_SLOTS = 64
MOST_DRAFTS = 256  # in one step: past this, verifying a token costs about as much as decoding it


@dataclass(frozen=True)
class Capacity:
    context: int
    slots: int
    pages: int
    page_size: int
    step_tokens: int
    step_outputs: int
    prompt_grid: int  # prompts are cut at its multiples
    tiers: tuple[int, ...]
    draft_tiers: tuple[int, ...]  # the request counts for which the drafter's step is captured

    @property
    def cache_tokens(self) -> int:
        return self.pages * self.page_size


def plan_capacity(
    options: EngineOptions, kernels: Kernels, spec: CacheSpec, max_context: int, weights: int, draft_step: bool = False
) -> Capacity:
    """A default is lowered, with a notice, to what fits. A value that the user gave is met or refused."""
    context = options.context_length or max_context
    if context > max_context:
        raise LongstrideError(f"--context-length {context} is past the model's limit; use at most {max_context}")
    slots, pages = _fit_memory(options, kernels, spec, context, weights)
    if (tokens := min(pages * kernels.page_size, options.max_total_tokens or context)) < context:
        if options.context_length:
            raise LongstrideError(
                f"--context-length {context} is more than the {tokens} tokens that the KV cache holds; "
                "lower it, or raise --max-total-tokens or --mem-fraction-static"
            )
        log.warning("context lowered from %d to %d tokens, which is what the KV cache holds", context, tokens)
        context = tokens

    grid = kernels.scan_chunk if spec.states else 1
    step_tokens = min(options.chunked_prefill_size or kernels.step_tokens, slots * context)
    if grid > 1 and step_tokens < min(least := grid + slots - 1, slots * context):
        log.warning("--chunked-prefill-size raised to %d, to hold a scan chunk beside the other requests", least)
        step_tokens = least
    tiers = _tiers(step_tokens, options.cudagraph_capture_sizes)
    draft_tiers = _tiers(min(slots, max(1, MOST_DRAFTS // (spec.drafts + 1)))) if draft_step else ()
    # Room for every request's next token, and for drafts or a piece of a prompt that is being scored.
    step_outputs = slots + max(grid, 32, min(slots * spec.drafts, MOST_DRAFTS))
    return Capacity(context, slots, pages, kernels.page_size, step_tokens, step_outputs, grid, tiers, draft_tiers)


def _tiers(largest: int, sizes: Sequence[int] | None = None) -> tuple[int, ...]:
    sizes = sizes or [2**power for power in range(largest.bit_length())]
    return tuple(sorted({min(size, largest) for size in (*sizes, largest)}))


def _fit_memory(
    options: EngineOptions, kernels: Kernels, spec: CacheSpec, context: int, weights: int
) -> tuple[int, int]:
    """The numbers of slots and pages."""
    free = kernels.memory().free
    room = int(free * options.mem_fraction_static) - weights
    page_size = kernels.page_size
    page_bytes = max(1, spec.token_bytes(kernels.dtype)) * page_size
    slot_bytes = spec.slot_bytes() + 4 * context + 4 * -(-context // page_size)
    if room < slot_bytes + page_bytes:
        smaller = "a smaller model" if options.quantization == "int4" else "--quantization int8 or int4"
        raise LongstrideError(
            f"too little memory: the model needs {size(weights + slot_bytes + page_bytes)}, and --mem-fraction-static "
            f"{options.mem_fraction_static} allows {size(room + weights)} of the {size(free)} free on "
            f"{kernels.device}; raise it, free some memory, or use {smaller}"
        )

    most_slots = (room - page_bytes) // slot_bytes
    slots = options.max_running_requests or max(1, min(DEFAULT_SLOTS, most_slots // 2))
    if slots > most_slots:
        raise LongstrideError(f"too little memory for --max-running-requests {slots}; use fewer than {most_slots + 1}")
    if options.max_running_requests is None and slots < DEFAULT_SLOTS:
        log.warning("running requests limited to %d, whose states take half of the cache's memory", slots)

    most_pages = (room - slots * slot_bytes) // page_bytes
    pages = -(-options.max_total_tokens // page_size) if options.max_total_tokens else most_pages
    pages = min(pages, slots * -(-context // page_size))
    if pages > most_pages:
        raise LongstrideError(
            f"too little memory for --max-total-tokens {options.max_total_tokens}; use at most {most_pages * page_size}"
        )
    return slots, pages


def size(nbytes: int) -> str:
    power = min(3, max(1, (nbytes.bit_length() - 1) // 10))
    return f"{nbytes / 1024**power:.1f} {'KMG'[power - 1]}iB"
