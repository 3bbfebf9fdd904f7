"""Runs requests on an engine with no front end, and collects their tokens."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from longstride.bench.step import checked_step
from longstride.config.sampling_params import SamplingParams
from longstride.engine.engine import Engine
from longstride.engine.protocol import EngineRequest, PrefillReport, TokenLogprobs
from longstride.frontend.request_builder import RequestBuilder

# Samples from the whole vocabulary, until the request is aborted or the context is full.
ENDLESS = SamplingParams(temperature=1, top_k=0, top_p=1, ignore_eos=True)

_NUM_WARMUP_TOKENS = 2


@dataclass
class Completion:
    """What a request has been given so far."""

    prompt_token_ids: list[int]
    output_token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prefill: PrefillReport | None = None
    is_finished: bool = False

    @property
    def token_ids(self) -> list[int]:
        return self.prompt_token_ids + self.output_token_ids

    @property
    def is_decoding(self) -> bool:
        """Whether it is unfinished, and so far past its prefill that no step in flight holds a part of that."""
        return len(self.output_token_ids) >= _NUM_WARMUP_TOKENS and not self.is_finished


class Generation(NamedTuple):
    sequences: list[list[int]]  # each request's prompt and output
    tokens_per_second: float  # while all of them were decoding


class _Progress(NamedTuple):
    time: float
    num_tokens: int


class Driver:
    """Adds requests to an engine, and steps it. A request that fails raises its error."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._builder = RequestBuilder(engine.info)
        self._open: dict[int, Completion] = {}

    def random_prompt(self, length: int, seed: int | None = None) -> list[int]:
        vocabulary = range(self.engine.info.vocab_size)
        return random.Random(seed).choices(vocabulary, k=length)

    def add(self, prompt: Sequence[int], params: SamplingParams) -> Completion:
        return self.add_request(self._builder.build(prompt, params))

    def add_request(self, request: EngineRequest) -> Completion:
        completion = Completion(list(request.prompt_token_ids))
        self._open[request.request_id] = completion
        self.engine.add(request)
        return completion

    def add_seeded(self, num_requests: int, prompt_length: int, max_tokens: int | None = None) -> list[Completion]:
        """Adds requests with distinct random prompts. Each call adds the same ones, which sample the same tokens."""
        completions = []
        for seed in range(num_requests):
            prompt = self.random_prompt(prompt_length, seed)
            params = SamplingParams(max_tokens=max_tokens, seed=seed, ignore_eos=True)
            completions.append(self.add(prompt, params))
        return completions

    def step(self) -> int:
        """Steps the engine once, and returns the number of tokens that came back."""
        num_tokens = 0
        for output in checked_step(self.engine):
            completion = self._open[output.request_id]
            completion.output_token_ids += output.token_ids
            num_tokens += len(output.token_ids)

            if output.logprobs:
                completion.logprobs += output.logprobs
            if output.prefill:
                completion.prefill = output.prefill
            if output.finish_reason:
                completion.is_finished = True
                del self._open[output.request_id]
        return num_tokens

    def step_until_output(self) -> None:
        num_tokens = 0
        while num_tokens == 0:
            num_tokens = self.step()

    def step_until_decoding(self, completion: Completion) -> None:
        while not completion.is_decoding:
            assert not completion.is_finished, "the request has too few tokens"
            self.step()

    def step_until_done(self) -> None:
        while self.engine.busy:
            self.step()

    def abort_all(self) -> None:
        self.engine.abort_all()
        self.step_until_done()
        self._open.clear()

    def generate(self, num_requests: int, prompt_length: int, output_length: int) -> Generation:
        """Runs the requests of `add_seeded` to their ends."""
        completions = self.add_seeded(num_requests, prompt_length, output_length)

        num_tokens = 0
        progress = []
        while self.engine.busy:
            num_new_tokens = self.step()
            num_tokens += num_new_tokens
            if num_new_tokens and all(completion.is_decoding for completion in completions):
                progress.append(_Progress(time.perf_counter(), num_tokens))

        assert len(progress) > 1, "the first request ended before all were decoding"
        first = progress[0]
        last = progress[-1]
        tokens_per_second = (last.num_tokens - first.num_tokens) / (last.time - first.time)
        return Generation([completion.token_ids for completion in completions], tokens_per_second)
