"""The sampling fields of OpenAI, vLLM, SGLang and llama-server become one `SamplingParams`. No model runs here."""

import pytest

from longstride.server.openai.protocol import CompletionRequest

SCHEMA = {"properties": {"x": {"const": 1}}, "required": ["x"]}


def to_params(**fields):
    request = CompletionRequest.model_validate({"prompt": "a", **fields})
    return request.to_sampling_params()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"n_predict": -1}, {"max_tokens": None}),
        ({"min_new_tokens": 2, "no_stop_trim": True}, {"min_tokens": 2, "include_stop_str_in_output": True}),
        ({"repeat_penalty": 1.5}, {"repetition_penalty": 1.5, "repeat_last_n": 64}),
        ({"repeat_penalty": 1.5, "repeat_last_n": 8}, {"repetition_penalty": 1.5, "repeat_last_n": 8}),
        ({"repetition_penalty": 1.5}, {"repetition_penalty": 1.5, "repeat_last_n": None}),
        ({"grammar": "", "ebnf": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
        ({"grammar": "", "bad_words": [], "allowed_token_ids": []}, {"grammar": None, "allowed_token_ids": None}),
        ({"thinking": {"budget_tokens": None}, "reasoning": {"max_tokens": 5}}, {"thinking_budget": 5}),
        ({"json_schema": SCHEMA, "guided_json": SCHEMA}, {"json_schema": SCHEMA}),
    ],
)
def test_an_alias_sets_its_parameter(fields, expected):
    params = to_params(**fields)
    for name, value in expected.items():
        assert getattr(params, name) == value


def test_each_pair_of_cache_salt_and_extra_key_has_a_salt_of_its_own():
    pairs = [("a", None), (None, "a"), ("a", "a"), ("a", "b"), ("'a'\n'b'", None), (None, None)]
    salts = set()
    for cache_salt, extra_key in pairs:
        params = to_params(cache_salt=cache_salt, extra_key=extra_key)
        salts.add(params.cache_salt)
    assert len(salts) == len(pairs)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object"}, "guided_json": {"type": "array"}},
        {"response_format": {"type": "json_object"}, "guided_regex": "a"},
        {"response_format": {"type": "json_schema", "schema": {}}, "guided_json": SCHEMA},
        {"json_schema": {"type": "array"}, "structured_outputs": {"json": SCHEMA}},
        {"structured_outputs": {"json_object": True, "regex": "a"}},
        {"regex": "a", "guided_regex": "b"},
        {"guided_choice": ["a"], "grammar": 'root ::= "b"'},
        {"stop": "a", "stop_sequences": ["b"]},
    ],
)
def test_two_fields_that_cannot_both_hold_are_refused(fields):
    with pytest.raises(ValueError, match=r"give (one|only)"):
        to_params(**fields)
