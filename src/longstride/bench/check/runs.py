"""Makes the requests of a check, and runs them on an engine."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from longstride.bench.step import checked_step
from longstride.config.sampling_params import SamplingParams
from longstride.engine.engine import Engine
from longstride.engine.protocol import TokenLogprobs
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.request_builder import RequestBuilder

OUTPUT_LENGTH = 32

_NUM_TOP_LOGPROBS = 5
_SAMPLING_TEMPERATURE = 0.6
_FOLLOW_UP_LENGTH = 8  # the new tokens of a second turn
_RESERVED_LENGTH = 3 * OUTPUT_LENGTH  # of the context, for an output and a second turn
_MIN_MODEL_LEN = _RESERVED_LENGTH + OUTPUT_LENGTH
_CHARACTERS_PER_TOKEN = 3

# The first is long enough to cross pages and GDN chunks. It asks for a copy, which even n-grams can draft.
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
    """A request that can be run several times."""

    prompt: list[int]
    params: SamplingParams


@dataclass
class Run:
    """What an engine gave for one job."""

    output_logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    num_cached_tokens: int = 0

    @property
    def output_token_ids(self) -> list[int]:
        return [entry.token for entry in self.output_logprobs]


def new_jobs(front_end: FrontEnd) -> list[Job]:
    """Returns a job for each question. They are greedy and sampled in turn."""
    max_model_len = front_end.info.max_model_len
    if max_model_len < _MIN_MODEL_LEN:
        raise LongstrideError(f"a check needs a context of {_MIN_MODEL_LEN} tokens; raise --context-length")
    max_prompt_length = max_model_len - _RESERVED_LENGTH

    jobs = []
    for index, question in enumerate(_QUESTIONS):
        is_greedy = index % 2 == 0
        params = SamplingParams(
            max_tokens=OUTPUT_LENGTH,
            ignore_eos=True,
            logprobs=_NUM_TOP_LOGPROBS,
            temperature=0 if is_greedy else _SAMPLING_TEMPERATURE,
            top_k=0,
            top_p=0.9,
            seed=index,
        )
        prompt = _encode(front_end, question)
        jobs.append(Job(prompt[-max_prompt_length:], params))
    return jobs


def with_prompt_logprobs(job: Job) -> Job:
    params = replace(job.params, prompt_logprobs=_NUM_TOP_LOGPROBS)
    return Job(job.prompt, params)


def next_turn(job: Job, run: Run) -> Job:
    """Returns a job that continues a finished one, as the next turn of a chat would."""
    follow_up = job.prompt[-_FOLLOW_UP_LENGTH:]
    return Job(job.prompt + run.output_token_ids + follow_up, job.params)


def run_batched(engine: Engine, jobs: Sequence[Job]) -> list[Run]:
    """Runs jobs together. They arrive a step apart, the last first, so that prefills share steps with decodes."""
    builder = RequestBuilder(engine.info)
    waiting = [builder.build(job.prompt, job.params) for job in jobs]
    runs = {request.request_id: Run() for request in waiting}

    while waiting or engine.busy:
        if waiting:
            engine.add(waiting.pop())

        for output in checked_step(engine):
            assert output.logprobs is not None
            run = runs[output.request_id]
            run.output_logprobs += output.logprobs
            if output.prefill:
                run.prompt_logprobs = output.prefill.prompt_logprobs
                run.num_cached_tokens = output.prefill.num_cached_tokens
    return list(runs.values())


def run_one_by_one(engine: Engine, jobs: Sequence[Job]) -> list[Run]:
    """Runs each job alone, with an empty prefix cache."""
    runs = []
    for job in jobs:
        engine.flush_cache()
        runs += run_batched(engine, [job])
    return runs


def _encode(front_end: FrontEnd, question: str) -> list[int]:
    """Returns a chat's tokens if the model has a template, the text's if it has a tokenizer, and else random ones."""
    with suppress(RequestError):
        return front_end.inputs.encode_chat([{"role": "user", "content": question}])
    with suppress(RequestError):
        return front_end.tokenizer.encode(question)

    vocabulary = range(front_end.info.vocab_size)
    num_tokens = len(question) // _CHARACTERS_PER_TOKEN
    return random.Random(question).choices(vocabulary, k=num_tokens)
