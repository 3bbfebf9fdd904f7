"""What the peers' fields, and the SDKs' blocks and items, do to a prompt and its reply."""

import json

import anthropic
import openai
import pytest
from openai.types.chat import ChatCompletionChunk

from longstride.engine.protocol import EngineError, EngineOutput, ErrorCode
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.server.anthropic.protocol import MessagesBody
from longstride.server.openai.formatter import ChatWording, CompletionWording
from longstride.server.openai.protocol import ChatBody, CompletionBody
from tests.frontend.agents import xml_call

USER = {"role": "user", "content": "the fox"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
SCHEMA = {"properties": {"x": {"const": 1}}, "required": ["x"]}
ROUTES = {
    "/v1/completions": {"prompt": "the fox", "max_tokens": 60},
    "/v1/chat/completions": {"messages": [USER], "max_tokens": 60},
    "/v1/responses": {"input": "the fox", "max_output_tokens": 60},
    "/v1/messages": {"messages": [USER], "max_tokens": 60},
    "/generate": {"text": "the fox"},
}


def post(agent, route, script="1", **fields):
    agent.director.says(script)
    return agent.http.post(route, json=ROUTES.get(route, {}) | fields)


def reply(agent, route, script="1", **fields):
    response = post(agent, route, script, **fields)
    assert response.status_code == 200, response.text
    if not fields.get("stream"):
        return response.json()
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def params(**fields):
    return CompletionBody.model_validate({"prompt": "a"} | fields).params()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("field", ["lora_path", "custom_logit_processor", "prompt_embeds", "token_ids_logprob"])
def test_a_field_that_would_change_the_reply_is_refused_unless_null(agent, route, field):
    refused = post(agent, route, **{field: "x"})
    assert refused.status_code == 400 and f"{field} is not supported: " in refused.json()["error"]["message"]
    assert post(agent, route, **{field: None}).status_code == 200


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
def test_the_peers_spellings(fields, expected):
    assert {name: getattr(params(**fields), name) for name in expected} == expected


def test_each_salt_and_key_has_its_own_prefixes():
    pairs = [("a", None), (None, "a"), ("a", "a"), ("a", "b"), ("'a'\n'b'", None), (None, None)]
    assert len({params(cache_salt=salt, extra_key=key).cache_salt for salt, key in pairs}) == len(pairs)


def test_a_schema_holds_beside_json_object(agent):
    fields = {"response_format": {"type": "json_object"}, "guided_json": SCHEMA}
    assert json.loads(reply(agent, "/v1/completions", "7", **fields)["choices"][0]["text"]) == {"x": 1}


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
def test_two_demands_that_cannot_both_hold_are_refused(fields):
    with pytest.raises(ValueError, match=r"give (one|only)"):
        params(**fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_scored_in_the_form_of_vllm(agent, stream):
    echoed = reply(agent, "/v1/completions", echo=True, logprobs=2, max_tokens=0, return_tokens_as_token_ids=True)
    expected, ids = echoed["choices"][0]["logprobs"], agent.director.prompt_ids
    assert expected["tokens"] == [f"token_id:{token}" for token in ids]
    result = reply(agent, "/v1/completions", prompt_logprobs=2, return_token_ids=True, stream=stream, rid="mine")
    first = result[0] if stream else result
    (choice,) = first["choices"]
    assert (first["id"], choice["prompt_token_ids"], choice["prompt_logprobs"][0]) == ("cmpl-mine", ids, None)
    for token, scores, top in zip(ids[1:], choice["prompt_logprobs"][1:], expected["top_logprobs"][1:], strict=True):
        assert {f"token_id:{key}": score["logprob"] for key, score in scores.items()} == top
        assert str(token) in scores and {1, 2} <= {score["rank"] for score in scores.values()}

    result = reply(agent, "/v1/chat/completions", prompt_logprobs=0, stream=stream)
    (scored,) = [each["prompt_logprobs"] for each in (result if stream else [result]) if "prompt_logprobs" in each]
    assert [int(token) for scores in scored[1:] for token in scores] == agent.director.prompt_ids[1:]


@pytest.mark.parametrize("script", ["so\n</think>\n\nk té", f"</think>k té{xml_call('f')}", "</think>k té"])
def test_responses_gives_the_logprobs_of_its_text_alone(agent, script):
    fields = {"top_logprobs": 2, "tools": [{"type": "function", "name": "f"}]}
    whole = reply(agent, "/v1/responses", script, **fields)
    (part,) = [item["content"][0] for item in whole["output"] if item["type"] == "message"]
    assert bytes(byte for entry in part["logprobs"] for byte in entry["bytes"]).decode() == part["text"] == "k té"
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {2}
    events = reply(agent, "/v1/responses", script, stream=True, **fields)
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    (done,) = [event for event in events if event["type"] == "response.output_text.done"]
    assert [entry for delta in deltas for entry in delta["logprobs"]] == done["logprobs"] == part["logprobs"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_reasoning_can_be_left_out_of_a_reply(agent, route, stream):
    fields = {"thinking": {"type": "adaptive"}, "stream": stream}
    assert "\\u00e9" in post(agent, route, "é</think>1", **fields).text
    assert "\\u00e9" not in json.dumps(reply(agent, route, "é</think>1", include_reasoning=False, **fields))


def test_omitted_thinking_returns_to_the_prompt_through_its_signature(agent):
    thinking = {"type": "adaptive", "display": "omitted"}
    content = reply(agent, "/v1/messages", "a secret</think>1", thinking=thinking)["content"]
    assert content[0]["thinking"] == ""
    reply(agent, "/v1/messages", messages=[USER, {"role": "assistant", "content": content}])
    assert "<think>\na secret\n</think>" in agent.director.prompt


def test_anthropics_effort_reaches_the_template_and_leaves_thinking_off():
    chat = MessagesBody.model_validate({"messages": [USER], "output_config": {"effort": "low"}}).chat()
    assert chat.variables == {"enable_thinking": False, "reasoning_effort": "low"}


SEARCH_RESULT = {"type": "search_result", "source": "u", "title": "T", "content": [{"type": "text", "text": "at 6"}]}
DOCUMENT = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "at 6"}}


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        (SEARCH_RESULT, "user:<search_result>\nsource: u\ntitle: T\nat 6\n</search_result>"),
        (DOCUMENT, "user:<document>\ntitle: T\nat 6\n</document>"),
        ({"type": "tool_result", "content": [SEARCH_RESULT]}, "tool:<search_result>\nsource: u\ntitle: T\nat 6\n"),
        ({"type": "tool_result", "content": [DOCUMENT]}, "tool:<document>\ntitle: T\nat 6\n"),
        ({"type": "tool_result", "is_error": True}, "tool:Error: the tool failed"),
        ({"type": "tool_result", "is_error": True, "content": "no file"}, "tool:Error: no file"),
        ({"type": "tool_result", "content": [IMAGE]}, "tool:[The tool returned an image"),
        ({"type": "tool_result", "content": [{"type": "document", "source": {"type": "url"}}]}, "returned a file"),
    ],
)
def test_anthropics_blocks_reach_the_prompt(agent, block, shown):
    reply(agent, "/v1/messages", messages=[{"role": "user", "content": [block]}])
    assert shown in agent.director.prompt


