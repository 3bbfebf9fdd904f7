"""Token ids in, token ids out."""

from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

from longstride.checkpoint.config import Config
from longstride.checkpoint.source import Source
from longstride.engine.admission import Defaults, new_request
from longstride.engine.options import EngineOptions
from longstride.engine.params import SamplingParams
from longstride.engine.request import FinishReason, Request, TokenLogprobs, Update
from longstride.engine.runner import Samples
from longstride.engine.scheduler import Batch, Scheduler
from longstride.engine.startup import Backend, start
from longstride.kernels.sampling import SAMPLE


class Engine:
    """One thread drives it. Only `new_request` may be called from others."""

    def __init__(
        self,
        source: Source,
        options: EngineOptions,
        extra_stop_tokens: Iterable[int] = (),
        backend: Backend | None = None,
    ) -> None:
        config = Config.read(source)
        self._defaults = Defaults(config.values, source.json("generation_config.json"), extra_stop_tokens)
        self.model, self.weight_bytes, self.capacity, self.runner = start(source, config, options, backend)
        self.context_length = self.capacity.context
        self.vocabulary_size = self.model.vocabulary_size
        self.scheduler = Scheduler(self.capacity)
        self._in_flight: deque[tuple[Batch, Samples]] = deque()

    def new_request(self, prompt: Sequence[int], params: SamplingParams) -> Request:
        return new_request(prompt, params, self._defaults, self.context_length, self.vocabulary_size)

    def submit(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def abort(self, request: Request) -> None:
        """Frees its slot and pages at once. A step in flight may still write to them, but before any next owner's."""
        if not request.finished:
            self.scheduler.remove(request)
            request.finished = True

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self._in_flight)

    def step(self) -> list[Update]:
        """Launches a step, and returns the tokens of the oldest one in flight if no more may be launched."""
        batch = self.scheduler.schedule()
        if samples := self.runner.launch(batch):
            self._in_flight.append((batch, samples))
            if len(self._in_flight) < self.runner.kernels.steps_in_flight:
                return []
        return self._collect(*self._in_flight.popleft()) if self._in_flight else []

    def close(self) -> None:
        """Gives back the weights and caches."""
        while self._in_flight:
            self._in_flight.popleft()[1]()
        vars(self).pop("model", None)
        vars(self).pop("runner", None)

    def _collect(self, batch: Batch, samples: Samples) -> list[Update]:
        records = iter(samples().view(SAMPLE)[:, 0])
        updates = []
        for request, row in batch.rows.items():
            end = row.position + row.length
            for position, record in zip(range(end - row.outputs + 1, end + 1), records, strict=False):
                if request.finished:
                    continue  # it stopped or was aborted while this step was in flight
                if position >= request.prompt_length:
                    updates.append(self._append(request, record))
                else:
                    request.prompt_logprobs.append(self._logprobs(record, request.params.prompt_logprobs or 0))
        return updates

    def _append(self, request: Request, record: np.void) -> Update:
        token = int(record["token"])
        request.tokens.append(token)
        reason: FinishReason | None = None
        if token in request.stop_tokens:
            reason = "stop"
        elif len(request.tokens) == request.max_length:
            reason = "length"
        if reason:
            self.abort(request)
        count = request.params.logprobs
        return Update(request, token, None if count is None else self._logprobs(record, count), reason)

    def _logprobs(self, record: np.void, count: int) -> TokenLogprobs:
        count = min(count, self.vocabulary_size)
        top = zip(record["top_tokens"][:count].tolist(), record["top_logprobs"][:count].tolist(), strict=True)
        return TokenLogprobs(int(record["token"]), float(record["logprob"]), tuple(top))
