"""/generate gives what the Python API gives, in SGLang's form."""

import json

import pytest

from longstride import SamplingParams
from tests.server.raw_requests import assert_refused

SAMPLING = {"max_new_tokens": 12, "sampling_seed": 3, "ignore_eos": True}

# SGLang's benchmark sends these with every request.
BENCHMARK_FIELDS = {"lora_path": None, "return_logprob": False, "logprob_start_len": -1, "image_data": None}


def library_params(max_tokens=12, **fields):
    """Returns `SAMPLING` as the Python API takes it."""
    return SamplingParams(max_tokens=max_tokens, seed=3, ignore_eos=True, **fields)


def generate(http, **fields):
    response = http.post("/generate", json={"sampling_params": SAMPLING, **fields})
    return response.raise_for_status().json()


def stream_events(http, **fields):
    response = http.post("/generate", json={"sampling_params": SAMPLING, "stream": True, **fields})
    *events, terminator, rest = response.raise_for_status().text.split("\n\n")
    assert terminator == "data: [DONE]"
    assert rest == ""
    return [json.loads(event.removeprefix("data: ")) for event in events]


def to_triples(entries):
    return [[entry.logprob, entry.token, None] for entry in entries]


def to_top_triples(entry):
    return [[logprob, token, None] for token, logprob in entry.top]


@pytest.mark.parametrize(("field", "prompt"), [("text", "the dog"), ("input_ids", [0, 7, 9])])
def test_an_output_matches_the_library_and_its_events_are_cumulative(http, llm, field, prompt):
    (expected,) = llm.generate(prompt, library_params())
    fields = {field: prompt, "rid": "mine", **BENCHMARK_FIELDS}

    result = generate(http, **fields)
    assert result["text"] == expected.outputs[0].text
    assert result["output_ids"] == expected.outputs[0].token_ids
    expected_meta_info = {
        "id": "mine",
        "prompt_tokens": len(expected.prompt_token_ids),
        "completion_tokens": 12,
        "finish_reason": {"type": "length", "length": 12},
    }
    assert result["meta_info"].items() >= expected_meta_info.items()

    *earlier_events, last_event = stream_events(http, **fields)
    assert len(earlier_events) > 1
    assert last_event["text"] == result["text"]
    assert last_event["output_ids"] == result["output_ids"]
    for event in earlier_events:
        num_tokens = event["meta_info"]["completion_tokens"]
        assert event["output_ids"] == result["output_ids"][:num_tokens]
        assert result["text"].startswith(event["text"])
        assert event["meta_info"]["finish_reason"] is None


def test_a_batch_takes_sampling_params_for_each_prompt(http, llm):
    prompts = ["the", "lazy dog"]
    library_results = llm.generate(prompts, [library_params(9), library_params(2)])
    expected = [result.outputs[0].token_ids for result in library_results]
    fields = {
        "text": prompts,
        "sampling_params": [SAMPLING | {"max_new_tokens": 9}, SAMPLING | {"max_new_tokens": 2}],
    }

    results = generate(http, **fields)
    assert [result["output_ids"] for result in results] == expected

    last_output_ids = {event["index"]: event["output_ids"] for event in stream_events(http, **fields)}
    assert last_output_ids == dict(enumerate(expected))


def test_the_logprobs_of_the_prompt_and_the_output_match_the_library(http, llm):
    prompt = [0, 7, 9, 11, 13]
    (expected,) = llm.generate(prompt, library_params(logprobs=2, prompt_logprobs=2))
    prompt_entries = expected.prompt_logprobs[3:]
    output_entries = expected.outputs[0].logprobs

    fields = {"input_ids": prompt, "return_logprob": True, "logprob_start_len": 2, "top_logprobs_num": 2}
    for result in (generate(http, **fields), stream_events(http, **fields)[-1]):
        meta_info = result["meta_info"]
        assert meta_info["input_token_logprobs"] == [[None, 9, None], *to_triples(prompt_entries)]
        assert meta_info["input_top_logprobs"] == [None, *map(to_top_triples, prompt_entries)]
        assert meta_info["output_token_logprobs"] == to_triples(output_entries)
        assert meta_info["output_top_logprobs"] == list(map(to_top_triples, output_entries))


def test_a_prompt_is_scored_without_an_output(http, llm):
    prompt = [0, 7, 9]
    (expected,) = llm.generate(prompt, library_params(prompt_logprobs=0))
    result = generate(
        http,
        input_ids=prompt,
        return_logprob=True,
        logprob_start_len=0,
        sampling_params={"max_new_tokens": 0},
    )

    assert result["text"] == ""
    assert result["output_ids"] == []
    assert result["meta_info"]["completion_tokens"] == 0
    assert result["meta_info"]["input_token_logprobs"] == [[None, 0, None], *to_triples(expected.prompt_logprobs[1:])]


def test_each_of_n_results_follows_the_schema(http):
    schema = json.dumps({"enum": ["yes", "no"]})
    results = generate(http, text="the", sampling_params={"n": 2, "json_schema": schema})
    assert len(results) == 2
    for result in results:
        assert json.loads(result["text"]) in ("yes", "no")


def test_the_finish_reason_names_the_stop_string(http):
    result = generate(http, text="the", sampling_params={"json_schema": '{"const": "yes"}', "stop": "s"})
    assert result["text"].strip() == '"ye'
    assert result["meta_info"]["finish_reason"] == {"type": "stop", "matched": "s"}


def test_the_events_of_a_long_output_grow_sparser_and_lose_nothing(http):
    fields = {
        "text": "the",
        "return_logprob": True,
        "top_logprobs_num": 20,
        "sampling_params": SAMPLING | {"max_new_tokens": 100},
    }
    events = stream_events(http, **fields)
    result = generate(http, **fields)
    assert len(events) < 70
    assert events[-1]["meta_info"]["output_top_logprobs"] == result["meta_info"]["output_top_logprobs"]


@pytest.mark.parametrize(
    ("reason", "body"),
    [
        ("text or input_ids", {}),
        ("text or input_ids", {"text": []}),
        ("text or input_ids", {"text": "a", "input_ids": [1]}),
        ("only text", {"text": "a", "image_data": "cat.png"}),
        ("token", {"input_ids": [[1], [10**6]]}),
        ("one for each", {"text": ["a", "b"], "sampling_params": [{}]}),
        ("temperature", {"text": "a", "sampling_params": {"temperature": -1}}),
        ("sampling_params.stop_regex is not supported", {"text": "a", "sampling_params": {"stop_regex": "a"}}),
    ],
)
def test_a_bad_request_gets_a_400_with_one_reason(http, reason, body):
    response = http.post("/generate", json=body)
    assert_refused(response, reason)
    assert "; or" not in response.text


def test_the_info_routes_name_the_model_and_its_tokenizer(http, folder):
    names = {"model_path": str(folder), "tokenizer_path": str(folder), "served_model_name": "tiny/model"}
    for route in ("/model_info", "/get_model_info", "/server_info", "/get_server_info"):
        assert http.get(route).json().items() >= names.items()

    version = http.get("/version").json()["version"]
    assert http.get("/server_info").json()["version"] == version
