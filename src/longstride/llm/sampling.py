"""Reads the sampling parameters of a call. It copies them, as the caller may assign to its own at any time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from longstride.config.json_options import parse_json_object
from longstride.config.sampling_params import SamplingParams
from longstride.config.structured_outputs import StructuredOutputsParams, choice_regex
from longstride.errors import LongstrideError, RequestError


def params_for_each_prompt(params: object, num_prompts: int) -> Sequence[SamplingParams]:
    if params is None:
        params = SamplingParams()
    if isinstance(params, SamplingParams):
        return [_checked_copy(params)] * num_prompts

    if isinstance(params, Sequence) and len(params) == num_prompts:
        are_all_params = all(isinstance(each, SamplingParams) for each in params)
        if are_all_params:
            return [_checked_copy(each) for each in params]
    raise RequestError(f"sampling_params must be one SamplingParams, or a list of {num_prompts}: one for each prompt")


def with_priorities(all_params: Sequence[SamplingParams], priorities: object) -> list[SamplingParams]:
    if not isinstance(priorities, Sequence) or len(priorities) != len(all_params):
        raise RequestError(f"priority must be a list of {len(all_params)} integers: one for each prompt")
    return [replace(params, priority=priority) for params, priority in zip(all_params, priorities, strict=True)]


def _checked_copy(params: SamplingParams) -> SamplingParams:
    """Returns a copy whose constraint is in `json_schema`, `regex` or `grammar`, which the front end reads."""
    copy = replace(params)  # this checks the values that were assigned
    if copy.structured_outputs is None:
        return copy
    return replace(copy, structured_outputs=None, **_constraint_field(copy.structured_outputs))


def _constraint_field(given: StructuredOutputsParams) -> dict[str, Any]:
    constraints = (given.json, given.json_object or None, given.regex, given.choice, given.grammar)
    if sum(each is not None for each in constraints) != 1:
        raise RequestError("structured_outputs must have one of json, json_object, regex, choice and grammar")

    if given.choice is not None:
        return {"regex": _regex_of(given.choice)}
    if given.json_object:
        return {"json_schema": {"type": "object"}}
    if isinstance(given.json, str):
        return {"json_schema": _parse_schema(given.json)}
    return {"json_schema": given.json, "regex": given.regex, "grammar": given.grammar}


def _regex_of(choices: object) -> str:
    if not isinstance(choices, list | tuple) or not choices or not all(isinstance(each, str) for each in choices):
        raise RequestError("choice must be a list of at least one string")
    return choice_regex(choices)


def _parse_schema(text: str) -> dict[str, Any]:
    try:
        return parse_json_object("the json of structured_outputs", text)
    except LongstrideError as error:
        raise RequestError(str(error)) from None
