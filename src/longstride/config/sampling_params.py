"""How one request samples and when it stops."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from numbers import Integral
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, InstanceOf

from longstride.config.limits import MAX_PRIORITY, MAX_TOP_LOGPROBS
from longstride.config.structured_outputs import StructuredOutputsParams
from longstride.config.validation import FieldValidator, Rule
from longstride.errors import RequestError

MAX_ALLOWED_TOKENS = 2**18
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 256
MAX_BIAS = 100
MAX_BIASES = 1024
MAX_CHOICES = 128
MAX_GRAMMAR_CHARACTERS = 2**16
MAX_REGEX_CHARACTERS = 2**14  # the time to compile one can grow with the square of its length
MAX_SALT_CHARACTERS = 1024
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 1024

_SEED_STRIDE = 0x9E3779B97F4A7C15  # far from every small number, so that neighbouring seeds share no choice


def _to_python_int(value: object) -> object:
    """Lets NumPy's integers pass as integers. A boolean stays one, and is refused."""
    if not isinstance(value, int) and isinstance(value, Integral):
        return int(value)
    return value


def _require_sequence(value: object) -> object:
    """Pydantic takes any iterable for a list, but values are kept as given, and a generator would be used up."""
    if not isinstance(value, Sequence):
        raise ValueError("not a sequence")
    return value


def _integer(low: int, high: int | None = None) -> Rule:
    span = f"of at least {low}" if high is None else f"from {low} to {high}"
    bounded = Annotated[int, Field(ge=low, le=high), BeforeValidator(_to_python_int)]
    return Rule(f"an integer {span}", validate_as=bounded)


def _number(low: float, high: float) -> Rule:
    return Rule(f"a number from {low} to {high}", ge=low, le=high)


def _text(max_length: int) -> Rule:
    return Rule(f"a string of 1 to {max_length} characters", shows_value=False, min_length=1, max_length=max_length)


def _sequence_of(item_type: Any, *, min_length: int = 0, max_length: int) -> Any:
    limits = Field(strict=False, fail_fast=True, min_length=min_length, max_length=max_length)
    return Annotated[list[item_type], limits, BeforeValidator(_require_sequence)]


# Ids are checked against the vocabulary when a request is built.
_TokenId = Annotated[int | InstanceOf[Integral], Field(union_mode="left_to_right")]
_Bias = Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)] | bool
_StopString = Annotated[str, _text(MAX_STOP_CHARACTERS)]
_BadWord = Annotated[str, _text(MAX_BAD_WORD_CHARACTERS)]

_LOGIT_BIAS = Rule(
    f"a map from at most {MAX_BIASES} token ids to numbers from -{MAX_BIAS} to {MAX_BIAS}",
    validate_as=dict[Any, _Bias],
    shows_value=False,
    strict=False,
    max_length=MAX_BIASES,
)
_STOP = Rule(
    f"a string, or a list of at most {MAX_STOPS} strings, of 1 to {MAX_STOP_CHARACTERS} characters",
    validate_as=Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)] | _sequence_of(_StopString, max_length=MAX_STOPS),
    shows_value=False,
)
_STOP_TOKEN_IDS = Rule(
    f"a list of at most {MAX_STOP_TOKENS} token ids",
    validate_as=_sequence_of(_TokenId, max_length=MAX_STOP_TOKENS),
    shows_value=False,
)
_ALLOWED_TOKEN_IDS = Rule(
    f"a list of 1 to {MAX_ALLOWED_TOKENS} token ids",
    validate_as=_sequence_of(_TokenId, min_length=1, max_length=MAX_ALLOWED_TOKENS),
    shows_value=False,
)
_FORCED_TOKEN_IDS = Rule(
    "a list of at least one token id",
    validate_as=_sequence_of(_TokenId, min_length=1, max_length=sys.maxsize),
    shows_value=False,
)
_BAD_WORDS = Rule(
    f"a list of at most {MAX_BAD_WORDS} strings of 1 to {MAX_BAD_WORD_CHARACTERS} characters",
    validate_as=_sequence_of(_BadWord, max_length=MAX_BAD_WORDS),
    shows_value=False,
)
_JSON_SCHEMA = Rule("a JSON schema, as a dict", validate_as=InstanceOf[Mapping[str, Any]], shows_value=False)
_TRUTH_VALUE = Rule("true or false", validate_as=object)
_STRUCTURED_OUTPUTS = Rule(
    "a StructuredOutputsParams", validate_as=InstanceOf[StructuredOutputsParams], shows_value=False
)


class RequestOutputKind(Enum):
    """What each result of a stream holds."""

    CUMULATIVE = auto()  # the output so far, which is the default
    DELTA = auto()  # what the output has gained
    FINAL_ONLY = auto()  # the whole output, in the only result


