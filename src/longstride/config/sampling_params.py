"""How one request samples and when it stops."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from longstride.config.limits import MAX_TOP_LOGPROBS
from longstride.errors import RequestError

MAX_ALLOWED_TOKENS = 2**18
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 256
MAX_BIASES = 1024
MAX_CHOICES = 128
MAX_GRAMMAR_CHARACTERS = 2**16
MAX_REGEX_CHARACTERS = 2**14  # the time to compile one can grow with the square of its length
MAX_SALT_CHARACTERS = 1024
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
    bad_words: Sequence[str] | None = None  # never generated, with or without a space before them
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
        self._check("min_tokens", Integral, 0, math.inf)
        self._check("repeat_last_n", Integral, -1, math.inf)
        self._check("truncate_prompt_tokens", Integral, -1, math.inf)
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1 for as many tokens as fit")
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens}); lower it")
        for name in ("include_stop_str_in_output", "skip_special_tokens", "add_special_tokens"):
            if not isinstance(getattr(self, name), bool | None):
                raise RequestError(f"{name} must be true or false, not {getattr(self, name)!r}")
        self._check_text("cache_salt", MAX_SALT_CHARACTERS)
        self._check_stops()
        self._check_structure()
        self._check_token_limits()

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

    def _check_text(self, name: str, limit: int) -> None:
        value = getattr(self, name)
        if value is not None and not (isinstance(value, str) and 0 < len(value) <= limit):
            raise RequestError(f"{name} must be a string of 1 to {limit} characters")

    def _check_token_ids(self, name: str, limit: int) -> None:
        ids = getattr(self, name)
        if ids is None:
            return
        if not isinstance(ids, Sequence) or len(ids) > limit or not _all_integers(ids):
            raise RequestError(f"{name} must be a list of at most {limit} token ids")

    def _check_stops(self) -> None:
        if not isinstance(self.stop, Sequence | None) or not all(isinstance(s, str) and s for s in self.stop_strings):
            raise RequestError("stop must be a string or a list of strings, none of them empty")
        if len(self.stop_strings) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in self.stop_strings):
            raise RequestError(
                f"stop must hold at most {MAX_STOPS} strings of at most {MAX_STOP_CHARACTERS} characters"
            )
        self._check_token_ids("stop_token_ids", MAX_STOP_TOKENS)

    def _check_structure(self) -> None:
        if not isinstance(self.json_schema, Mapping | None):
            raise RequestError("json_schema must be a JSON schema, as a dict")
        self._check_text("regex", MAX_REGEX_CHARACTERS)
        self._check_text("grammar", MAX_GRAMMAR_CHARACTERS)
        kinds = {"a JSON schema": self.json_schema, "a regex": self.regex, "a grammar": self.grammar}
        given = [kind for kind, value in kinds.items() if value is not None]
        if len(given) > 1:
            raise RequestError(f"an answer cannot be held to both {given[0]} and {given[1]}; give one")

    def _check_token_limits(self) -> None:
        biases = {} if self.logit_bias is None else self.logit_bias
        if not isinstance(biases, Mapping) or not all(isinstance(b, Real) and abs(b) <= 100 for b in biases.values()):
            raise RequestError("logit_bias must map token ids to numbers from -100 to 100")
        if len(biases) > MAX_BIASES:
            raise RequestError(f"logit_bias has {len(biases)} tokens; give at most {MAX_BIASES}")
        self._check_token_ids("allowed_token_ids", MAX_ALLOWED_TOKENS)
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("allowed_token_ids is empty; list at least one token id, or leave it out")
        words = () if self.bad_words is None else self.bad_words
        if isinstance(words, str) or not isinstance(words, Sequence) or len(words) > MAX_BAD_WORDS:
            raise RequestError(f"bad_words must be a list of at most {MAX_BAD_WORDS} strings")
        if not all(isinstance(word, str) and 0 < len(word) <= MAX_BAD_WORD_CHARACTERS for word in words):
            raise RequestError(f"each of bad_words must be a string of 1 to {MAX_BAD_WORD_CHARACTERS} characters")


def _all_integers(values: Sequence[object]) -> bool:
    return all(issubclass(kind, Integral) for kind in set(map(type, values)))
