"""The requests of a check, and what the engine makes of them."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from longstride.config.sampling_params import SamplingParams
from longstride.engine.engine import Engine
from longstride.engine.protocol import TokenLogprobs
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.request_builder import RequestBuilder

ANSWER_TOKENS = 32
TOP = 5
_LEAST_CONTEXT = 4 * ANSWER_TOKENS

# The first is long enough to cross pages and scan chunks, and asks for a copy, which even n-grams can draft.
_QUESTIONS = (
    """Here is the log of a lighthouse keeper.

Monday: wind from the west, 14 knots. Lit the lamp at 19:42 and counted three ships, one of them a tanker.
Tuesday: fog until noon, so the horn sounded every two minutes. The supply boat brought oil, flour and six letters.
Wednesday: clear and cold. Painted the railing of the gallery, and found that the rain gauge had cracked in the night.
Thursday: a gale from the north. Waves reached the second step, and a gull took shelter in the tool shed.
Friday: calm again. Cleaned all 96 prisms of the lens, wound the clockwork, and wrote to my sister in the city.

Copy the log word for word, starting with Monday.""",
    "Write a Python function that merges two sorted lists, with a docstring and an example.",
    "A baker sells 24 loaves at $3 each and spends $17 on flour. What is her profit? Explain each step.",
    "Pourquoi le ciel est-il bleu ?",
)


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    params: SamplingParams


@dataclass
class Run:
    """Two are equal if their answers are, bit for bit."""

    answer: list[TokenLogprobs] = field(default_factory=list)
    prompt: list[TokenLogprobs] = field(default_factory=list, compare=False)
    cached_tokens: int = field(default=0, compare=False)


def new_jobs(pipeline: FrontEnd) -> list[Job]:
    """Greedy and sampled in turn. Each leaves room for its answer and for a next turn."""
    if (context := pipeline.info.max_model_len) < _LEAST_CONTEXT:
        raise LongstrideError(f"a check needs a context of {_LEAST_CONTEXT} tokens; raise --context-length")
    usual = SamplingParams(max_tokens=ANSWER_TOKENS, ignore_eos=True, logprobs=TOP, top_k=0, top_p=0.9)
    return [
        Job(_prompt(pipeline, text)[3 * ANSWER_TOKENS - context :], replace(usual, temperature=n % 2 * 0.6, seed=n))
        for n, text in enumerate(_QUESTIONS)
    ]


def next_turn(job: Job, run: Run) -> Job:
    return replace(job, prompt=[*job.prompt, *(entry.token for entry in run.answer), *job.prompt[-8:]])


def together(engine: Engine, jobs: Sequence[Job], *, cold: bool = True) -> list[Run]:
    """They arrive a step apart, so that prompts share steps with answers."""
    if cold:
        engine.flush_cache()
    builder = RequestBuilder(engine.info)
    waiting = [builder.build(job.prompt, job.params) for job in jobs]
    runs = {request.request_id: Run() for request in waiting}
    while waiting or engine.busy:
        if waiting:
            engine.add(waiting.pop())
        for output in engine.step():
            if output.error:
                raise output.error.to_exception()
            assert output.logprobs is not None
            run = runs[output.request_id]
            run.answer += output.logprobs
            if output.prefill:
                run.prompt = output.prefill.prompt_logprobs
                run.cached_tokens = output.prefill.num_cached_tokens
    return list(runs.values())


def alone(engine: Engine, jobs: Sequence[Job]) -> list[Run]:
    return [run for job in jobs for run in together(engine, [job])]


def _prompt(pipeline: FrontEnd, text: str) -> list[int]:
    """As a chat if the model has a template, as text if it has a tokenizer, and else at random."""
    with suppress(RequestError):
        return pipeline.inputs.encode_chat([{"role": "user", "content": text}])
    with suppress(RequestError):
        return pipeline.tokenizer.encode(text)
    return random.Random(text).choices(range(pipeline.info.vocab_size), k=len(text) // 3)
