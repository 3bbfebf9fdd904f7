"""How one request samples and when it stops."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from longstride.errors import RequestError
from longstride.kernels.sampling import MAX_TOP_LOGPROBS

MAX_BIASES = 1024
MAX_CHOICES = 128
MAX_REGEX_CHARACTERS = 2**14  # the time to compile one can grow with the square of its length
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 1024
_SEED_STRIDE = 0x9E3779B97F4A7C15  # far from every small number, so that neighbouring seeds share no choice


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A sampling field left at None takes the value in the model's generation_config.json, and failing that is off."""

    n: int = 1  # answers to the prompt
    max_tokens: int | None = None  # None: until the context is full
    temperature: float | None = None  # 0 is greedy, and off is 1
    top_k: int | None = None  # 0 and -1 are off
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None  # on tokens in the prompt or the answer
    presence_penalty: float | None = None  # on tokens in the answer
    frequency_penalty: float | None = None  # on tokens in the answer, for each time
    logit_bias: Mapping[int, float] | None = None  # added to these tokens' logits, from -100 to 100
    seed: int | None = None  # None: a fresh one
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None  # each generated token's log-probability, and that many of the likeliest tokens'
    prompt_logprobs: int | None = None  # the same for each prompt token after the first
    json_schema: Mapping[str, Any] | None = None  # the answer, after any thinking, is JSON that satisfies it
    regex: str | None = None  # or it matches this, from end to end
    grammar: str | None = None  # or it follows this GBNF grammar
    thinking_budget: int | None = None  # thinking is closed after this many tokens
    min_tokens: int = 0  # no stop token or stop string ends the output before this many tokens
    repeat_last_n: int | None = None  # all three penalties count only this many latest tokens, as in llama.cpp
    bad_words: Sequence[str] | None = None  # never generated
    allowed_token_ids: Sequence[int] | None = None  # only these are generated
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None  # to the prompt; None: to a text prompt, and not to a chat
    truncate_prompt_tokens: int | None = None  # keep only this many of the prompt's last tokens; -1: all that fit
    cache_salt: str | None = None  # only requests with the same salt share cached prefixes

    def __post_init__(self) -> None:
        self._check("n", Integral, 1, MAX_CHOICES)
        self._check("thinking_budget", Integral, 0, math.inf)
        self._check("max_tokens", Integral, 1, math.inf)
        self._check("temperature", Real, 0, 1e6)
        self._check("top_k", Integral, -1, math.inf)
        self._check("top_p", Real, 0, 1)
        self._check("min_p", Real, 0, 1)
        self._check("repetition_penalty", Real, 1e-3, 1e3)
        self._check("presence_penalty", Real, -2, 2)
        self._check("frequency_penalty", Real, -2, 2)
        self._check("seed", Integral, -(2**63), 2**64 - 1)
        self._check("logprobs", Integral, 0, MAX_TOP_LOGPROBS)
        self._check("prompt_logprobs", Integral, 0, MAX_TOP_LOGPROBS)
        if not isinstance(self.stop, Sequence | None) or not all(isinstance(s, str) and s for s in self.stop_strings):
            raise RequestError("stop must be a string or a list of strings, none of them empty")
        if len(self.stop_strings) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in self.stop_strings):
            raise RequestError(
                f"stop must hold at most {MAX_STOPS} strings of at most {MAX_STOP_CHARACTERS} characters"
            )
        if not isinstance(self.json_schema, Mapping | None):
            raise RequestError("json_schema must be a JSON schema, as a dict")
        if self.regex is not None and not (isinstance(self.regex, str) and 0 < len(self.regex) <= MAX_REGEX_CHARACTERS):
            raise RequestError(f"regex must be a string of 1 to {MAX_REGEX_CHARACTERS} characters")
        if self.regex is not None and self.json_schema is not None:
            raise RequestError("an answer cannot be held to both a JSON schema and a regex; give one")
        ids = () if self.stop_token_ids is None else self.stop_token_ids
        if not isinstance(ids, Sequence) or len(ids) > MAX_STOP_TOKENS or not all(isinstance(t, Integral) for t in ids):
            raise RequestError(f"stop_token_ids must be a list of at most {MAX_STOP_TOKENS} token ids")
        biases = {} if self.logit_bias is None else self.logit_bias
        if not isinstance(biases, Mapping) or not all(isinstance(b, Real) and abs(b) <= 100 for b in biases.values()):
            raise RequestError("logit_bias must map token ids to numbers from -100 to 100")
        if len(biases) > MAX_BIASES:
            raise RequestError(f"logit_bias has {len(biases)} tokens; give at most {MAX_BIASES}")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if self.stop and isinstance(self.stop, str) else tuple(self.stop or ())

    def each_choice(self) -> list["SamplingParams"]:
        """The parameters of each of the `n` answers. The first is the answer that n=1 gives."""
        if self.n in (1, None):
            return [self]
        seeds = (None if self.seed is None else (int(self.seed) + i * _SEED_STRIDE) % 2**64 for i in range(self.n))
        return [replace(self, n=1, seed=seed) for seed in seeds]

    def _check(self, name: str, kind: Any, low: float, high: float) -> None:
        value = getattr(self, name)
        if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high):
            span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise RequestError(
                f"{name} must be {'an integer' if kind is Integral else 'a number'} {span}, not {value!r}"
            )
