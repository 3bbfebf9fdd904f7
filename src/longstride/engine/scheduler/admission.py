"""Gives waiting requests their slots and cached prefixes, and has running requests make way for them."""

import time
from itertools import islice

from longstride.engine.batch import BatchPlan
from longstride.engine.offloader import Load
from longstride.engine.request import Request, RequestStatus
from longstride.engine.scheduler.policy import Prefill
from longstride.engine.scheduler.state import SchedulerState

NUM_LOOKAHEAD_REQUESTS = 4  # waiting requests that are searched for a prefix in common with the one being admitted
NUM_PASSING_CANDIDATES = 32  # waiting groups that are searched for a request that may pass a long prefill
MAX_LOADS = 4  # before a request starts from what the device has; a load may fail, or its pages be evicted again


def requeue_loaded(state: SchedulerState) -> None:
    loaded = [request for request, load in state.loading.items() if load.is_done]
    for request in reversed(loaded):
        state.requeue(request)


def choose_who_runs(state: SchedulerState, plan: BatchPlan) -> None:
    """Pauses or preempts running requests, so that a step holds the others and a waiting one with a better claim."""
    num_starting = _make_way_for_waiting(state) if state.waiting and state.running else 0
    num_too_many = len(state.running) + num_starting - state.capacity.max_running_requests
    if num_too_many > 0:
        plan.paused = state.policy.choose_paused(state.running, num_too_many)
    for request in plan.paused:
        request.num_pauses += 1


def _make_way_for_waiting(state: SchedulerState) -> int:
    """Makes way for the next waiting request, if it has the better claim. Returns 1 if it should start, or else 0.

    It takes a spare slot while others pause, which loses nothing. If it lacks that or pages, one is preempted.
    """
    request = state.policy.next_waiting(state.waiting)
    victim = state.policy.choose_victim(request, state.running)
    if victim is None or not state.loras.has_room_for(request.lora):
        return 0

    num_kept_slots = state.capacity.num_spare_slots if state.policy.outranks(request, victim) else 0
    has_slot = state.slots.available > num_kept_slots
    if not has_slot or not (state.num_unhashed_pages(request) or state.kv_cache.has_room_for(request)):
        state.preempt(victim)
    return 1


def can_start_another(state: SchedulerState, plan: BatchPlan) -> bool:
    num_paused = sum(request.status is RequestStatus.RUNNING for request in plan.paused)
    return state.slots.available > 0 and len(state.running) - num_paused < state.capacity.max_running_requests


def find_passing(state: SchedulerState, running: list[Prefill], plan: BatchPlan) -> list[Prefill]:
    """Returns the waiting requests that need not wait for the end of a long prefill."""
    long_prefills = [prefill for prefill in running if state.policy.is_long(prefill)]
    if not long_prefills or not state.waiting or not can_start_another(state, plan):
        return []

    passing = []
    candidates = islice(state.waiting.heads(), NUM_PASSING_CANDIDATES)
    for request in sorted(candidates, key=state.num_unhashed_pages):
        if not prepare_waiting(state, request, plan):
            continue
        if any(state.kv_cache.is_computing_prefix(other, request) for other, _ in running):
            continue  # it would compute the same pages beside that request

        candidate = Prefill(request, request.num_tokens - state.kv_cache.num_restorable_tokens(request))
        if any(state.policy.may_pass(candidate, prefill) for prefill in long_prefills):
            passing.append(candidate)
    return passing


def prepare_waiting(state: SchedulerState, request: Request, plan: BatchPlan) -> bool:
    """Hashes as much of a waiting request as the step allows. Returns whether it is ready to be admitted."""
    if len(request.tokens) < request.num_tokens:
        return False  # it was preempted with a token still in flight
    plan.hashes_left -= state.hash_pages(request, limit=plan.hashes_left)
    return state.num_unhashed_pages(request) == 0


def admit(state: SchedulerState, request: Request, plan: BatchPlan) -> None:
    """Starts a waiting request or the load of its prefix, unless it lacks a slot, pages, a LoRA index or tokens."""
    if not can_start_another(state, plan) or not plan.tokens_left or not state.loras.has_room_for(request.lora):
        return
    load = state.kv_cache.load_prefix(request) if request.num_loads < MAX_LOADS else None
    if load:
        _wait_for_load(state, request, load)
        return
    if state.kv_cache.is_saving_room_for(request):
        return

    others = (other for other in state.waiting if other is not request)
    following = islice(others, NUM_LOOKAHEAD_REQUESTS)
    hit = state.kv_cache.lock_prefix(request, following, unwritten_snapshots=plan.snapshot_saves)
    if hit is None:
        return

    state.waiting.take_turn(request)
    state.start(request, hit, plan)
    state.kv_cache.allocate(request, request.num_tokens)
    if request in plan.paused:  # it was then preempted
        plan.paused.remove(request)
    if request.queue_seconds is None:
        _record_first_admission(state, request)
    request.num_loads = 0

    promoted = state.policy.choose_promotion(request, state.waiting)
    if promoted:
        state.waiting.remove(promoted)
        promoted.priority = request.priority
        state.waiting.prepend(promoted)


def _wait_for_load(state: SchedulerState, request: Request, load: Load) -> None:
    if request.num_loads == 0:
        request.num_resident_tokens = state.kv_cache.num_cached_tokens(request)
    request.num_loads += 1
    request.has_read_disk |= load.reads_disk
    state.release(request, RequestStatus.LOADING)
    state.loading[request] = load


def _record_first_admission(state: SchedulerState, request: Request) -> None:
    request.queue_seconds = time.monotonic() - request.arrival_time
    request.cached_tokens = request.num_computed_tokens
    state.stats.num_prompt_tokens += request.prompt_length
    state.stats.num_prefix_hit_tokens += request.cached_tokens

    num_loaded = max(0, request.cached_tokens - request.num_resident_tokens)
    if request.has_read_disk:
        state.stats.num_disk_hit_tokens += num_loaded
    elif request.num_loads:
        state.stats.num_host_hit_tokens += num_loaded