def test_a_compaction_block_replaces_the_history_before_it(agent):
    compacted = {"role": "assistant", "content": [{"type": "compaction", "content": "a summary"}]}
    reply(agent, "/v1/messages", messages=[USER, compacted, {"role": "user", "content": "go on"}])
    assert agent.director.prompt.startswith("<|turn|>user:a summary</s><|turn|>user:go on</s>")


def test_a_garbled_call_is_no_valid_input(agent):
    script = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2"
    (call,) = reply(agent, "/v1/messages", script, tools=[{"name": "f"}], max_tokens=200)["content"]
    assert list(call["input"]) == ["INVALID_JSON"]


def test_an_image_in_a_functions_output_becomes_a_note_and_input_is_counted(agent):
    items = [USER, {"type": "function_call_output", "output": [{"type": "input_image", "image_url": "data:"}]}]
    reply(agent, "/v1/responses", input=items)
    assert "tool:[The tool returned an image" in agent.director.prompt
    assert agent.client.responses.input_tokens.count(input=items).input_tokens == len(agent.director.prompt_ids)


@pytest.mark.parametrize(
    ("route", "fields", "reason"),
    [
        ("/v1/responses", {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "is encrypted"),
        ("/v1/responses", {"input": [{"type": "daydream_call"}]}, "input[0] has the unknown type 'daydream_call'"),
        ("/v1/responses", {"tools": [{"type": "file_search"}]}, "runs no tools"),
        ("/v1/messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "describe it as a function"),
        ("/v1/messages", {"messages": [USER | {"content": [DOCUMENT | {"source": {"type": "url"}}]}]}, "only text"),
        ("/v1/chat/completions", {"messages": [{"role": "function", "content": ""}]}, "older form"),
        ("/v1/chat/completions", {"stop_regex": "a"}, "only at a stop string"),
    ],
)
def test_refusals_give_their_real_reason(agent, route, fields, reason):
    refused = post(agent, route, **fields)
    assert refused.status_code == 400 and reason in refused.json()["error"]["message"]


def test_tokenize_takes_the_fields_of_each_peer(agent):
    ids = reply(agent, "/tokenize", prompt="the fox", add_special_tokens=False)["tokens"]
    assert reply(agent, "/tokenize", content="the fox")["tokens"] == ids
    with_bos = reply(agent, "/tokenize", prompt="the fox")["tokens"]
    assert reply(agent, "/tokenize", content="the fox", add_special=True)["tokens"] == with_bos != ids
    assert reply(agent, "/tokenize", prompt="the fox", truncate_prompt_tokens=1)["tokens"] == ids[-1:]
    both = reply(agent, "/tokenize", content="the fox", with_pieces=True, return_token_strs=True)
    assert "".join(token["piece"] for token in both["tokens"]) == "".join(both["token_strs"]) == "the fox"
    assert reply(agent, "/detokenize", tokens=with_bos, skip_special_tokens=True)["content"] == "the fox"
    fields = {"messages": [USER], "documents": [{"title": "T", "text": "at 6"}], "add_special_tokens": True}
    reply(agent, "/v1/chat/completions", **fields)
    assert reply(agent, "/tokenize", **fields)["tokens"] == agent.director.prompt_ids
    assert "at 6" in agent.director.prompt


def test_running_usage_reads_only_the_choice_that_grew(agent):
    class Watched(OutputState):
        reads = 0

        def __init__(self):
            self.prompt_token_ids, self.num_cached_tokens = [1, 2], 1

        def __getattribute__(self, name):
            Watched.reads += 1
            return super().__getattribute__(name)

    body = CompletionBody.model_validate({"prompt": ["a"] * 2048, "stream_options": {"continuous_usage_stats": True}})
    answers = [Watched() for _ in body.prompts]
    wording = CompletionWording(body, answers, agent.front_end, "any")
    chunks = [wording.chunk(OutputDelta(answer, num_output_tokens=count)) for count in (1, 3) for answer in answers]
    usage = json.loads(chunks[-1][6:])["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (2 * 2048, 3 * 2048)
    assert usage["prompt_tokens_details"]["cached_tokens"] == 2048 and Watched.reads < 10 * len(chunks)


def test_a_chats_keep_alive_is_an_empty_chunk_of_an_unfinished_choice(agent):
    body = ChatBody.model_validate({"messages": [USER], "n": 2, "stream": True})
    answers = agent.front_end.inputs.prepare(body.chat(), body.sampling_params())
    wording = ChatWording(body, answers, agent.front_end, "any")
    wording.chunk(OutputDelta(answers[0], finish_reason="stop"))
    (choice,) = ChatCompletionChunk.model_validate_json(wording.keep_alive()[6:]).choices
    assert (choice.index, choice.delta.content, choice.finish_reason) == (1, "", None)


@pytest.fixture
def failing(agent, monkeypatch):
    """The engine fails each request at its first token, as it does one whose logits are not finite."""

    outputs = agent.front_end.client.outputs
    error = EngineError(ErrorCode.NON_FINITE_LOGITS, "the logits are NaN")

    def failed_outputs():
        request_ids = [output.request_id for output in outputs()]
        for request_id in request_ids:
            agent.front_end.client.abort(request_id)
        return [EngineOutput(request_id, [], finish_reason="error", error=error) for request_id in request_ids]

    monkeypatch.setattr(agent.front_end.client, "outputs", failed_outputs)
    agent.director.says("12")
    return agent


@pytest.mark.parametrize("route", ROUTES)
def test_a_failed_request_is_the_servers_error_whole_or_streamed(failing, route):
    kind = "api_error" if route == "/v1/messages" else "server_error"
    whole = post(failing, route, "12")
    error = whole.json()["error"]
    assert (whole.status_code, error["type"]) == (500, kind) and "NaN" in error["message"]
    last = reply(failing, route, "12", stream=True)[-1]
    if route == "/v1/responses":
        assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", kind)
    else:
        assert last["error"] == error


def test_the_sdks_raise_for_a_failed_stream(failing):
    with pytest.raises(openai.APIError, match="NaN"):
        list(failing.client.chat.completions.create(model="any", messages=[USER], stream=True))
    client = anthropic.Anthropic(base_url=failing.url, api_key="unused", max_retries=0)
    with client, pytest.raises(anthropic.APIError, match="NaN"):
        list(client.messages.create(model="any", max_tokens=9, messages=[USER], stream=True))
