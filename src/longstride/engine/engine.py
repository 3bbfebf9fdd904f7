"""Token ids in, token ids out."""

import logging
import platform
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.engine.admission import Defaults, new_request
from longstride.engine.batch import Batch
from longstride.engine.idle_prefill import IdlePrefill
from longstride.engine.model_runner import Results
from longstride.engine.request import FinishReason, Request, TokenLogprobs, Update
from longstride.engine.scheduler import Scheduler
from longstride.engine.speculator import Speculator
from longstride.engine.stats import Stats
from longstride.engine.token_limits import BadWords
from longstride.errors import GenerationError, RequestError
from longstride.kernels.layout import Row
from longstride.parallel.launch import find_place
from longstride.speculation.policy.cost_model import CostModel
from longstride.speculation.policy.policy import SpeculationPolicy
from longstride.startup.build import Backend, new_ranks, start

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
    """One thread drives it. Only `new_request` and `stats` may be called from others.

    An exception that leaves a method finishes every open request with a `failure` and no update, and empties the
    prefix cache. The engine is then as new, unless it has several ranks and was in a step: those all stop.
    """

    def __init__(
        self,
        source: ModelSource,
        options: EngineOptions,
        extra_stop_tokens: Iterable[int] = (),
        backend: Backend | None = None,
    ) -> None:
        config = ModelConfig.read(source)
        self._defaults = Defaults(
            config.values, source.json("generation_config.json"), extra_stop_tokens, options.random_seed
        )
        self.ranks = new_ranks(options, find_place(options.tp_size))
        self._stop_ranks = weakref.finalize(self, self.ranks.close)
        try:
            with self.ranks.working(stepping=False):
                started = start(source, config, options, backend, self.ranks)
        except BaseException:
            self._stop_ranks()
            raise
        self.model, drafter, self.weight_bytes, self.capacity, self.runner = started
        self.options = options
        self.context_length = self.capacity.max_model_len
        self.vocab_size = self.model.vocab_size
        self.scheduler = Scheduler(self.capacity)
        self._afterwork = IdlePrefill(self.scheduler)
        self.speculator: Speculator | None = None
        if drafter:
            machine = (platform.node(), self.runner.kernels.name, self.runner.kernels.dtype, options.enforce_eager)
            drafting = (drafter.algorithm, drafter.num_drafts, str(options.speculative_draft_model_path))
            layout = (self.capacity.tiers, options.tp_size, options.dcp_size, options.dcp_comm_backend)
            costs = CostModel(repr((machine, config.values, options.quantization, drafting, layout)))
            self.speculator = Speculator(
                drafter, SpeculationPolicy(costs, options.speculative_verify == "adaptive"), self.scheduler
            )
        self._in_flight: deque[_Flight] = deque()
        self._landed = 0.0
        self._open: dict[Request, None] = {}  # submitted and not finished
        self._inconsistent = False

    def new_request(self, prompt: Sequence[int], params: SamplingParams, bad_words: BadWords | None = None) -> Request:
        return new_request(prompt, params, self._defaults, self.context_length, self.vocab_size, bad_words)

    @_resets_on_error
    def submit(self, request: Request) -> None:
        self._open[request] = None
        self.scheduler.waiting.append(request)

    @_resets_on_error
    def abort(self, request: Request) -> None:
        self._finish(request)

    @_resets_on_error
    def abort_all(self) -> None:
        for request in list(self._open):
            self._finish(request)

    def _finish(self, request: Request) -> None:
        """Frees its slot and pages at once. A step in flight may still write to them, but before any next owner's."""
        if not request.finished:
            self.scheduler.remove(request)
            request.finished = True
            self._afterwork.add(request)
            if self.speculator:
                self.speculator.forget(request)
            self._open.pop(request, None)

    def _reset(self) -> None:
        """Drops all that an interrupted call may have left half done, such as cached pages that no step has written."""
        for request in self._open:
            request.failure = request.failure or GenerationError(INTERRUPTED)
            request.finished = True
        self._open.clear()
        self._in_flight.clear()  # the device ends these steps before any later one
        self._afterwork.jobs.clear()
        self.scheduler.reset()
        self.runner.reset()
        if self.speculator:
            self.speculator.reset()
        self._inconsistent = False

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self._in_flight)

    @_resets_on_error
    def step(self) -> list[Update]:
        """Launches a step, and returns the tokens of the oldest one in flight if no more may be launched.

        If a GPU had to wait for those tokens, the next step is launched before they are returned.
        """
        with self.ranks.working():
            return self._step()

    def _step(self) -> list[Update]:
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
    def tidy(self) -> bool:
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
            running=sum(not request.finished for request in list(scheduler.running)),
            waiting=len(scheduler.waiting),
            used_tokens=(tree.size - tree.available) * page,
            cached_tokens=len(tree.idle) * page,
            cached_states=len(tree.saved),
            accepted=scheduler.stats.accepted.copy(),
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
        self._stop_ranks()
        if self.speculator:
            self.speculator.policy.costs.save()
        self.speculator = None
        vars(self).pop("model", None)
        vars(self).pop("runner", None)

    def _collect(self, flight: _Flight) -> list[Update]:
        batch = flight.batch
        results = flight.results()
        drafted = dict(zip(batch.drafted, results.drafts, strict=True))
        speculator, end, wanted = self.speculator, 0, False
        any_non_finite = any(results.non_finite)
        updates: list[Update] = []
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
                updates.append(Update(request, -1, None, "error"))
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
            request.failure = GenerationError(NON_FINITE)
            self.scheduler.stats.non_finite_requests += 1
            return
        self.scheduler.isolate(request)
        for flight in self._in_flight:
            flight.batch.discarded.append(request)

    def _settle(self, request: Request, row: Row, results: Results, at: int, updates: list[Update]) -> bool:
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
        while True:
            token = results.tokens[at + accepted]
            reason = self._append(request, token)
            logprobs = None if count is None else self._logprobs(samples[at + accepted], count)
            updates.append(Update(request, token, logprobs, reason))
            if accepted == drafts or reason or request.failure or token != guesses[accepted]:
                break
            accepted += 1
        self.scheduler.stats.generated_tokens += 1 + accepted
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
                request.failure = error.with_traceback(None)
        return None

    def _logprobs(self, record: np.void, count: int) -> TokenLogprobs:
        count = min(count, self.vocab_size)
        top = zip(record["top_tokens"][:count].tolist(), record["top_logprobs"][:count].tolist(), strict=True)
        return TokenLogprobs(int(record["token"]), float(record["logprob"]), tuple(top))
