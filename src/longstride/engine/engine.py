"""Token ids in, token ids out."""

import platform
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longstride.checkpoint.config import Config
from longstride.checkpoint.source import Source
from longstride.engine.admission import Defaults, new_request
from longstride.engine.afterwork import Afterwork
from longstride.engine.batch import Batch
from longstride.engine.options import EngineOptions
from longstride.engine.params import SamplingParams
from longstride.engine.request import FinishReason, Request, TokenLogprobs, Update
from longstride.engine.runner import Results
from longstride.engine.scheduler import Scheduler
from longstride.engine.speculator import Speculator
from longstride.engine.startup import Backend, new_ranks, start
from longstride.engine.stats import Stats
from longstride.engine.token_limits import BadWords
from longstride.errors import RequestError
from longstride.kernels.layout import Row
from longstride.parallel.launch import find_place
from longstride.speculation.budget import Budget
from longstride.speculation.costs import Costs


class _Flight(NamedTuple):
    batch: Batch
    began: float
    results: Callable[[], Results]


class Engine:
    """One thread drives it. Only `new_request` and `stats` may be called from others."""

    def __init__(
        self,
        source: Source,
        options: EngineOptions,
        extra_stop_tokens: Iterable[int] = (),
        backend: Backend | None = None,
    ) -> None:
        config = Config.read(source)
        self._defaults = Defaults(config.values, source.json("generation_config.json"), extra_stop_tokens)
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
        self.context_length = self.capacity.context
        self.vocabulary_size = self.model.vocabulary_size
        self.scheduler = Scheduler(self.capacity)
        self._afterwork = Afterwork(self.scheduler)
        self.speculator: Speculator | None = None
        if drafter:
            machine = (platform.node(), self.runner.kernels.name, self.runner.kernels.dtype, options.enforce_eager)
            drafting = (drafter.algorithm, drafter.drafts, str(options.speculative_draft_model_path))
            layout = (self.capacity.tiers, options.tp_size, options.dcp_size, options.dcp_comm_backend)
            costs = Costs(repr((machine, config.values, options.quantization, drafting, layout)))
            self.speculator = Speculator(
                drafter, Budget(costs, options.speculative_verify == "adaptive"), self.scheduler
            )
        self._in_flight: deque[_Flight] = deque()
        self._landed = 0.0

    def new_request(self, prompt: Sequence[int], params: SamplingParams, bad_words: BadWords | None = None) -> Request:
        return new_request(prompt, params, self._defaults, self.context_length, self.vocabulary_size, bad_words)

    def submit(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def abort(self, request: Request) -> None:
        """Frees its slot and pages at once. A step in flight may still write to them, but before any next owner's."""
        if not request.finished:
            self.scheduler.remove(request)
            request.finished = True
            self._afterwork.add(request)
            if self.speculator:
                self.speculator.forget(request)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self._in_flight)

    def step(self) -> list[Update]:
        """Launches a step, and returns the tokens of the oldest one in flight if no more may be launched.

        If a GPU had to wait for those tokens, the next step is launched before they are returned.
        """
        with self.ranks.working():
            return self._step()

    def _step(self) -> list[Update]:
        flights, most = self._in_flight, self.runner.kernels.steps_in_flight
        if not (flights and flights[-1].batch.awaited) and self._launch() and len(flights) < most:
            return []
        if not flights:
            return []
        updates = self._collect(flight := flights.popleft())
        if flight.batch.awaited and most > 1:
            self._launch()  # the device is idle, and need not stay so while the caller reads the tokens
        if self.speculator:
            self.speculator.review()
        return updates

    def _launch(self) -> bool:
        began, batch = time.perf_counter(), self.scheduler.schedule()
        if self.speculator:
            self.speculator.extend(batch)
        self.runner.steerer.stage(batch, self._chain)
        if results := self.runner.launch(batch):
            self._in_flight.append(_Flight(batch, began, results))
        return results is not None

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
            self.speculator.budget.costs.save()
        self.speculator = None
        vars(self).pop("model", None)
        vars(self).pop("runner", None)

    def _collect(self, flight: _Flight) -> list[Update]:
        batch, (samples, chosen, drafts) = flight.batch, flight.results()
        drafted = dict(zip(batch.drafted, drafts, strict=True))
        speculator, end, wanted = self.speculator, 0, False
        updates: list[Update] = []
        for request, row in batch.rows.items():
            start, end = end, end + row.outputs
            if request.finished:
                continue  # it stopped or was aborted while this step was in flight
            seen, wanted = len(request.tokens), True
            ended = not request.failure and self._settle(request, row, samples, chosen, start, updates)
            if speculator and len(request.tokens) > seen:
                speculator.advance(request, request.tokens[seen:], drafted.get(request))
            if request.failure:
                updates.append(Update(request, -1, None, "error"))
            if ended or request.failure:
                self.abort(request)
        if speculator:
            now = time.perf_counter()
            if wanted:  # otherwise the caller may have left it in flight for any time
                speculator.cycles.append((batch, now - max(flight.began, self._landed), flight.began < self._landed))
            self._landed = now
        return updates

    def _settle(
        self, request: Request, row: Row, samples: NDArray[np.void], chosen: list[int], at: int, updates: list[Update]
    ) -> bool:
        """Adds a row's tokens, whose samples start `at`, until one is not its draft. True if one ends the answer."""
        _, position, length, prompt_length, outputs, drafts, _ = row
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
            token = chosen[at + accepted]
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
                request.failure = str(error)
        return None

    def _logprobs(self, record: np.void, count: int) -> TokenLogprobs:
        count = min(count, self.vocabulary_size)
        top = zip(record["top_tokens"][:count].tolist(), record["top_logprobs"][:count].tolist(), strict=True)
        return TokenLogprobs(int(record["token"]), float(record["logprob"]), tuple(top))
