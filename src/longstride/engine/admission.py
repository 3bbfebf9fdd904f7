"""Checks a prompt and its parameters against the model, and makes a request of them."""

import random
from collections.abc import Iterable, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np

from longstride.config.sampling_params import SamplingParams
from longstride.engine.request import Request
from longstride.engine.token_limits import BadWords, TokenLimits
from longstride.errors import LongstrideError, RequestError
from longstride.kernels.sampling import SAMPLING_RECORD

OFF: dict[str, Any] = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repeat_last_n": None,
}
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
TOO_LONG = "the prompt is too long"
COLDEST = 1e-5  # a lower temperature is greedy, so that scores cannot overflow

_shared_limits = lru_cache(16)(TokenLimits)  # the requests of a batch then hold one set of masks


class Defaults:
    """What a checkpoint says about sampling and stopping."""

    def __init__(
        self,
        config: dict[str, Any],
        generation: dict[str, Any],
        extra_stop_tokens: Iterable[int],
        seed: int | None = None,
    ) -> None:
        stated = {name: generation[name] for name in OFF if generation.get(name) is not None}
        if generation.get("do_sample") is False:
            stated["temperature"] = 0
        ends = list(extra_stop_tokens)
        for value in (config.get("eos_token_id"), generation.get("eos_token_id")):
            ends += value if isinstance(value, list) else [] if value is None else [value]
        try:
            SamplingParams(**stated, stop_token_ids=ends)
        except RequestError as error:
            raise LongstrideError(f"the model's defaults are wrong: {error}; mend generation_config.json") from None
        self.sampling = OFF | stated
        self.end_tokens = frozenset(ends)
        self.seeds = random.SystemRandom() if seed is None else random.Random(seed)  # for requests that bring none


def new_request(
    prompt: Sequence[int],
    params: SamplingParams,
    defaults: Defaults,
    context: int,
    vocabulary: int,
    bad_words: BadWords | None = None,
) -> Request:
    """`bad_words` are those of the parameters, compiled for the model's tokenizer."""
    if len(prompt) == 0:
        raise RequestError("the prompt is empty; send at least one token")
    if len(prompt) >= context:
        raise prompt_too_long(len(prompt), context)
    tokens = _token_ids(prompt, "the prompt", vocabulary)
    stop_tokens = frozenset(_token_ids(params.stop_token_ids or (), "stop_token_ids", vocabulary))
    if not params.ignore_eos:
        stop_tokens |= defaults.end_tokens
    _token_ids(list(params.logit_bias or ()), "logit_bias", vocabulary)

    values = {
        name: value if getattr(params, name) is None else getattr(params, name)
        for name, value in defaults.sampling.items()
    }
    if values["temperature"] < COLDEST:
        values["temperature"] = 0
    if not 0 < values["top_k"] < vocabulary:
        values["top_k"] = 0
    if values["repeat_last_n"] == 0:
        values |= {name: OFF[name] for name in PENALTIES}
    values["penalty_window"] = _penalty_window(values["repeat_last_n"], context)
    logprobs = max((count for count in (params.logprobs, params.prompt_logprobs) if count is not None), default=-1)
    values["logprobs"] = min(logprobs, vocabulary)
    seed = defaults.seeds.getrandbits(64) if params.seed is None else int(params.seed) % 2**64
    values["seed_high"], values["seed_low"] = divmod(seed, 2**32)

    return Request(
        tokens=tokens,
        prompt_length=len(tokens),
        max_length=min(context, len(tokens) + (params.max_tokens or context)),
        params=params,
        settings=np.array([tuple(values[name] for name in SAMPLING_RECORD.names or ())], SAMPLING_RECORD).view(
            np.int32
        ),
        stop_tokens=stop_tokens,
        limits=_token_limits(params, bad_words, defaults.end_tokens, stop_tokens, vocabulary),
        next_output=len(tokens) - 1 if params.prompt_logprobs is None else 0,
    )


def prompt_too_long(tokens: int | str, context: int) -> RequestError:
    """Agents look for Anthropic's words or for OpenAI's, and then compact their history."""
    return RequestError(
        f"{TOO_LONG}: {tokens} tokens > {context - 1}, since this model's maximum context length is {context} tokens "
        "with the answer; shorten the prompt or raise --context-length"
    )


def _token_limits(
    params: SamplingParams,
    bad_words: BadWords | None,
    eos_tokens: frozenset[int],
    stop_tokens: frozenset[int],
    vocabulary: int,
) -> TokenLimits | None:
    if not (params.allowed_token_ids or bad_words or params.min_tokens):
        return None
    limits = _shared_limits(
        vocab_size=vocabulary,
        allowed_token_ids=tuple(_token_ids(params.allowed_token_ids or (), "allowed_token_ids", vocabulary)),
        bad_words=bad_words,
        min_tokens=params.min_tokens or 0,
        eos_tokens=eos_tokens,
        stop_tokens=stop_tokens,
    )
    limits.narrow(None, 0, ())  # raises if there is no first token
    return limits


def _penalty_window(repeat_last_n: int | None, context: int) -> int:
    if repeat_last_n is None:
        return 0
    return context if repeat_last_n == -1 else min(repeat_last_n, context)


def _token_ids(ids: Sequence[int], where: str, vocabulary: int) -> list[int]:
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocabulary:
        return list(ids)
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, int | Integral) or not 0 <= token < vocabulary:
            raise RequestError(f"{where} holds {token!r}, which is not a token id from 0 to {vocabulary - 1}")
    return list(map(int, ids))
