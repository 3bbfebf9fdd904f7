"""Chooses which tokens of a running request a step computes, and gives the request pages for them."""

from longstride.engine.batch import BatchPlan, Chunk
from longstride.engine.kv_cache_manager import GENERATION_PROMPT_TOKENS
from longstride.engine.request import Request, RequestStatus
from longstride.engine.scheduler.policy import Prefill
from longstride.engine.scheduler.state import SchedulerState
from longstride.engine.speculator import Speculator
from longstride.engine.token_bitmasks import needs_bitmasks
from longstride.kernels.layout import UNKNOWN_ACCEPTED


def add_decodes(state: SchedulerState, plan: BatchPlan) -> list[Prefill]:
    """Gives the running requests their pages, and those that decode their rows. Returns the others."""
    prefills: list[Prefill] = []
    for request in state.running:  # a preemption shortens this list from its end
        if request in plan.paused or not _make_room_for(state, request, plan):
            continue

        num_tokens = request.num_tokens
        start = request.num_computed_tokens
        if start < request.prompt_length or start + 1 < num_tokens:
            prefills.append(Prefill(request, num_tokens - start))
        elif plan.tokens_left:  # there are more outputs than slots, so only the tokens can run out
            plan.decode_tokens_left -= 1
            add_chunk(state, request, num_tokens, plan)
    return prefills


def _make_room_for(state: SchedulerState, request: Request, plan: BatchPlan) -> bool:
    """Gives a running request the pages for its next row. Returns False if it has no row in this step.

    Pages that only draft tokens had a use for are freed first, and then the last running request is preempted.
    """
    if request.num_drafts_in_flight and request.max_num_tokens == state.capacity.max_model_len:
        return False  # the row in flight may fill the context
    while not state.kv_cache.allocate(request, request.max_num_tokens):
        if state.kv_cache.free_draft_pages():
            continue
        if any(other.num_drafts_in_flight for other in state.running):
            plan.may_draft = False  # so that the next step can free those pages too
            return False
        state.preempt(state.running[-1])
        if request.status is not RequestStatus.RUNNING:
            return False
    return True


def add_next_tokens(state: SchedulerState, request: Request, plan: BatchPlan) -> bool:
    """Adds as many of a running request's tokens as fit. Returns whether waiting requests may follow."""
    start = request.num_computed_tokens
    if start < request.prompt_length:
        return _add_prefill(state, request, plan)

    # It was preempted, and its output is recomputed as a decode row. Only the newest token needs logits.
    end = request.num_tokens if plan.outputs_left else request.num_tokens - 1
    end = min(end, start + plan.tokens_left, start + plan.decode_tokens_left)
    if end > start:
        plan.decode_tokens_left -= end - start
        add_chunk(state, request, end, plan)
    return True


def _add_prefill(state: SchedulerState, request: Request, plan: BatchPlan) -> bool:
    start = request.num_computed_tokens
    snapshot_positions = state.kv_cache.snapshot_positions(request)

    max_tokens = min(plan.tokens_left, state.policy.max_prefill_row)
    end = min(request.prompt_length, start + max_tokens, request.next_logits_position + plan.outputs_left)
    if snapshot_positions:
        end = min(end, snapshot_positions[0])
    if request.images and state.image_encoder:
        prepared = state.image_encoder.prepare_row(request, start, end, plan.tokens_left)
        plan.tokens_left -= prepared.cost
        end = prepared.end
    if end < request.prompt_length:
        end -= end % state.capacity.chunk_alignment
    if end <= start:
        return False

    # A prompt that stops only for its last state snapshot has too little left to hold up the next request.
    is_nearly_done = request.prompt_length - end < state.capacity.page_size + GENERATION_PROMPT_TOKENS
    stops_at_last_snapshot = snapshot_positions == [end]
    add_chunk(state, request, end, plan)
    return end == request.prompt_length or (stops_at_last_snapshot and is_nearly_done)


def add_chunk(state: SchedulerState, request: Request, end: int, plan: BatchPlan) -> None:
    start = request.num_computed_tokens
    num_outputs = 0
    if end > request.next_logits_position:
        num_outputs = end - request.next_logits_position
    is_sampling = num_outputs > 0 and end >= request.prompt_length

    num_accepted = UNKNOWN_ACCEPTED if request.num_drafts_in_flight else request.num_accepted
    plan.chunks.append(Chunk(request, start, end, num_outputs, num_accepted, is_sampling))
    plan.tokens_left -= end - start
    plan.outputs_left -= num_outputs
    request.num_computed_tokens = end
    request.next_logits_position += num_outputs
    request.num_accepted = 0

    snapshot = state.kv_cache.cache_computed_tokens(request)
    if snapshot is not None:
        plan.snapshot_saves[snapshot] = request.slot


def extend_forced_rows(state: SchedulerState, plan: BatchPlan) -> None:
    """Scores many tokens of a forced output in one decode row, with the budget and the pages that are left."""
    for chunk in plan.chunks:
        request = chunk.request
        if not request.forced_output or not chunk.is_sampling or chunk.start < request.prompt_length:
            continue
        count = min(plan.tokens_left, plan.outputs_left, plan.decode_tokens_left)
        count = min(count, request.max_length - request.num_tokens)
        if needs_bitmasks(request) or not state.kv_cache.allocate(request, chunk.end + count):
            continue

        chunk.end += count
        chunk.num_outputs += count
        plan.tokens_left -= count
        plan.outputs_left -= count
        plan.decode_tokens_left -= count
        request.num_computed_tokens += count
        request.next_logits_position += count


def add_drafts(state: SchedulerState, plan: BatchPlan, speculator: Speculator) -> None:
    """Draft tokens take only the budget and the pages that are left, so they delay and preempt nobody."""
    token_budget = min(plan.tokens_left, plan.outputs_left, plan.decode_tokens_left)
    choice = speculator.choose(plan.chunks, token_budget, state.drafted)

    for request, source in choice.drafts.items():
        max_row_end = request.num_computed_tokens + request.num_drafts_in_flight + source.num_drafts
        if state.kv_cache.allocate(request, max_row_end):
            plan.drafts[request] = source

    for request in choice.drafting:
        # The draft model writes the cache at the token that this step samples, and at its own draft tokens.
        max_anchor = request.num_computed_tokens + request.num_drafts_in_flight + plan.num_drafts(request)
        if state.kv_cache.allocate(request, max_anchor + 1 + speculator.drafter.num_drafts):
            plan.drafting.append(request)
