"""Runs a real chat model on the CPU in several configurations, which take turns and start with no learnt step costs."""

import argparse
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.common.arguments import new_parser
from benchmarks.common.driver import Completion, Driver
from benchmarks.common.texts import DEFAULT_MODEL
from benchmarks.speculation.simulation import reset_policy
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.engine.in_process_client import engine_of
from longstride.frontend.datasets.prompt_files import FlagNames, PromptBody, read_prompts
from longstride.frontend.front_end import FrontEnd

DEFAULT_DRAFTER = Path(__file__).parents[2] / "drafters" / "smollm2-135m"

_TURN_SECONDS = 0.15
_PAUSE_SECONDS = 0.005  # in which an engine's threads stop spinning


def new_model_parser(docstring: str | None) -> argparse.ArgumentParser:
    parser = new_parser(docstring)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantization")
    parser.add_argument("--tokens", type=int, default=128, help="the most in an output")
    return parser


def new_drafter_parser(docstring: str | None) -> argparse.ArgumentParser:
    """Returns the parser of a benchmark that has a trained drafter, and reads prompts as `bench serve` does."""
    parser = new_model_parser(docstring)
    parser.add_argument("--drafter", default=str(DEFAULT_DRAFTER))
    parser.add_argument("--chat", action="store_true", help="send a `prompt` through the chat template too")
    return parser


def read_prompt_file(file: Path, args: argparse.Namespace) -> list[PromptBody]:
    return read_prompts(file, chat=args.chat or None, flags=FlagNames("FILE", "--chat"))


class ChatModel:
    """An engine without a prefix cache, with the front end that encodes its prompts."""

    def __init__(self, args: argparse.Namespace, **options: Any) -> None:
        engine_options = EngineOptions(
            device="cpu", quantization=args.quantization, disable_radix_cache=True, **options
        )
        self._front_end = FrontEnd(args.model, engine_options)
        self.engine = engine_of(self._front_end.client)
        self.driver = Driver(self.engine)
        self.forget_policy()

    def forget_policy(self) -> None:
        """Drops all that speculation has learnt and counted."""
        speculator = self.engine.speculator
        if speculator:
            reset_policy(self.engine, speculator.drafter, adaptive=speculator.policy.adaptive)

    def add(self, prompt: PromptBody, params: SamplingParams) -> Completion:
        inputs = self._front_end.inputs
        text_or_ids = prompt.get("prompt") or inputs.encode_chat(prompt["messages"])
        return self.driver.add_request(inputs.prepare_one(text_or_ids, params).request)


class _Runner:
    """Keeps some requests running while its prompts last. Only steps in which all of them decode are counted."""

    def __init__(
        self, model: ChatModel, prompts: Sequence[PromptBody], concurrency: int, params: SamplingParams
    ) -> None:
        self.model = model
        self.completions: list[Completion] = []
        self.num_tokens = 0
        self.seconds = 0.0
        self.has_enough_prompts = True

        self._waiting = deque(prompts)
        self._running: list[Completion] = []
        self._concurrency = concurrency
        self._params = params
        self._replace_finished()

    def take_turn(self) -> None:
        deadline = time.perf_counter() + _TURN_SECONDS
        while self.has_enough_prompts and time.perf_counter() < deadline:
            is_decode_step = all(completion.output_token_ids for completion in self._running)
            start = time.perf_counter()
            num_tokens = self.model.driver.step()
            if is_decode_step:
                self.num_tokens += num_tokens
                self.seconds += time.perf_counter() - start
            self._replace_finished()
        time.sleep(_PAUSE_SECONDS)

    def _replace_finished(self) -> None:
        self._running = [completion for completion in self._running if not completion.is_finished]
        while self._waiting and len(self._running) < self._concurrency:
            completion = self.model.add(self._waiting.popleft(), self._params)
            self._running.append(completion)
            self.completions.append(completion)
        self.has_enough_prompts = len(self._running) == self._concurrency


def race(models: Sequence[ChatModel], prompts: Sequence[PromptBody], concurrency: int, max_tokens: int) -> list[float]:
    """Returns each model's greedy tokens a second. The one that is behind runs next, so all meet the same noise."""
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    runners = [_Runner(model, prompts, concurrency, params) for model in models]
    active = runners
    while active:
        min(active, key=lambda runner: runner.num_tokens).take_turn()
        active = [runner for runner in active if runner.has_enough_prompts]

    for runner in runners:
        runner.model.driver.abort_all()
        _check_same_tokens(runner.completions, runners[0].completions)
    return [runner.num_tokens / runner.seconds for runner in runners]


def _check_same_tokens(completions: Sequence[Completion], expected: Sequence[Completion]) -> None:
    """Compares as much as both have, since the end of a race cuts outputs short."""
    for completion, other in zip(completions, expected, strict=False):
        length = min(len(completion.output_token_ids), len(other.output_token_ids))
        assert completion.output_token_ids[:length] == other.output_token_ids[:length]