@dataclass(kw_only=True, slots=True, unsafe_hash=True)
class SamplingParams:
    """Holds the sampling parameters, limits and constraints of one request. Values are kept as they are given.

    A sampling field left at None takes the value in the model's generation_config.json, and failing that is off.
    The library's users may assign to theirs, so it checks and copies them for each call. Nothing else changes one.
    """

    # The number of completions of the prompt.
    n: Annotated[int, _integer(1, MAX_CHOICES)] = 1
    # None: until the context is full.
    max_tokens: Annotated[int, _integer(1)] | None = None

    # 0 is greedy, and off is 1.
    temperature: Annotated[float, _number(0, 1e6)] | None = None
    # 0 and -1 are off.
    top_k: Annotated[int, _integer(-1)] | None = None
    top_p: Annotated[float, _number(0, 1)] | None = None
    min_p: Annotated[float, _number(0, 1)] | None = None
    # Applies to tokens in the prompt or the output.
    repetition_penalty: Annotated[float, _number(1e-3, 1e3)] | None = None
    # Applies to tokens in the output.
    presence_penalty: Annotated[float, _number(-2, 2)] | None = None
    # Applies to tokens in the output, once for each occurrence.
    frequency_penalty: Annotated[float, _number(-2, 2)] | None = None
    # Added to these tokens' logits.
    logit_bias: Annotated[Mapping[int, float], _LOGIT_BIAS] | None = None
    # None: a fresh one.
    seed: Annotated[int, _integer(-(2**63), 2**64 - 1)] | None = None

    stop: Annotated[str | Sequence[str], _STOP] | None = None
    stop_token_ids: Annotated[Sequence[int], _STOP_TOKEN_IDS] | None = None
    ignore_eos: Annotated[bool, _TRUTH_VALUE] = False

    # Report each output token's log-probability, and those of this many of the likeliest tokens.
    logprobs: Annotated[int, _integer(0, MAX_TOP_LOGPROBS)] | None = None
    # The same for each prompt token after the first.
    prompt_logprobs: Annotated[int, _integer(0, MAX_TOP_LOGPROBS)] | None = None

    # After any reasoning, the output satisfies this schema, matches this regex whole, or follows this GBNF grammar.
    json_schema: Annotated[Mapping[str, Any], _JSON_SCHEMA] | None = None
    regex: Annotated[str, _text(MAX_REGEX_CHARACTERS)] | None = None
    grammar: Annotated[str, _text(MAX_GRAMMAR_CHARACTERS)] | None = None
    # Reasoning is closed after this many tokens.
    thinking_budget: Annotated[int, _integer(0)] | None = None

    # No stop token or stop string ends the output before this many tokens.
    min_tokens: Annotated[int, _integer(0)] = 0
    # All three penalties count only this many latest tokens, as in llama.cpp.
    repeat_last_n: Annotated[int, _integer(-1)] | None = None
    # Never generated, with or without a space before them.
    bad_words: Annotated[Sequence[str], _BAD_WORDS] | None = None
    # Only these are generated.
    allowed_token_ids: Annotated[Sequence[int], _ALLOWED_TOKEN_IDS] | None = None

    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    # None: add them to a text prompt, and not to a chat.
    add_special_tokens: bool | None = None
    # Keep only this many of the prompt's last tokens; -1 keeps all that fit.
    truncate_prompt_tokens: Annotated[int, _integer(-1)] | None = None
    # Only requests with the same salt share cached prefixes.
    cache_salt: Annotated[str, _text(MAX_SALT_CHARACTERS)] | None = None
    # Lower values run first, unless the engine has --enable-priority-scheduling.
    priority: Annotated[int, _integer(-MAX_PRIORITY, MAX_PRIORITY)] | None = None

    # The output is these tokens, with the logprobs that sampling them would have given. It replaces max_tokens.
    forced_token_ids: Annotated[Sequence[int], _FORCED_TOKEN_IDS] | None = None
    # Report the experts that each token was routed to.
    return_routed_experts: bool = False

    # Only the Python library reads these two.
    structured_outputs: Annotated[StructuredOutputsParams, _STRUCTURED_OUTPUTS] | None = None
    output_kind: Annotated[RequestOutputKind, Rule("a RequestOutputKind")] | None = None

    def __post_init__(self) -> None:
        # Every request builds one of these, so only the few fields that it sets go through pydantic.
        for name, default in _DEFAULTS.items():
            value = getattr(self, name)
            if value is not default and value is not None:
                SAMPLING_VALIDATOR.validate(name, value, label=name)

        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1 for as many tokens as fit")
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens}); lower it")
        self._check_single_constraint()

    @property
    def stop_strings(self) -> tuple[str, ...]:
        if not self.stop:
            return ()
        if isinstance(self.stop, str):
            return (self.stop,)
        return tuple(self.stop)

    def split_choices(self) -> list[Self]:
        """Returns the parameters of each of the `n` completions. The first is the completion that n=1 gives."""
        if self.n in (1, None):
            return [self]
        return [replace(self, n=1, seed=self._choice_seed(index)) for index in range(self.n)]

    def _choice_seed(self, index: int) -> int | None:
        if self.seed is None:
            return None
        return (int(self.seed) + index * _SEED_STRIDE) % 2**64

    def _check_single_constraint(self) -> None:
        constraints = {
            "a JSON schema": self.json_schema,
            "a regex": self.regex,
            "a grammar": self.grammar,
            "structured_outputs": self.structured_outputs,
        }
        given = [kind for kind, value in constraints.items() if value is not None]
        if len(given) > 1:
            raise RequestError(f"an output cannot be constrained by both {given[0]} and {given[1]}; give one")


_DEFAULTS = {field.name: field.default for field in fields(SamplingParams)}
SAMPLING_VALIDATOR = FieldValidator(SamplingParams, RequestError)
