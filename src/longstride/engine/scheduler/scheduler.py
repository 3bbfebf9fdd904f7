"""The order in which a step is filled."""

from longstride.engine.batch import Batch, BatchPlan
from longstride.engine.protocol import EngineOutput
from longstride.engine.request import RequestStatus
from longstride.engine.scheduler import admission, constraints, outputs, rows
from longstride.engine.scheduler.policy import Prefill
from longstride.engine.scheduler.state import SchedulerState
from longstride.engine.step_results import StepResults


class Scheduler(SchedulerState):
    """Fills each step in the order that its `SchedulingPolicy` gives.

    Decodes come first, so a prefill never keeps one out of a step. When pages run out, the youngest of the least urgent
    requests is preempted, and later starts again from what the prefix cache still has.
    """

    def schedule(self) -> Batch:
        """Returns the next batch, and counts its tokens as computed. The caller must launch it."""
        if self.image_encoder:
            self.image_encoder.begin_step()
        self._release_finishing()
        if self.loading:
            admission.requeue_loaded(self)

        plan = BatchPlan(self.capacity.max_batch_tokens, self.capacity.max_batch_outputs)
        admission.choose_who_runs(self, plan)
        prefills = rows.add_decodes(self, plan)
        others_may_follow = not prefills or self._schedule_prefills(prefills, plan)
        if others_may_follow:
            self._schedule_waiting(plan)

        rows.extend_forced_rows(self, plan)
        if self.speculator and plan.may_draft:
            rows.add_drafts(self, plan, self.speculator)
        self.drafted = frozenset(plan.drafting)
        constraints.add_bitmasks(plan)
        return self._freeze(plan)

    def add_late_bitmasks(self, batch: Batch) -> Batch:
        """Returns a launched batch with all that it needs to sample. Call it once the batch before is processed."""
        return constraints.add_late_bitmasks(self, batch) if batch.awaiting_bitmasks else batch

    def process_results(self, batch: Batch, results: StepResults) -> list[EngineOutput]:
        """Adds a step's tokens to their requests, finishes those that have ended, and returns their outputs."""
        return outputs.process_results(self, batch, results)

    def schedule_idle_prefill(self) -> Batch | None:
        """Returns a batch with a chunk of a finished output, if one is due. Nothing else may be running."""
        chunk = self.idle_prefill.next_chunk(self.kv_cache, self.image_encoder)
        if chunk is None:
            return None

        # Its request runs for this one batch, so between two it holds nothing that a real request could need.
        request = chunk.request
        plan = BatchPlan(self.capacity.max_batch_tokens, max_outputs=0)
        hit = self.kv_cache.lock_prefix(request)
        assert hit
        self.start(request, hit, plan)
        self.kv_cache.allocate(request, request.num_tokens)
        self.kv_cache.move_snapshot(request, chunk.previous_end, chunk.end)
        rows.add_chunk(self, request, chunk.end, plan)

        batch = self._freeze(plan)
        self.release(request, RequestStatus.WAITING)
        return batch

    def _release_finishing(self) -> None:
        """A request whose last step is launched needs its slot no longer, since later steps run after that one."""
        finishing = [request for request in self.running if request.next_logits_position + 1 == request.max_length]
        for request in finishing:
            self.release(request, RequestStatus.FINISHING)

    def _schedule_prefills(self, running: list[Prefill], plan: BatchPlan) -> bool:
        """Adds the running prefills, and the waiting requests that pass them. Returns whether others may follow."""
        passing = admission.find_passing(self, running, plan)

        others_may_follow = True
        for request, _ in self.policy.order_prefills(running, passing):
            if request.status is RequestStatus.WAITING and others_may_follow:
                admission.admit(self, request, plan)
            if request.status is RequestStatus.RUNNING:
                others_may_follow &= rows.add_next_tokens(self, request, plan)
        return others_may_follow

    def _schedule_waiting(self, plan: BatchPlan) -> None:
        while self.waiting and admission.can_start_another(self, plan) and plan.tokens_left:
            request = self.policy.next_waiting(self.waiting)
            if admission.prepare_waiting(self, request, plan):
                admission.admit(self, request, plan)
            if request.status is RequestStatus.WAITING:
                return
            if request.status is RequestStatus.LOADING:
                continue

            others_may_follow = rows.add_next_tokens(self, request, plan)
            if not others_may_follow:
                return

    def _freeze(self, plan: BatchPlan) -> Batch:
        for request, source in plan.drafts.items():
            request.num_drafts_in_flight += source.num_drafts
        self.num_batches += 1
        return plan.freeze(self.num_batches, self.kv_cache.take_changed_page_tables())
