"""The fields of a request that become its SamplingParams. Types are checked here, and ranges there."""

from dataclasses import fields
from typing import Any

from pydantic import Field

from longstride.config.sampling_params import MAX_BIASES, MAX_REGEX_CHARACTERS, SamplingParams
from longstride.errors import RequestError
from longstride.frontend.schemas.inspection import LENIENT, Schema
from longstride.frontend.schemas.json_values import parse_json
from longstride.server.common.encoding import Json
from longstride.server.json_object import Items, Strict, spelled

_LLAMA_CPP_PENALTY_WINDOW = 64
_ESCAPES = {ord(mark): f"\\{mark}" for mark in r"\.+*?()|[]{}^$"}


class SamplingBody(Strict):
    """A field with the name of one in SamplingParams is passed on as it is."""

    n: int = spelled("n", "n_cmpl", default=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = spelled(
        "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"
    )
    min_tokens: int | None = spelled("min_tokens", "min_new_tokens")
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = spelled("seed", "sampling_seed")
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] = Field(default_factory=dict)
    bad_words: Items[str] | None = None
    allowed_token_ids: Items[int] | None = None
    stop: str | Items[str] | None = spelled("stop", "stop_sequences")
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool | None = spelled("include_stop_str_in_output", "no_stop_trim")
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    extra_key: str | None = None
    response_format: Json | None = spelled("response_format", "text.format", "output_config.format", "output_format")
    structured_outputs: Json | None = None
    json_object: bool | None = spelled("structured_outputs.json_object")
    json_schema: Json | str | None = spelled("json_schema", "guided_json", "structured_outputs.json")
    regex: str | None = spelled("regex", "guided_regex", "structured_outputs.regex")
    choice: Items[str] | None = spelled("guided_choice", "structured_outputs.choice")
    grammar: str | None = spelled("grammar", "guided_grammar", "ebnf", "structured_outputs.grammar")
    thinking_budget: int | None = spelled(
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

    def sampling_params(self) -> SamplingParams:
        values: Json = {field.name: getattr(self, field.name, None) for field in fields(SamplingParams)}
        if self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
        for name in ("max_tokens", "thinking_budget", "seed"):
            if values[name] == -1:
                values[name] = None
        for name in ("grammar", "bad_words", "allowed_token_ids"):
            values[name] = values[name] or None
        values |= self._llama_cpp_penalty()
        values |= self._logprob_counts()
        values["cache_salt"] = joined_salt(self.cache_salt, self.extra_key)
        values["logit_bias"] = self._biases()
        values["regex"] = self._regex()
        values["json_schema"] = self._schema()
        return SamplingParams(**{name: value for name, value in values.items() if value is not None})

    def _logprob_counts(self) -> dict[str, int | None]:
        """`logprobs` and `prompt_logprobs`, which each API asks for in its own way."""
        return {"logprobs": None, "prompt_logprobs": None}

    def _llama_cpp_penalty(self) -> Json:
        """`repeat_penalty` has its meaning in llama.cpp, where it covers only the latest tokens."""
        if self.repeat_penalty is None or self.repeat_penalty == self.repetition_penalty:
            return {}
        if self.repetition_penalty is not None:
            raise RequestError("repeat_penalty and repetition_penalty have different values; give one")
        if self.repeat_last_n is not None or self.repeat_penalty == 1:
            return {"repetition_penalty": self.repeat_penalty}
        return {"repetition_penalty": self.repeat_penalty, "repeat_last_n": _LLAMA_CPP_PENALTY_WINDOW}

    def _biases(self) -> dict[int, Any] | None:
        if len(self.logit_bias) > MAX_BIASES or not all(key.isdecimal() and len(key) < 16 for key in self.logit_bias):
            raise RequestError(f"logit_bias must map at most {MAX_BIASES} token ids to numbers from -100 to 100")
        return {int(key): bias for key, bias in self.logit_bias.items()} or None

    def _regex(self) -> str | None:
        if self.choice is None:
            return self.regex
        size = len(self.choice) + sum(map(len, self.choice))
        if self.regex is not None or not self.choice or size > MAX_REGEX_CHARACTERS:
            raise RequestError(f"choice must list strings, of at most {MAX_REGEX_CHARACTERS} characters, and no regex")
        return "|".join(choice.translate(_ESCAPES) for choice in self.choice)

    def _format_schema(self) -> tuple[Json, Json] | None:
        """The schema in `response_format`, and the object that holds it."""
        match self.response_format or {}:
            case {"json_schema": {"schema": dict(schema)} as holder} | (
                {"type": "json_schema" | "json_object", "schema": dict(schema)} as holder
            ):
                return schema, holder
        return None

    def _schema(self) -> Schema | None:
        """One schema that keeps every demand for JSON in the request."""
        constraints = (self.json_object, self.json_schema, self.regex, self.choice, self.grammar)
        if self.structured_outputs and all(constraint is None for constraint in constraints):
            raise RequestError("structured_outputs must have json, json_object, regex, choice or grammar")
        schema = self._own_schema()
        format_type = self.response_format.get("type") if self.response_format else "text"
        if stated := self._format_schema():
            format_schema, holder = stated
            if schema not in (None, format_schema):
                raise RequestError("response_format has one JSON schema and another field a different one; give one")
            if schema is None:
                schema = format_schema | LENIENT if holder.get("strict") is False else format_schema
        elif format_type not in ("text", "json_object"):
            raise RequestError("response_format must have the type text, json_object, or json_schema with a schema")
        if self.json_object or (format_type == "json_object" and not stated):
            return _objects_only(schema or {})
        return schema

    def _own_schema(self) -> Schema | None:
        if not isinstance(self.json_schema, str):
            return self.json_schema
        try:
            schema = parse_json(self.json_schema)
        except ValueError as error:
            raise RequestError(f"json_schema is not JSON ({error}); mend it") from None
        if not isinstance(schema, dict):
            raise RequestError("json_schema must be a JSON schema, which is an object")
        return schema


def joined_salt(*salts: str | None) -> str | None:
    """One `cache_salt` for the fields that separate cached prefixes. Different values give different salts."""
    first, *others = salts
    if not any(others) and "\n" not in (first or ""):
        return first or None
    return "\n".join(repr(salt or "") for salt in salts)


def _objects_only(schema: Schema) -> Schema:
    types = schema.get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise RequestError("json_object asks for an object, and the JSON schema allows none; give only the schema")
    return {**schema, "type": "object"}
