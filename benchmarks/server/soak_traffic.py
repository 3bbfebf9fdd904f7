"""Makes the requests of soak.py, and reads their replies."""

import json
import random
from typing import Any, NamedTuple

from benchmarks.common.servers import TINY_MODEL
from benchmarks.server.raw_http import Body, Json, parse_events

_VOCAB_SIZE = TINY_MODEL["vocab_size"]
_WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog", "sleeps", "in", "warm", "sun", "naïve", "猫"]
_NUM_PREFIXES = 40
_MAX_PREFIX_WORDS = 50
_MAX_QUESTION_WORDS = 10
_MAX_OUTPUT_TOKENS = 80

MALFORMED_COMPLETIONS: list[Body] = [
    b'{"prompt": "the',
    b"\xff\xfe",
    b"[" * 5000,
    {"prompt": 7},
    {"prompt": [_VOCAB_SIZE]},
    {"prompt": [5] * 2000, "stream": True},
    {"prompt": "the", "temperature": -1},
    {"prompt": "the", "json_schema": {"type": "nonsense"}},
]


class Job(NamedTuple):
    route: str
    body: Json


class Completion(NamedTuple):
    """All that must be the same in two replies to one job."""

    text: str
    token_ids: list[int]
    logprobs: Any
    finish_reason: Any


def new_jobs(num_jobs: int) -> list[Job]:
    """Returns seeded requests to three routes. They share a few prefixes."""
    rng = random.Random(0)
    prefixes = [_random_text(rng, _MAX_PREFIX_WORDS) for _ in range(_NUM_PREFIXES)]
    return [_new_job(rng, rng.choice(prefixes)) for _ in range(num_jobs)]


def parse_completion(content: bytes) -> Completion:
    """Reads a reply from any of the routes, whole or streamed."""
    is_streamed = not content.startswith(b"{")
    chunks = parse_events(content) if is_streamed else [json.loads(content)]

    last = chunks[-1]
    if "meta_info" in last:  # each chunk of /generate holds all that came before it
        meta = last["meta_info"]
        return Completion(last["text"], last["output_ids"], meta.get("output_token_logprobs"), meta["finish_reason"])

    text = ""
    token_ids: list[int] = []
    logprobs: list[Any] = []
    for chunk in chunks:
        [choice] = chunk["choices"]
        message = choice.get("delta") or choice.get("message") or {}
        text += message.get("content") or choice.get("text") or ""
        token_ids += choice.get("token_ids") or []

        chunk_logprobs = choice["logprobs"] or {}
        logprobs += chunk_logprobs.get("content") or chunk_logprobs.get("token_logprobs") or []
    return Completion(text, token_ids, logprobs, choice["finish_reason"])


def _new_job(rng: random.Random, prefix: str) -> Job:
    question = _random_text(rng, _MAX_QUESTION_WORDS)
    max_tokens = rng.randint(1, _MAX_OUTPUT_TOKENS)
    sampling = _random_sampling(rng)
    has_logprobs = rng.random() < 0.3

    route = rng.choice(["/v1/chat/completions", "/v1/completions", "/generate"])
    if route == "/generate":
        params = sampling | {"max_new_tokens": max_tokens, "sampling_seed": sampling["seed"]}
        return Job(route, {"text": prefix + question, "sampling_params": params, "return_logprob": has_logprobs})

    body = sampling | {"max_tokens": max_tokens, "return_token_ids": True}
    if route == "/v1/completions":
        body["prompt"] = prefix + question
        body["logprobs"] = 0 if has_logprobs else None
    else:
        body["messages"] = [{"role": "system", "content": prefix}, {"role": "user", "content": question}]
        body["logprobs"] = has_logprobs
    return Job(route, body)


def _random_sampling(rng: random.Random) -> Json:
    sampling: Json = {"temperature": rng.choice([0, 0, 0.8]), "seed": rng.getrandbits(32)}
    if rng.random() < 0.05:
        count = {"type": "integer", "minimum": 0, "maximum": rng.randint(1, 999)}
        sampling["json_schema"] = {"type": "object", "properties": {"count": count}, "required": ["count"]}
    elif rng.random() < 0.2:
        sampling["stop"] = [rng.choice("0123456789")]  # the tokenizer's words end in digits
    elif rng.random() < 0.5:
        # A random model seldom repeats itself, and n-gram drafts need that.
        favored_ids = rng.sample(range(_VOCAB_SIZE), 3)
        sampling["logit_bias"] = {str(token_id): 8 for token_id in favored_ids}
    return sampling


def _random_text(rng: random.Random, max_words: int) -> str:
    return " ".join(rng.choices(_WORDS, k=rng.randint(1, max_words)))
