"""The request fields that become `SamplingParams`. Their types are checked here, and their ranges there."""

import dataclasses
from typing import Any

from pydantic import Field

from longstride.config.sampling_params import MAX_BIASES, SamplingParams
from longstride.errors import RequestError
from longstride.server.common.encoding import Json
from longstride.server.common.request_model import JsonList, aliased
from longstride.server.common.structured_outputs import StructuredOutputRequest

_LIBRARY_PARAMS = ("structured_outputs", "output_kind")
_PARAM_NAMES = [field.name for field in dataclasses.fields(SamplingParams) if field.name not in _LIBRARY_PARAMS]
_UNSET_IF_MINUS_ONE = ("max_tokens", "thinking_budget", "seed")
_UNSET_IF_EMPTY = ("grammar", "bad_words", "allowed_token_ids")

_LLAMA_CPP_REPEAT_LAST_N = 64  # its default
_MAX_TOKEN_ID_DIGITS = 15


class SamplingRequest(StructuredOutputRequest):
    """The sampling fields of every route that generates. One that `SamplingParams` also has is passed on by name."""

    model: Any = None  # these two are read by `ServedModel.select`
    lora_path: str | None = None

    n: int = aliased("n", "n_cmpl", default=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = aliased(
        "max_completion_tokens",
        "max_output_tokens",
        "max_new_tokens",
        "n_predict",
    )
    min_tokens: int | None = aliased("min_tokens", "min_new_tokens")

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = aliased("seed", "sampling_seed")

    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    logit_bias: dict[str, Any] = Field(default_factory=dict)
    bad_words: JsonList[str] | None = None
    allowed_token_ids: JsonList[int] | None = None

    stop: str | JsonList[str] | None = aliased("stop", "stop_sequences")
    stop_token_ids: JsonList[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool | None = aliased("include_stop_str_in_output", "no_stop_trim")

    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    extra_key: str | None = None
    priority: int | None = None

    thinking_budget: int | None = aliased(
        "thinking_token_budget",
        "thinking_budget",
        "thinking_budget_tokens",
        "max_thinking_tokens",
        "reasoning_budget",
        "reasoning_budget_tokens",
        "thinking.budget_tokens",
        "reasoning.max_tokens",
        "custom_params.thinking_budget",
        "chat_template_kwargs.thinking_budget",
    )

    @property
    def joined_cache_salt(self) -> str | None:
        return join_cache_salts(self.cache_salt, self.extra_key)

    def to_sampling_params(self) -> SamplingParams:
        values: Json = {name: getattr(self, name, None) for name in _PARAM_NAMES}
        values |= self._resolve_repeat_penalty()
        values |= {
            "max_tokens": self._resolve_max_tokens(),
            "logprobs": self._resolve_logprobs(),
            "prompt_logprobs": self._resolve_prompt_logprobs(),
            "cache_salt": self.joined_cache_salt,
            "logit_bias": self._parse_logit_bias(),
            "regex": self._resolve_regex(),
            "json_schema": self._resolve_json_schema(),
        }

        given = {name: value for name, value in values.items() if not _is_unset(name, value)}
        return SamplingParams(**given)

    def _resolve_max_tokens(self) -> int | None:
        if self.max_completion_tokens is not None:
            return self.max_completion_tokens
        return self.max_tokens

    def _resolve_logprobs(self) -> int | None:
        """Returns the number of top logprobs for each output token. Each API asks for them in its own way."""
        return None

    def _resolve_prompt_logprobs(self) -> int | None:
        """Returns the number of top logprobs for each prompt token."""
        return None

    def _resolve_repeat_penalty(self) -> Json:
        """Returns the parameters for llama.cpp's `repeat_penalty`, which covers only the latest tokens."""
        if self.repeat_penalty is None or self.repeat_penalty == self.repetition_penalty:
            return {}
        if self.repetition_penalty is not None:
            raise RequestError("repeat_penalty and repetition_penalty have different values; give one")

        values: Json = {"repetition_penalty": self.repeat_penalty}
        if self.repeat_last_n is None and self.repeat_penalty != 1:
            values["repeat_last_n"] = _LLAMA_CPP_REPEAT_LAST_N
        return values

    def _parse_logit_bias(self) -> dict[int, Any] | None:
        if not self.logit_bias:
            return None
        if len(self.logit_bias) > MAX_BIASES or not all(map(_is_token_id, self.logit_bias)):
            raise RequestError(f"logit_bias must map at most {MAX_BIASES} token ids to numbers from -100 to 100")
        return {int(key): bias for key, bias in self.logit_bias.items()}


def join_cache_salts(first: str | None, *others: str | None) -> str | None:
    """Returns one `cache_salt` for the fields that separate cached prefixes. Different values give different salts.

    A joined salt holds a newline, so a lone salt without one can stay as it is.
    """
    if not any(others) and "\n" not in (first or ""):
        return first or None

    quoted_salts = [repr(salt or "") for salt in (first, *others)]
    return "\n".join(quoted_salts)


def _is_unset(name: str, value: object) -> bool:
    """Says whether a value leaves its sampling parameter at the default."""
    if name in _UNSET_IF_MINUS_ONE and value == -1:
        return True
    if name in _UNSET_IF_EMPTY:
        return not value
    return value is None


def _is_token_id(key: str) -> bool:
    return key.isdecimal() and len(key) <= _MAX_TOKEN_ID_DIGITS
