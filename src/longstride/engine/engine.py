"""Token ids in, token ids out."""

import logging
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
from msgspec.structs import replace

from longstride.config.options import EngineOptions
from longstride.engine.batch import Batch
from longstride.engine.constraint_queue import ConstraintQueue
from longstride.engine.idle_prefill import IdlePrefill
from longstride.engine.model_runner import ModelRunner, Results
from longstride.engine.protocol import (
    ConstraintFactory,
    Constraints,
    EngineError,
    EngineInfo,
    EngineOutput,
    EngineRequest,
    ErrorCode,
    FinishReason,
    PrefillReport,
    Stats,
    TokenLogprobs,
)
from longstride.engine.request import Request, new_request
from longstride.engine.scheduler import Scheduler
from longstride.engine.speculator import Speculator
from longstride.errors import RequestError
from longstride.kernels.layout import Row
from longstride.models.decoder import Decoder
from longstride.parallel.ranks import Ranks
from longstride.speculation.drafters.base import Drafter
from longstride.speculation.policy.policy import SpeculationPolicy

log = logging.getLogger("longstride")

NON_FINITE = (
    "the model computed logits that are NaN or infinite; "
    "use --dtype bfloat16 if it runs in float16, or else another checkpoint"
)
INTERRUPTED = "an exception interrupted the engine; send the request again"

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _resets_on_error(method: Callable[Concatenate["Engine", _P], _T]) -> Callable[Concatenate["Engine", _P], _T]:
    """Marks a method that changes the engine. If any exception leaves it, `Engine._reset` follows.

    A signal handler can raise between any two bytecodes, so nothing tries to undo half of the bookkeeping. The flag
    stays set until a reset has ended, so one that is itself interrupted is repeated by the next call.
    """

    @wraps(method)
    def guarded(engine: "Engine", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        if engine._inconsistent:
            engine._reset()
        try:
            engine._inconsistent = True
            result = method(engine, *args, **kwargs)
            engine._inconsistent = False
            return result
        except BaseException:
            engine._inconsistent = True
            engine._reset()
            raise

    return guarded


class _Flight(NamedTuple):
    batch: Batch
    began: float
    results: Callable[[], Results]


class Engine:
    """One thread drives it. Only `stats` may be called from others.

    An exception that leaves a method fails every open request, as the next step reports, and empties the prefix cache.
    The engine is then as new, unless it has several ranks and was in a step: those all stop.
    """

    def __init__(
        self,
        *,
        info: EngineInfo,
        options: EngineOptions,
        model: Decoder,
        weight_bytes: int,
        runner: ModelRunner,
        ranks: Ranks,
        drafter: Drafter | None,
        policy: SpeculationPolicy | None,
        constraint_factory: ConstraintFactory | None,
    ) -> None:
        self.info = info
        self.options = options
        self.model = model
        self.weight_bytes = weight_bytes
        self.runner = runner
        self.ranks = ranks
        self._stop_ranks = weakref.finalize(self, ranks.close)
        self.capacity = runner.capacity
        self.context_length = info.max_model_len
        self.vocab_size = info.vocab_size
        self.scheduler = Scheduler(self.capacity, info.max_drafts)
        self._afterwork = IdlePrefill(self.scheduler)
        self.speculator = Speculator(drafter, policy, self.scheduler) if drafter and policy else None
        self._constraint_queue = ConstraintQueue(constraint_factory)
        self._in_flight: deque[_Flight] = deque()
        self._landed = 0.0
        self._open: set[int] = set()
        self._errors: dict[int, EngineError] = {}
        self._inconsistent = False

    @_resets_on_error
    def add(self, message: EngineRequest, constraints: Constraints | None = None) -> None:
        """Queues a request. A caller in this process may bring its constraints, if it has built them already."""
        self._open.add(message.request_id)
        if constraints is None and (message.grammar or message.token_limits):
            self._constraint_queue.add(message, time.monotonic())
        else:
            self._enqueue(new_request(message, constraints or Constraints(), time.monotonic()))

    def _enqueue(self, request: Request) -> None:
        self.scheduler.requests[request.request_id] = request
        self.scheduler.waiting.append(request)

    @_resets_on_error
    def abort(self, request_id: int) -> None:
        self._abort(request_id)

    @_resets_on_error
    def abort_all(self) -> None:
        for request_id in sorted(self._open):
            self._abort(request_id)

    def _abort(self, request_id: int) -> None:
        self._constraint_queue.remove(request_id)
        if request_id in self.scheduler.requests:
            self._finish(self.scheduler.requests[request_id])
        self._errors.pop(request_id, None)
        self._open.discard(request_id)

    def _finish(self, request: Request) -> None:
        """Frees its slot and pages at once. A step in flight may still write to them, but before any next owner's."""
        if not request.finished:
            self.scheduler.remove(request)
            request.finished = True
            self._afterwork.add(request)
            if self.speculator:
                self.speculator.forget(request)
            del self.scheduler.requests[request.request_id]

    def _reset(self) -> None:
        """Drops all that an interrupted call may have left half done, such as cached pages that no step has written."""
        self._errors = dict.fromkeys(self._open, EngineError(ErrorCode.INTERRUPTED, INTERRUPTED))
        self._constraint_queue.clear()
        self._in_flight.clear()  # the device ends these steps before any later one
        self._afterwork.jobs.clear()
        self.scheduler.reset()
        self.runner.reset()
        if self.speculator:
            self.speculator.reset()
        self._inconsistent = False

    @property
    def busy(self) -> bool:
        return bool(self._open or self._in_flight)

    @_resets_on_error
    def step(self) -> list[EngineOutput]:
        """Launches a step, and returns the tokens of the oldest one in flight if no more may be launched.

        If a GPU had to wait for those tokens, the next step is launched before they are returned.
        """
        if self._constraint_queue:
            self._take_built_requests()
        with self.ranks.working():
            outputs = self._step()
        while self._errors:
            request_id, error = self._errors.popitem()
            outputs.append(EngineOutput(request_id, [], finish_reason="error", error=error))
        self._open.difference_update([output.request_id for output in outputs if output.finish_reason])
        return outputs

    def _take_built_requests(self) -> None:
        if not self.scheduler.requests and not self._in_flight:
            self._constraint_queue.wait()
        for message, arrival_time, constraints in self._constraint_queue.pop_done():
            try:
                self._enqueue(new_request(message, constraints.result(), arrival_time))
            except RequestError as error:
                self._errors[message.request_id] = EngineError(ErrorCode.CONSTRAINT, str(error))

    def _step(self) -> list[EngineOutput]:
        flights, most = self._in_flight, self.runner.kernels.max_batches_in_flight
        if not (flights and flights[-1].batch.awaited) and self._launch() and len(flights) < most:
            return []
        if not flights:
            return []
        updates = self._collect(flight := flights.popleft())
        if flight.batch.awaited and most > 1:
            self._launch()  # the device is idle, and need not stay so while the caller reads the tokens
        if self.speculator:
            self.speculator.policy.update()
        return updates

    def _launch(self) -> bool:
        began, batch = time.perf_counter(), self.scheduler.schedule()
        if self.speculator:
            self.speculator.extend(batch)
        self.runner.steerer.stage(batch, self._chain)
        if results := self.runner.launch(batch):
            self._in_flight.append(_Flight(batch, began, results))
        return results is not None

    @_resets_on_error
    def run_idle_step(self) -> bool:
        """Spends one short step on bringing finished answers into the prefix cache. False if there is none to take."""
        batch = None if self.busy else self._afterwork.schedule()
        with self.ranks.working():
            if batch and (results := self.runner.launch(batch)):
                results()
                self.scheduler.remove(*batch.rows)
        return batch is not None

    def stats(self) -> Stats:
        scheduler, tree, page = self.scheduler, self.scheduler.pages, self.capacity.page_size
        return replace(
            scheduler.stats,
            num_running=sum(not request.finished for request in list(scheduler.running)),
            num_waiting=len(scheduler.waiting) + len(self._constraint_queue),
            num_free_slots=scheduler.slots.available,
            num_used_tokens=(tree.size - tree.available) * page,
            num_evictable_tokens=len(tree.idle) * page,
            num_snapshots=len(tree.saved),
            num_accepted_by_position=scheduler.stats.num_accepted_by_position.copy(),
            num_spec_rounds=self.speculator.rounds if self.speculator else 0,
            num_spec_tokens=self.speculator.tokens if self.speculator else 0,
        )

    @_resets_on_error
    def flush_cache(self) -> None:
        """Forgets every cached prefix. Running requests are not disturbed."""
        self._afterwork.jobs.clear()
        self.scheduler.pages.clear()

    def close(self) -> None:
        """Gives back the weights and caches."""
        while self._in_flight and not self.ranks.failure:
            self._in_flight.popleft().results()
        self._constraint_queue.clear()
        self._stop_ranks()
        if self.speculator:
            self.speculator.policy.costs.save()
        self.speculator = None
        vars(self).pop("model", None)
        vars(self).pop("runner", None)

    def _collect(self, flight: _Flight) -> list[EngineOutput]:
        batch = flight.batch
        results = flight.results()
        drafted = dict(zip(batch.drafted, results.drafts, strict=True))
        speculator, end, wanted = self.speculator, 0, False
        any_non_finite = any(results.non_finite)
        updates: list[EngineOutput] = []
        for request, row in batch.rows.items():
            start, end = end, end + row.num_outputs
            if request.finished or request in batch.discarded:
                continue  # it stopped, was aborted or began again while this step was in flight
            if any_non_finite and not request.failure and any(results.non_finite[start:end]):
                self._reject_row(request)
                if not request.failure:
                    continue
            seen, wanted = len(request.tokens), True
            ended = not request.failure and self._settle(request, row, results, start, updates)
            if speculator and len(request.tokens) > seen:
                speculator.advance(request, request.tokens[seen:], drafted.get(request))
            if request.failure:
                if not updates or updates[-1].request_id != request.request_id:
                    updates.append(EngineOutput(request.request_id, []))
                updates[-1].finish_reason = "error"
                updates[-1].error = request.failure
            if ended or request.failure:
                self._finish(request)
        if speculator:
            now = time.perf_counter()
            if wanted:  # otherwise the caller may have left it in flight for any time
                speculator.time(batch, now - max(flight.began, self._landed), flight.began < self._landed)
            self._landed = now
        return updates

    def _reject_row(self, request: Request) -> None:
        """Handles a row with non-finite logits: the request is recomputed in isolation, and fails if they come again.

        NaN spreads to earlier tokens of a row, since masked attention multiplies it by zero. So the cause may be a
        wrong draft, or another request that wrote a shared page, and neither may change an output.
        """
        if request.isolated:
            log.error("A request has failed: %s", NON_FINITE)
            request.failure = EngineError(ErrorCode.NON_FINITE_LOGITS, NON_FINITE)
            self.scheduler.stats.num_non_finite_requests += 1
            return
        self.scheduler.isolate(request)
        for flight in self._in_flight:
            flight.batch.discarded.append(request)

    def _settle(self, request: Request, row: Row, results: Results, at: int, updates: list[EngineOutput]) -> bool:
        """Adds a row's tokens, whose samples start `at`, until one is not its draft. True if one ends the answer."""
        _, position, length, prompt_length, outputs, drafts, _ = row
        samples = results.samples
        end = at + outputs
        if position < prompt_length:
            while at < end - (position + length == prompt_length):
                request.prompt_logprobs.append(self._logprobs(samples[at], request.params.prompt_logprobs or 0))
                at += 1
        if at == end:
            return False
        guesses = self._chain(request) if drafts else ()
        count, accepted = request.params.logprobs, 0
        output = EngineOutput(request.request_id, [], None if count is None else [])
        if len(request.tokens) == prompt_length:
            output.prefill = PrefillReport(request.cached_tokens, request.queue_seconds, request.prompt_logprobs)
        updates.append(output)
        while True:
            token = results.tokens[at + accepted]
            reason = self._append(request, token)
            output.token_ids.append(token)
            output.finish_reason = reason
            if output.logprobs is not None:
                output.logprobs.append(self._logprobs(samples[at + accepted], count or 0))
            if accepted == drafts or reason or request.failure or token != guesses[accepted]:
                break
            accepted += 1
        self.scheduler.stats.num_generated_tokens += 1 + accepted
        if drafts:
            self.scheduler.accept(request, drafts, accepted)
        return reason is not None

    def _chain(self, request: Request) -> list[int]:
        assert self.speculator
        return self.speculator.chain(request)

    def _append(self, request: Request, token: int) -> FinishReason | None:
        request.tokens.append(token)
        if token in request.stop_tokens:
            return "stop"
        if len(request.tokens) == request.max_length:
            return "length"
        if request.guide:
            try:
                request.guide.advance(token)
            except RequestError as error:
                request.failure = EngineError(ErrorCode.CONSTRAINT, str(error))
        return None

    def _logprobs(self, record: np.void, count: int) -> TokenLogprobs:
        count = min(count, self.vocab_size)
        top = zip(record["top_tokens"][:count].tolist(), record["top_logprobs"][:count].tolist(), strict=True)
        return TokenLogprobs(int(record["token"]), float(record["logprob"]), tuple(top))
