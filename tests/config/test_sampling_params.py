"""Sampling parameters take NumPy's numbers and any sequence, keep them as given, and behave as a dataclass."""

from dataclasses import replace
from types import MappingProxyType

import numpy as np
import pytest

from longstride import LongstrideError, SamplingParams


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", None),
        ("max_tokens", np.int64(5)),
        ("temperature", 1),
        ("temperature", np.float32(0.5)),
        ("seed", np.uint64(2**64 - 1)),
        ("stop", ""),
        ("stop", ("a", "b")),
        ("stop_token_ids", [np.int32(7), 8]),
        ("allowed_token_ids", range(10)),
        ("logit_bias", MappingProxyType({np.int64(3): np.float32(-100)})),
        ("json_schema", MappingProxyType({})),
        ("ignore_eos", 1),
    ],
    ids=str,
)
def test_a_value_is_kept_as_it_was_given(name, value):
    params = SamplingParams(**{name: value})
    assert getattr(params, name) is value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 129),
        ("n", True),
        ("max_tokens", 2.0),
        ("max_tokens", "2"),
        ("min_tokens", np.int64(-1)),
        ("temperature", "0.5"),
        ("temperature", False),
        ("top_p", float("nan")),
        ("seed", -(2**63) - 1),
        ("stop", ["a"] * 65),
        ("stop", "a" * 257),
        ("stop_token_ids", iter([1])),
        ("stop_token_ids", [1.0]),
        ("allowed_token_ids", []),
        ("allowed_token_ids", range(10**12)),
        ("bad_words", "word"),
        ("bad_words", [""]),
        ("logit_bias", {1: "1"}),
        ("logit_bias", dict.fromkeys(range(1025), 1)),
        ("json_schema", "{}"),
        ("regex", ""),
        ("skip_special_tokens", 0),
        ("truncate_prompt_tokens", 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_wrong_value_is_a_value_error_of_one_line_that_names_its_field(name, value):
    with pytest.raises(LongstrideError, match=rf"\A{name} must be .*\Z") as raised:
        SamplingParams(**{name: value})
    assert isinstance(raised.value, ValueError)


def test_a_lone_surrogate_is_refused_as_such():
    """It could not be encoded for an engine in another process."""
    with pytest.raises(LongstrideError, match=r"cache_salt .* lone surrogate"):
        SamplingParams(cache_salt="\ud800")


def test_an_error_does_not_show_the_cache_salt():
    with pytest.raises(LongstrideError, match="cache_salt") as raised:
        SamplingParams(cache_salt="s3cret" * 200)
    assert "s3cret" not in str(raised.value)
    assert raised.value.__context__ is None


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"min_tokens": 3, "max_tokens": 2}, r"min_tokens \(3\) exceeds max_tokens \(2\)"),
        ({"json_schema": {}, "regex": "a"}, "both a JSON schema and a regex"),
    ],
)
def test_fields_that_contradict_each_other_are_refused(fields, cause):
    with pytest.raises(LongstrideError, match=cause):
        SamplingParams(**fields)


def test_params_are_comparable_hashable_and_replaceable():
    params = SamplingParams(seed=1, stop=("a",))
    same = replace(SamplingParams(stop=("a",)), seed=1)
    assert params == same
    assert hash(params) == hash(same)
    assert params != replace(params, seed=2)

    with pytest.raises(AttributeError):
        params.colour = "red"
    with pytest.raises(LongstrideError, match="top_p"):
        replace(params, top_p=2)
    with pytest.raises(TypeError, match="colour"):
        SamplingParams(colour="red")


def test_each_choice_has_its_own_seed_and_the_first_has_the_requests():
    choices = SamplingParams(n=3, seed=5).split_choices()
    assert choices[0] == SamplingParams(seed=5)
    assert len({choice.seed for choice in choices}) == 3
