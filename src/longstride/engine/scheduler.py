"""Chooses each step's rows, and turns a step's results into outputs. It knows no tensors."""

import logging
import secrets
import time
from bisect import insort
from collections.abc import Sequence
from itertools import islice
from operator import attrgetter

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from longstride.cache.keys import page_keys, root_key
from longstride.cache.pool import Pool
from longstride.config.scheduler import SchedulerOptions
from longstride.engine.batch import Admission, Batch, BatchPlan, Chunk
from longstride.engine.capacity import Capacity
from longstride.engine.idle_prefill import IdlePrefillQueue
from longstride.engine.image_encoder import ImageEncoder
from longstride.engine.kv_cache_manager import GENERATION_PROMPT_TOKENS, KVCacheManager, PrefixHit
from longstride.engine.kv_events.recorder import PublishEvent
from longstride.engine.lora_pool import LoraPool
from longstride.engine.offloader import Load
from longstride.engine.policy import Prefill, SchedulingPolicy
from longstride.engine.protocol import EngineError, EngineOutput, ErrorCode, PrefillReport, Stats, TokenBitmask
from longstride.engine.request import DONE, NO_SLOT, Request, RequestStatus
from longstride.engine.speculator import Speculator
from longstride.engine.step_results import StepResults
from longstride.engine.token_bitmasks import needs_bitmasks, token_bitmasks
from longstride.engine.transfers import Transfers
from longstride.engine.waiting_queue import WaitingQueue
from longstride.errors import RequestError
from longstride.kernels.layout import UNKNOWN_ACCEPTED, Row

log = logging.getLogger("longstride")

NUM_LOOKAHEAD_REQUESTS = 4  # waiting requests that are searched for a prefix in common with the one being admitted
NUM_PASSING_CANDIDATES = 32  # waiting groups that are searched for a request that may pass a long prefill
MAX_LOADS = 4  # before a request starts from what the device has; a load may fail, or its pages be evicted again

NON_FINITE = EngineError(
    ErrorCode.NON_FINITE_LOGITS,
    "the model computed logits that are NaN or infinite; "
    "use --dtype bfloat16 if it runs in float16, or else another checkpoint",
)
BANNED_FORCED_TOKEN = EngineError(ErrorCode.CONSTRAINT, "the request's constraints ban one of its forced_token_ids")


