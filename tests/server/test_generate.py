import json

import pytest

from longstride import LLM, SamplingParams

SAMPLING = {"max_new_tokens": 12, "sampling_seed": 3, "ignore_eos": True}


@pytest.fixture
def http(one_slot):
    return one_slot.http


@pytest.fixture(scope="module")
def llm(folder):
    llm = LLM(folder, context_length=128, threads=1)
    yield llm
    llm.close()


def params(**more):
    return SamplingParams(**{"max_tokens": 12, "seed": 3, "ignore_eos": True} | more)


def whole(http, **body):
    return http.post("/generate", json={"sampling_params": SAMPLING} | body).raise_for_status().json()


def events(http, **body):
    reply = http.post("/generate", json={"sampling_params": SAMPLING, "stream": True} | body)
    *parts, done, rest = reply.raise_for_status().text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(part.removeprefix("data: ")) for part in parts]


@pytest.mark.parametrize(("field", "prompt"), [("text", "the dog"), ("input_ids", [0, 7, 9])])
def test_an_answer_matches_the_library_and_its_events_are_cumulative(http, llm, field, prompt):
    (expected,) = llm.generate(prompt, params())
    as_benchmarks_send = {"lora_path": None, "return_logprob": False, "logprob_start_len": -1, "image_data": None}
    body = {field: prompt, "rid": "mine"} | as_benchmarks_send
    reply = whole(http, **body)
    assert (reply["text"], reply["output_ids"]) == (expected.outputs[0].text, expected.outputs[0].token_ids)
    counts = {"prompt_tokens": len(expected.prompt_token_ids), "completion_tokens": 12}
    ending = {"id": "mine", "finish_reason": {"type": "length", "length": 12}}
    assert reply["meta_info"].items() >= (counts | ending).items()
    *earlier, last = events(http, **body)
    assert len(earlier) > 1
    assert (last["text"], last["output_ids"]) == (reply["text"], reply["output_ids"])
    for part in earlier:
        assert reply["text"].startswith(part["text"]) and part["meta_info"]["finish_reason"] is None
        assert part["output_ids"] == reply["output_ids"][: part["meta_info"]["completion_tokens"]]


def test_a_batch_takes_parameters_for_each_prompt(http, llm):
    lengths, prompts = [9, 2], ["the", "lazy dog"]
    expected = [r.outputs[0].token_ids for r in llm.generate(prompts, [params(max_tokens=n) for n in lengths])]
    body = {"text": prompts, "sampling_params": [SAMPLING | {"max_new_tokens": n} for n in lengths]}
    assert [reply["output_ids"] for reply in whole(http, **body)] == expected
    assert {part["index"]: part["output_ids"] for part in events(http, **body)} == dict(enumerate(expected))


def test_logprobs_of_the_prompt_and_the_answer(http, llm):
    prompt = [0, 7, 9, 11, 13]
    (expected,) = llm.generate(prompt, params(logprobs=2, prompt_logprobs=2))
    body = {"input_ids": prompt, "return_logprob": True, "logprob_start_len": 2, "top_logprobs_num": 2}
    for meta in (whole(http, **body)["meta_info"], events(http, **body)[-1]["meta_info"]):
        assert meta["input_token_logprobs"].pop(0) == [None, 9, None]
        assert meta["input_top_logprobs"].pop(0) is None
        for side, entries in (("input", expected.prompt_logprobs[2:]), ("output", expected.outputs[0].logprobs)):
            assert meta[f"{side}_token_logprobs"] == [[entry.logprob, entry.token, None] for entry in entries]
            assert meta[f"{side}_top_logprobs"] == [[[p, token, None] for token, p in entry.top] for entry in entries]


def test_a_prompt_is_scored_without_an_answer(http, llm):
    (expected,) = llm.generate([0, 7, 9], params(prompt_logprobs=0))
    body = {"input_ids": [0, 7, 9], "return_logprob": True, "logprob_start_len": 0}
    reply = whole(http, **body, sampling_params={"max_new_tokens": 0})
    assert (reply["text"], reply["output_ids"], reply["meta_info"]["completion_tokens"]) == ("", [], 0)
    scores = [score for score, _, _ in reply["meta_info"]["input_token_logprobs"]]
    assert scores == [None, *(entry.logprob for entry in expected.prompt_logprobs)]


def test_n_a_schema_and_a_stop_string(http):
    schema = json.dumps({"enum": ["yes", "no"]})
    replies = whole(http, text="the", sampling_params={"n": 2, "json_schema": schema})
    assert [json.loads(reply["text"]) in ("yes", "no") for reply in replies] == [True, True]
    stopped = whole(http, text="the", sampling_params={"json_schema": '{"const": "yes"}', "stop": "s"})
    assert stopped["text"].strip() == '"ye'
    assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": "s"}


def test_the_events_of_a_long_answer_grow_sparser_and_lose_nothing(http):
    body = {"text": "the", "return_logprob": True, "top_logprobs_num": 20}
    body["sampling_params"] = SAMPLING | {"max_new_tokens": 100}
    parts, expected = events(http, **body), whole(http, **body)
    assert len(parts) < 70
    assert parts[-1]["meta_info"]["output_top_logprobs"] == expected["meta_info"]["output_top_logprobs"]


@pytest.mark.parametrize(
    ("complaint", "body"),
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
def test_bad_requests_get_a_400(http, complaint, body):
    reply = http.post("/generate", json=body)
    assert reply.status_code == 400 and complaint in reply.json()["error"]["message"] and "; or" not in reply.text


def test_the_descriptions_name_the_model_and_its_tokenizer(http, folder):
    names = {"model_path": str(folder), "tokenizer_path": str(folder), "served_model_name": "tiny/model"}
    for route in ("/model_info", "/get_model_info", "/server_info", "/get_server_info"):
        assert http.get(route).json().items() >= names.items()
    assert http.get("/version").json()["version"] == http.get("/server_info").json()["version"]


def test_tokenize_and_detokenize(http, llm):
    text, messages = "the naïve fox", [{"role": "user", "content": "the fox"}]
    tokens = llm.generate(text, params())[0].prompt_token_ids
    assert http.post("/tokenize", json={"prompt": text}).json() == {
        "tokens": tokens,
        "count": len(tokens),
        "max_model_len": 512,
    }
    assert http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()["tokens"] == tokens[1:]
    chat = http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert chat == llm.chat(messages, params())[0].prompt_token_ids
    assert http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "<s>" + text
    assert http.post("/detokenize", json={"tokens": tokens, "skip_special_tokens": True}).json()["text"] == text
    for route, body in (("/tokenize", {}), ("/detokenize", {"tokens": [-1]})):
        assert http.post(route, json=body).status_code == 400
