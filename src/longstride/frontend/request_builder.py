"""Validates a prompt and its sampling parameters against an engine, and makes an `EngineRequest` of them."""

import itertools
import random
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import EngineInfo, EngineRequest, SamplingSpec, TokenLimitSpec, pack_token_ids
from longstride.errors import PromptTooLongError, RequestError

MIN_TEMPERATURE = 1e-5  # a lower one is greedy, so that scores cannot overflow

_request_ids = itertools.count()


class RequestBuilder:
    """Makes requests for one engine. Any thread may use it."""

    def __init__(
        self,
        info: EngineInfo,
        extra_eos_token_ids: Iterable[int] = (),
        seed: int | None = None,
        *,
        processed_logprobs: bool = False,
    ) -> None:
        """`seed` fixes the seeds of the requests that bring none."""
        self._info = info
        self._processed_logprobs = processed_logprobs
        self._eos_token_ids = info.eos_token_ids.union(extra_eos_token_ids)
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)

    def build(self, prompt: Sequence[int], params: SamplingParams, *, may_embed: bool = False) -> EngineRequest:
        """Returns a request with a new id and no grammar, or raises `RequestError`."""
        if self._info.embedding_size and not may_embed:
            raise RequestError("this is an embedding model, which cannot generate; use /v1/embeddings or LLM.embed")
        max_model_len = self._info.max_model_len
        if len(prompt) == 0:
            raise RequestError("the prompt is empty; send at least one token")
        if len(prompt) >= max_model_len:
            raise PromptTooLongError.of(len(prompt), max_model_len)
        prompt_token_ids = self._checked_token_ids(prompt, "the prompt")

        stop_token_ids = frozenset(self._checked_token_ids(params.stop_token_ids or (), "stop_token_ids"))
        if not params.ignore_eos:
            stop_token_ids |= self._eos_token_ids

        max_tokens = min(params.max_tokens or max_model_len, max_model_len - len(prompt))
        forced_output = self._checked_token_ids(params.forced_token_ids or (), "forced_token_ids")
        if forced_output:
            max_tokens = len(forced_output)
            stop_token_ids -= frozenset(forced_output[:-1])
        if len(prompt) + max_tokens > max_model_len:
            raise RequestError(f"the prompt and forced_token_ids exceed the context of {max_model_len} tokens")
        if params.return_routed_experts and self._info.routed_experts_shape is None:
            raise RequestError("return_routed_experts needs an engine with --enable-return-routed-experts")

        return EngineRequest(
            request_id=next(_request_ids),
            packed_prompt=pack_token_ids(prompt_token_ids),
            max_tokens=int(max_tokens),
            sampling=self._sampling_spec(params),
            stop_token_ids=stop_token_ids,
            cache_salt=params.cache_salt,
            token_limits=self._token_limit_spec(params),
            priority=None if params.priority is None else int(params.priority),
            packed_forced_output=pack_token_ids(forced_output),
            returns_routed_experts=bool(params.return_routed_experts),
        )

    def _sampling_spec(self, params: SamplingParams) -> SamplingSpec:
        logit_bias = params.logit_bias or {}
        biased_token_ids = self._checked_token_ids(list(logit_bias), "logit_bias")
        biases = map(float, logit_bias.values())

        values: dict[str, Any] = dict(self._info.sampling_defaults)
        for name in values:
            if getattr(params, name) is not None:
                values[name] = getattr(params, name)
        if values["temperature"] < MIN_TEMPERATURE:
            values["temperature"] = 0
        if not 0 < values["top_k"] < self._info.vocab_size:
            values["top_k"] = 0
        if values["repeat_last_n"] == 0:
            values.update(repetition_penalty=1, presence_penalty=0, frequency_penalty=0)

        return SamplingSpec(
            seed=self._seeds.getrandbits(64) if params.seed is None else int(params.seed) % 2**64,
            temperature=float(values["temperature"]),
            top_k=int(values["top_k"]),
            top_p=float(values["top_p"]),
            min_p=float(values["min_p"]),
            repetition_penalty=float(values["repetition_penalty"]),
            presence_penalty=float(values["presence_penalty"]),
            frequency_penalty=float(values["frequency_penalty"]),
            penalty_window=self._penalty_window(values["repeat_last_n"]),
            logit_bias=dict(zip(biased_token_ids, biases, strict=True)),
            logprobs=self._num_top_logprobs(params.logprobs),
            prompt_logprobs=self._num_top_logprobs(params.prompt_logprobs),
            processed_logprobs=self._processed_logprobs,
        )

    def _penalty_window(self, repeat_last_n: int | None) -> int:
        if repeat_last_n is None:
            return 0
        if repeat_last_n == -1:
            return self._info.max_model_len
        return min(int(repeat_last_n), self._info.max_model_len)

    def _num_top_logprobs(self, asked: int | None) -> int | None:
        return None if asked is None else min(int(asked), self._info.vocab_size)

    def _token_limit_spec(self, params: SamplingParams) -> TokenLimitSpec | None:
        if not (params.allowed_token_ids or params.bad_words or params.min_tokens):
            return None
        allowed_token_ids = self._checked_token_ids(params.allowed_token_ids or (), "allowed_token_ids")
        return TokenLimitSpec(
            packed_allowed_token_ids=pack_token_ids(allowed_token_ids),
            bad_words=tuple(params.bad_words or ()),
            min_tokens=min(int(params.min_tokens or 0), self._info.max_model_len),
            eos_token_ids=self._eos_token_ids,
        )

    def _checked_token_ids(self, token_ids: Sequence[int], where: str) -> list[int]:
        """Returns them as plain integers. The usual case, in which they are already, needs no loop in Python."""
        vocab_size = self._info.vocab_size
        types = set(map(type, token_ids))
        if types == {int} and min(token_ids) >= 0 and max(token_ids) < vocab_size:
            return list(token_ids)

        for token_id in token_ids:
            is_integer = isinstance(token_id, int | Integral) and not isinstance(token_id, bool)
            if not is_integer or not 0 <= token_id < vocab_size:
                raise RequestError(f"{where} holds {token_id!r}, which is not a token id from 0 to {vocab_size - 1}")
        return list(map(int, token_ids))