class Scheduler:
    """Fills each step in the order that its `SchedulingPolicy` gives, and is the only writer of a `Request`.

    Decodes come first, so a prefill never keeps one out of a step. When pages run out, the youngest of the least urgent
    requests is preempted, and later starts again from what the prefix cache still has.
    """

    def __init__(
        self,
        capacity: Capacity,
        options: SchedulerOptions,
        speculator: Speculator | None = None,
        image_encoder: ImageEncoder | None = None,
        transfers: Transfers | None = None,
        publish_event: PublishEvent | None = None,
    ) -> None:
        self.capacity = capacity
        self.policy = SchedulingPolicy(capacity, options)
        self.speculator = speculator
        self.image_encoder = image_encoder
        self.transfers = transfers
        self._publish_event = publish_event
        max_drafts = speculator.drafter.max_drafts if speculator else 0
        self.stats = Stats(num_accepted_by_position=[0] * max_drafts)  # its totals; the engine adds the rest
        self._num_batches = 0
        self._weights_id = ""  # in every prefix key; it is random once the weights have been updated
        self._drafted: frozenset[Request] = frozenset()  # the draft model runs for these in the latest batch

        self.requests: dict[int, Request] = {}  # by id, all that are neither finished nor aborted
        self.waiting = WaitingQueue()
        self.loading: dict[Request, Load] = {}
        self.running: list[Request] = []  # most urgent first, and then in order of admission
        self.slots = Pool(capacity.num_slots)
        self.loras = LoraPool(capacity.max_loras)
        self.kv_cache = KVCacheManager(capacity, self.stats, transfers, publish_event)
        self.idle_prefill = IdlePrefillQueue(capacity)

    def add(self, request: Request) -> None:
        request.priority = self.policy.priority_of(request.asked_priority)
        request.group_id = self.policy.group_of(request.group_id)
        self.requests[request.request_id] = request
        self.waiting.append(request)

    def abort(self, request: Request) -> None:
        self._end(request, RequestStatus.ABORTED)

    def flush_cache(self) -> None:
        self.idle_prefill.clear()
        self.kv_cache.clear()
        if self.image_encoder:
            self.image_encoder.clear()

    def requeue_all(self) -> None:
        """Takes every request's slot and pages. It keeps its tokens and its turn. No step may be in flight."""
        for request in reversed([*self.running, *self.loading]):
            self._release(request, RequestStatus.WAITING)
            self.waiting.prepend(request)

    def forget_old_weights(self) -> None:
        """Has every request computed again, under keys that no page from before an update has, even on disk."""
        self.requeue_all()
        self.idle_prefill.clear()
        self._weights_id = secrets.token_hex()
        for request in self.waiting:
            request.page_keys = []

    def replace_caches(self, transfers: Transfers | None) -> None:
        """Starts again on new, empty caches. No request may be running."""
        self.transfers = transfers
        self.kv_cache = KVCacheManager(self.capacity, self.stats, transfers, self._publish_event)
        self.idle_prefill.clear()

    def reset(self) -> None:
        """Aborts every request and starts again with only the disk cache. It trusts none of the old bookkeeping."""
        for request in self.requests.values():
            request.status = RequestStatus.ABORTED
        self.requests = {}
        self.waiting = WaitingQueue()
        self.loading = {}
        self.running = []
        self.slots = Pool(self.capacity.num_slots)
        self.loras = LoraPool(self.capacity.max_loras)
        self.kv_cache = KVCacheManager(self.capacity, self.stats, self.transfers, self._publish_event)
        self.idle_prefill.clear()
        self.policy.reset()
        if self.speculator:
            self.speculator.reset()
        if self.image_encoder:
            self.image_encoder.clear()

    # Before a step.

    def schedule(self) -> Batch:
        """Returns the next batch, and counts its tokens as computed. The caller must launch it."""
        if self.image_encoder:
            self.image_encoder.begin_step()

        # A request whose last step is launched needs its slot no longer, since later steps run after that one.
        finishing = [request for request in self.running if request.next_logits_position + 1 == request.max_length]
        for request in finishing:
            self._release(request, RequestStatus.FINISHING)
        if self.loading:
            self._requeue_loaded()

        plan = BatchPlan(self.capacity.max_batch_tokens, self.capacity.max_batch_outputs)
        num_extra = self._make_way_for_waiting() if self.waiting and self.running else 0
        self._pause(len(self.running) + num_extra - self.capacity.max_running_requests, plan)
        prefills = self._schedule_decodes(plan)
        others_may_follow = not prefills or self._schedule_prefills(prefills, plan)
        if others_may_follow:
            self._schedule_waiting(plan)
        self._extend_forced_rows(plan)
        if self.speculator and plan.may_draft:
            self._schedule_drafts(plan, self.speculator)
        self._drafted = frozenset(plan.drafting)
        self._apply_constraints(plan)
        return self._freeze(plan)

    def add_late_bitmasks(self, batch: Batch) -> Batch:
        """Returns a launched batch with all that it needs to sample. Call it once the batch before is processed."""
        if not batch.awaiting_bitmasks:
            return batch
        bitmasks = dict(batch.bitmasks)
        errors = dict(batch.errors)
        for request in batch.awaiting_bitmasks:
            if _wants_results(request, batch):
                bitmasks[request] = _bitmasks_or_error(request, self._draft_ids(request, batch), errors)
        return structs.replace(batch, bitmasks=bitmasks, errors=errors, awaiting_bitmasks=())

    def schedule_idle_prefill(self) -> Batch | None:
        """Returns a batch with a chunk of a finished output, if one is due. Nothing else may be running."""
        chunk = self.idle_prefill.next_chunk(self.kv_cache)
        if chunk is None:
            return None

        # Its request runs for this one batch, so between two it holds nothing that a real request could need.
        request = chunk.request
        plan = BatchPlan(self.capacity.max_batch_tokens, max_outputs=0)
        hit = self.kv_cache.lock_prefix(request)
        assert hit
        self._start(request, hit, plan)
        self.kv_cache.allocate(request, request.num_tokens)
        self.kv_cache.move_snapshot(request, chunk.previous_end, chunk.end)
        self._add_chunk(request, chunk.end, plan)

        batch = self._freeze(plan)
        self._release(request, RequestStatus.WAITING)
        return batch

    def _requeue_loaded(self) -> None:
        loaded = [request for request, load in self.loading.items() if load.is_done]
        for request in reversed(loaded):
            self._release(request, RequestStatus.WAITING)
            self.waiting.prepend(request)

    def _make_way_for_waiting(self) -> int:
        """Makes way for the next waiting request, if it has the better claim. Returns 1 if it should start, or else 0.

        It takes a spare slot while others pause, which loses nothing. If it lacks that or pages, one is preempted.
        """
        request = self.policy.next_waiting(self.waiting)
        victim = self.policy.choose_victim(request, self.running)
        if victim is None or not self.loras.has_room_for(request.lora):
            return 0

        num_kept_slots = self.capacity.num_spare_slots if self.policy.outranks(request, victim) else 0
        has_slot = self.slots.available > num_kept_slots
        if not has_slot or not (self._num_unhashed_pages(request) or self.kv_cache.has_room_for(request)):
            self.preempt(victim)
        return 1

    def _pause(self, count: int, plan: BatchPlan) -> None:
        if count > 0:
            plan.paused = self.policy.choose_paused(self.running, count)
        for request in plan.paused:
            request.num_pauses += 1

    def _can_start_another(self, plan: BatchPlan) -> bool:
        num_paused = sum(request.status is RequestStatus.RUNNING for request in plan.paused)
        return self.slots.available > 0 and len(self.running) - num_paused < self.capacity.max_running_requests

    def _schedule_decodes(self, plan: BatchPlan) -> list[Prefill]:
        """Gives the running requests their pages, and those that decode their rows. Returns the others."""
        prefills: list[Prefill] = []
        for request in self.running:  # a preemption shortens this list from its end
            if request in plan.paused or not self._make_room_for(request, plan):
                continue

            num_tokens = request.num_tokens
            start = request.num_computed_tokens
            if start < request.prompt_length or start + 1 < num_tokens:
                prefills.append(Prefill(request, num_tokens - start))
            elif plan.tokens_left:  # there are more outputs than slots, so only the tokens can run out
                plan.decode_tokens_left -= 1
                self._add_chunk(request, num_tokens, plan)
        return prefills

    def _schedule_prefills(self, running: list[Prefill], plan: BatchPlan) -> bool:
        """Adds the running prefills, and the waiting requests that pass them. Returns whether others may follow."""
        passing = self._find_passing(running, plan)

        others_may_follow = True
        for request, _ in self.policy.order_prefills(running, passing):
            if request.status is RequestStatus.WAITING and others_may_follow:
                self._admit(request, plan)
            if request.status is RequestStatus.RUNNING:
                others_may_follow &= self._schedule_request(request, plan)
        return others_may_follow

    def _find_passing(self, running: list[Prefill], plan: BatchPlan) -> list[Prefill]:
        """Returns the waiting requests that need not wait for the end of a long prefill."""
        long_prefills = [prefill for prefill in running if self.policy.is_long(prefill)]
        if not long_prefills or not self.waiting or not self._can_start_another(plan):
            return []

        passing = []
        candidates = islice(self.waiting.heads(), NUM_PASSING_CANDIDATES)
        for request in sorted(candidates, key=self._num_unhashed_pages):
            if not self._prepare_waiting(request, plan):
                continue
            if any(self.kv_cache.is_computing_prefix(other, request) for other, _ in running):
                continue  # it would compute the same pages beside that request

            candidate = Prefill(request, request.num_tokens - self.kv_cache.num_restorable_tokens(request))
            if any(self.policy.may_pass(candidate, prefill) for prefill in long_prefills):
                passing.append(candidate)
        return passing

    def _schedule_waiting(self, plan: BatchPlan) -> None:
        while self.waiting and self._can_start_another(plan) and plan.tokens_left:
            request = self.policy.next_waiting(self.waiting)
            if self._prepare_waiting(request, plan):
                self._admit(request, plan)
            if request.status is RequestStatus.WAITING:
                return
            if request.status is RequestStatus.LOADING:
                continue

            others_may_follow = self._schedule_request(request, plan)
            if not others_may_follow:
                return

    def _prepare_waiting(self, request: Request, plan: BatchPlan) -> bool:
        """Hashes as much of a waiting request as the step allows. Returns whether it is ready to be admitted."""
        if len(request.tokens) < request.num_tokens:
            return False  # it was preempted with a token still in flight
        plan.hashes_left -= self._hash_pages(request, limit=plan.hashes_left)
        return self._num_unhashed_pages(request) == 0

    def _admit(self, request: Request, plan: BatchPlan) -> None:
        """Starts a waiting request or the load of its prefix, unless it lacks a slot, pages, a LoRA index or tokens."""
        if not self._can_start_another(plan) or not plan.tokens_left or not self.loras.has_room_for(request.lora):
            return
        load = self.kv_cache.load_prefix(request) if request.num_loads < MAX_LOADS else None
        if load:
            self._wait_for_load(request, load)
            return
        if self.kv_cache.is_saving_room_for(request):
            return

        others = (other for other in self.waiting if other is not request)
        following = islice(others, NUM_LOOKAHEAD_REQUESTS)
        hit = self.kv_cache.lock_prefix(request, following, unwritten_snapshots=plan.snapshot_saves)
        if hit is None:
            return

        self.waiting.take_turn(request)
        self._start(request, hit, plan)
        self.kv_cache.allocate(request, request.num_tokens)
        if request in plan.paused:  # it was then preempted
            plan.paused.remove(request)
        if request.queue_seconds is None:
            self._record_first_admission(request)
        request.num_loads = 0

        promoted = self.policy.choose_promotion(request, self.waiting)
        if promoted:
            self.waiting.remove(promoted)
            promoted.priority = request.priority
            self.waiting.prepend(promoted)

    def _wait_for_load(self, request: Request, load: Load) -> None:
        if request.num_loads == 0:
            request.num_resident_tokens = self.kv_cache.num_cached_tokens(request)
        request.num_loads += 1
        request.has_read_disk |= load.reads_disk
        self._release(request, RequestStatus.LOADING)
        self.loading[request] = load

    def _start(self, request: Request, hit: PrefixHit, plan: BatchPlan) -> None:
        [request.slot] = self.slots.allocate(1)
        request.status = RequestStatus.RUNNING
        request.num_computed_tokens = hit.num_tokens
        request.check_invariant()
        insort(self.running, request, key=attrgetter("priority"))
        self.policy.record_start(request)
        admission = Admission(
            slot=request.slot,
            sampling=request.sampling,
            token_ids=request.tokens,
            forced_tokens=request.forced_output[len(request.tokens) - request.prompt_length :],
            position=hit.num_tokens,
            snapshot=hit.snapshot,
            images=request.images,
            lora=request.lora,
            lora_index=self.loras.lock(request.lora),
        )
        plan.admitted.append(admission)

    def _record_first_admission(self, request: Request) -> None:
        request.queue_seconds = time.monotonic() - request.arrival_time
        request.cached_tokens = request.num_computed_tokens
        self.stats.num_prompt_tokens += request.prompt_length
        self.stats.num_prefix_hit_tokens += request.cached_tokens

        num_loaded = max(0, request.cached_tokens - request.num_resident_tokens)
        if request.has_read_disk:
            self.stats.num_disk_hit_tokens += num_loaded
        elif request.num_loads:
            self.stats.num_host_hit_tokens += num_loaded

    def _schedule_request(self, request: Request, plan: BatchPlan) -> bool:
        """Adds as many of a running request's tokens as fit. Returns whether waiting requests may follow."""
        start = request.num_computed_tokens
        if start < request.prompt_length:
            return self._schedule_prefill(request, plan)

        # It was preempted, and its output is recomputed as a decode row. Only the newest token needs logits.
        end = request.num_tokens if plan.outputs_left else request.num_tokens - 1
        end = min(end, start + plan.tokens_left, start + plan.decode_tokens_left)
        if end > start:
            plan.decode_tokens_left -= end - start
            self._add_chunk(request, end, plan)
        return True

    def _schedule_prefill(self, request: Request, plan: BatchPlan) -> bool:
        start = request.num_computed_tokens
        snapshot_positions = self.kv_cache.snapshot_positions(request)

        max_tokens = min(plan.tokens_left, self.policy.max_prefill_row)
        end = min(request.prompt_length, start + max_tokens, request.next_logits_position + plan.outputs_left)
        if snapshot_positions:
            end = min(end, snapshot_positions[0])
        if request.images and self.image_encoder:
            prepared = self.image_encoder.prepare_row(request, start, end, plan.tokens_left)
            plan.tokens_left -= prepared.cost
            end = prepared.end
        if end < request.prompt_length:
            end -= end % self.capacity.chunk_alignment
        if end <= start:
            return False

        # A prompt that stops only for its last state snapshot has too little left to hold up the next request.
        is_nearly_done = request.prompt_length - end < self.capacity.page_size + GENERATION_PROMPT_TOKENS
        stops_at_last_snapshot = snapshot_positions == [end]
        self._add_chunk(request, end, plan)
        return end == request.prompt_length or (stops_at_last_snapshot and is_nearly_done)

    def _add_chunk(self, request: Request, end: int, plan: BatchPlan) -> None:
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

        snapshot = self.kv_cache.cache_computed_tokens(request)
        if snapshot is not None:
            plan.snapshot_saves[snapshot] = request.slot

    def _make_room_for(self, request: Request, plan: BatchPlan) -> bool:
        """Gives a running request the pages for its next row. Returns False if it has no row in this step.

        Pages that only draft tokens had a use for are freed first, and then the last running request is preempted.
        """
        if request.num_drafts_in_flight and request.max_num_tokens == self.capacity.max_model_len:
            return False  # the row in flight may fill the context
        while not self.kv_cache.allocate(request, request.max_num_tokens):
            if self.kv_cache.free_draft_pages():
                continue
            if any(other.num_drafts_in_flight for other in self.running):
                plan.may_draft = False  # so that the next step can free those pages too
                return False
            self.preempt(self.running[-1])
            if request.status is not RequestStatus.RUNNING:
                return False
        return True

    def preempt(self, request: Request) -> None:
        self._release(request, RequestStatus.WAITING)
        self.waiting.prepend(request)
        self.stats.num_preemptions += 1

    def _extend_forced_rows(self, plan: BatchPlan) -> None:
        """Scores many tokens of a forced output in one decode row, with the budget and the pages that are left."""
        for chunk in plan.chunks:
            request = chunk.request
            if not request.forced_output or not chunk.is_sampling or chunk.start < request.prompt_length:
                continue
            count = min(plan.tokens_left, plan.outputs_left, plan.decode_tokens_left)
            count = min(count, request.max_length - request.num_tokens)
            if needs_bitmasks(request) or not self.kv_cache.allocate(request, chunk.end + count):
                continue

            chunk.end += count
            chunk.num_outputs += count
            plan.tokens_left -= count
            plan.outputs_left -= count
            plan.decode_tokens_left -= count
            request.num_computed_tokens += count
            request.next_logits_position += count

    def _schedule_drafts(self, plan: BatchPlan, speculator: Speculator) -> None:
        """Draft tokens take only the budget and the pages that are left, so they delay and preempt nobody."""
        token_budget = min(plan.tokens_left, plan.outputs_left, plan.decode_tokens_left)
        choice = speculator.choose(plan.chunks, token_budget, self._drafted)

        for request, source in choice.drafts.items():
            max_row_end = request.num_computed_tokens + request.num_drafts_in_flight + source.num_drafts
            if self.kv_cache.allocate(request, max_row_end):
                plan.drafts[request] = source

        for request in choice.drafting:
            # The draft model writes the cache at the token that this step samples, and at its own draft tokens.
            max_anchor = request.num_computed_tokens + request.num_drafts_in_flight + plan.num_drafts(request)
            if self.kv_cache.allocate(request, max_anchor + 1 + speculator.drafter.num_drafts):
                plan.drafting.append(request)

    def _apply_constraints(self, plan: BatchPlan) -> None:
        """Adds the bitmasks that depend on no token in flight, and cuts draft tokens at the first that they ban."""
        for chunk in plan.chunks:
            request = chunk.request
            if not chunk.is_sampling or not needs_bitmasks(request):
                continue
            if len(request.tokens) < chunk.end:
                plan.awaiting_bitmasks.append(request)
                continue

            source = plan.drafts.get(request)
            draft_ids = source.lookahead[1:] if source else []
            bitmasks = _bitmasks_or_error(request, draft_ids, plan.errors)
            plan.bitmasks[request] = bitmasks
            if source:
                plan.drafts[request] = source._replace(num_drafts=len(bitmasks) - 1)

    def _freeze(self, plan: BatchPlan) -> Batch:
        for request, source in plan.drafts.items():
            request.num_drafts_in_flight += source.num_drafts
        self._num_batches += 1
        return plan.freeze(self._num_batches, self.kv_cache.take_changed_page_tables())

    # After a step.

    def process_results(self, batch: Batch, results: StepResults) -> list[EngineOutput]:
        """Adds a step's tokens to their requests, finishes those that have ended, and returns their outputs."""
        draft_samples = dict(zip(batch.drafting, results.draft_samples, strict=True))
        has_failures = any(results.non_finite) or bool(batch.errors)
        outputs = []
        if results.routed_experts is not None:
            _record_routed_experts(batch, results.routed_experts)

        end = 0
        for request, row in batch.rows.items():
            start = end
            end += row.num_outputs
            if start == end or not _wants_results(request, batch):
                continue

            if has_failures and (request in batch.errors or any(results.non_finite[start:end])):
                output = self._process_failure(request, batch.errors.get(request))
            else:
                output = self._process_row(request, row, self._draft_ids(request, batch), results, start)
            if output is None:
                continue

            outputs.append(output)
            if request.routed_experts and output.token_ids:
                output.routed_experts = request.routed_experts.take(len(request.tokens) - 1)
            if self.speculator and output.token_ids and not request.forced_output:
                self.speculator.propose(request, output.token_ids, draft_samples.get(request))
            if output.finish_reason:
                self._end(request, RequestStatus.FINISHED)
        return outputs

    def _draft_ids(self, request: Request, batch: Batch) -> list[int]:
        """Returns the draft tokens that a request's launched row may accept."""
        source = batch.drafts.get(request)
        if source is None:
            return []
        assert self.speculator
        draft_ids = self.speculator.draft_ids(request, batch.rows[request], source)
        bitmasks = batch.bitmasks.get(request)
        return draft_ids[: len(bitmasks) - 1] if bitmasks else draft_ids

    def _process_row(
        self, request: Request, row: Row, drafts: Sequence[int], results: StepResults, start: int
    ) -> EngineOutput | None:
        """Takes a row's results, which begin at output `start` of the step. Returns None if it samples no token."""
        output = EngineOutput(request.request_id, [])
        if row.position < row.prompt_length:
            ends_prompt = row.position + row.length == row.prompt_length
            num_scored = row.num_outputs - 1 if ends_prompt else row.num_outputs
            request.prompt_logprobs += results.logprobs(start, num_scored, request.sampling.prompt_logprobs or 0)
            if not ends_prompt:
                return None
            start += num_scored
            output.prefill = PrefillReport(request.cached_tokens, request.queue_seconds or 0, request.prompt_logprobs)
            if results.embeddings is not None:
                output.embedding = results.embeddings[start].tobytes()
                output.finish_reason = "stop"
                return output
        elif request.forced_output:
            drafts = results.token_ids[start : start + row.num_outputs - 1]  # all of which are accepted

        # The token after a draft token counts only if the target has sampled that draft token too.
        self._append_token(request, results.token_ids[start], output)
        num_accepted = 0
        for draft in drafts:
            if output.finish_reason or draft != output.token_ids[-1]:
                break
            num_accepted += 1
            self._append_token(request, results.token_ids[start + num_accepted], output)
        if row.num_drafts:
            self._accept_drafts(request, row.num_drafts, num_accepted)

        if request.sampling.logprobs is not None:
            output.logprobs = results.logprobs(start, 1 + num_accepted, request.sampling.logprobs)
        self.stats.num_generated_tokens += 1 + num_accepted
        return output

    def _append_token(self, request: Request, token_id: int, output: EngineOutput) -> None:
        """Adds a token to a request and to its output, which gets a finish reason if the token is the last."""
        position = len(request.tokens)
        request.tokens.append(token_id)
        output.token_ids.append(token_id)
        if position % self.capacity.page_size == 0:
            self._hash_pages(request, limit=1)

        if token_id in request.stop_token_ids:
            output.finish_reason = "stop"
        elif position + 1 == request.max_length:
            output.finish_reason = "length"
        elif request.grammar:
            try:
                request.grammar.advance(token_id)
            except RequestError as error:
                output.finish_reason = "error"
                output.error = EngineError(ErrorCode.CONSTRAINT, str(error))

    def _accept_drafts(self, request: Request, num_drafts: int, num_accepted: int) -> None:
        request.num_drafts_in_flight -= num_drafts
        request.next_logits_position += num_accepted
        if request.slot != NO_SLOT:
            request.num_computed_tokens += num_accepted
            if len(request.tokens) == request.num_tokens:  # if not, its next row is launched, and needs no telling
                request.num_accepted = num_accepted

        self.stats.num_verifies += 1
        self.stats.num_draft_tokens += num_drafts
        for position in range(num_accepted):
            self.stats.num_accepted_by_position[position] += 1

    def _process_failure(self, request: Request, error: EngineError | None) -> EngineOutput | None:
        """Fails a request with its constraints' error. Without one, its row had non-finite logits.

        NaN spreads to earlier tokens of a row, since masked attention multiplies it by zero. So the cause may be a
        rejected draft token, or another request that wrote a shared page, and neither may change an output. The request
        is therefore recomputed in isolation, and fails only if its logits are non-finite again.
        """
        if error is None and request.forced_output and needs_bitmasks(request):
            error = BANNED_FORCED_TOKEN  # its logit is -inf
        if error is None:
            if not request.is_isolated:
                self._isolate(request)
                return None
            log.error("A request has failed: %s", NON_FINITE.message)
            self.stats.num_non_finite_requests += 1
            error = NON_FINITE
        return EngineOutput(request.request_id, [], finish_reason="error", error=error)

    def _isolate(self, request: Request) -> None:
        """Has a request recomputed in pages of its own, from the last output that the host has taken."""
        self._release(request, RequestStatus.WAITING)
        self.kv_cache.discard_prefix(request)
        request.is_isolated = True
        request.first_valid_batch = self._num_batches + 1
        request.num_drafts_in_flight = 0

        has_output = len(request.tokens) > request.prompt_length
        if has_output or request.sampling.prompt_logprobs is None:
            request.next_logits_position = len(request.tokens) - 1
        else:
            request.next_logits_position = len(request.prompt_logprobs)
        self.waiting.prepend(request)

    # At any time.

    def _end(self, request: Request, status: RequestStatus) -> None:
        self._release(request, status)
        del self.requests[request.request_id]
        self.idle_prefill.add(request)
        if self.speculator:
            self.speculator.forget(request)

    def _release(self, request: Request, status: RequestStatus) -> None:
        """Takes a request out of its queue, frees its slot and pages, and gives it a new status.

        A step in flight may still write to them, but it does so before any step of their next owner.
        """
        request.check_invariant()
        if request.status is RequestStatus.RUNNING:
            self.running.remove(request)
            self.policy.record_release(request)
            self.slots.free([request.slot])
            self.loras.unlock(request.lora)
            self.kv_cache.free(request)
        elif request.status is RequestStatus.WAITING:
            self.waiting.remove(request)
        elif request.status is RequestStatus.LOADING:
            del self.loading[request]

        request.status = status
        request.slot = NO_SLOT
        request.num_computed_tokens = 0
        request.num_accepted = 0

    def _num_unhashed_pages(self, request: Request) -> int:
        """Counts the full pages that have no key yet. The page of a request's newest token never has one."""
        if not self.capacity.prefix_caching:
            return 0
        return request.num_full_pages(self.capacity.page_size) - len(request.page_keys)

    def _hash_pages(self, request: Request, *, limit: int) -> int:
        """Gives keys to at most `limit` more pages, and returns their number."""
        num_pages = min(self._num_unhashed_pages(request), limit)
        if num_pages == 0:
            return 0

        page_size = self.capacity.page_size
        if request.page_keys:
            parent = request.page_keys[-1]
        else:
            parent = root_key(request.cache_salt, request.lora_digest, self._weights_id)
        start = len(request.page_keys) * page_size
        token_ids = request.tokens[start : start + num_pages * page_size]
        images = {image.start - start: image.digest for image in request.images}
        request.page_keys += page_keys(parent, token_ids, page_size, images)
        return num_pages


def _wants_results(request: Request, batch: Batch) -> bool:
    """Returns False if the request has ended or begun again since the batch was scheduled."""
    return request.status not in DONE and batch.number >= request.first_valid_batch


def _record_routed_experts(batch: Batch, experts: NDArray[np.int32]) -> None:
    """Gives requests their rows of a step's [layers, tokens, top_k], before they get the step's tokens."""
    end = 0
    for request, row in batch.rows.items():
        start = end
        end += row.length
        if request.routed_experts and _wants_results(request, batch):
            has_moved = row.num_accepted == UNKNOWN_ACCEPTED  # on the device, to the newest token
            position = len(request.tokens) - 1 if has_moved else row.position
            request.routed_experts.record(position, experts[:, start:end].swapaxes(0, 1))


def _bitmasks_or_error(
    request: Request, draft_ids: Sequence[int], errors: dict[Request, EngineError]
) -> list[TokenBitmask]:
    """If the constraints fail, it adds to `errors`. The row still runs, since its pages are in the prefix cache."""
    try:
        return token_bitmasks(request, draft_ids)
    except RequestError as error:
        errors[request] = EngineError(ErrorCode.CONSTRAINT, str(error))
        return [None]
