"""/v1/chat/completions gives what the Python API gives, whole or streamed."""

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.openai.seeded import WITH_STREAM_USAGE, seeded_params, seeded_request

ROUTE = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "the quick fox"}]


def get_usage(server, **fields):
    response = server.http.post(ROUTE, json={"messages": MESSAGES, "ignore_eos": True, **fields})
    return response.json()["usage"]


def library_outputs(llm, **fields):
    (result,) = llm.chat(MESSAGES, seeded_params(**fields))
    return result.outputs


@pytest.mark.parametrize("finish_reason", ["length", "stop"])
def test_a_chat_completion_matches_the_library_whole_and_streamed(server, llm, finish_reason):
    stop = None
    if finish_reason == "stop":
        (unstopped,) = library_outputs(llm)
        stop = [unstopped.text[8:11]]
    (output,) = library_outputs(llm, logprobs=3, stop=stop)

    request = seeded_request(messages=MESSAGES, logprobs=True, top_logprobs=3, stop=stop)
    completion = server.client.chat.completions.create(**request)
    ChatCompletion.model_validate(completion.to_dict())
    (choice,) = completion.choices
    assert choice.message.content == output.text
    assert choice.token_ids == output.token_ids
    assert choice.finish_reason == finish_reason
    assert completion.usage.completion_tokens == len(output.token_ids)

    for entry, expected in zip(choice.logprobs.content, output.logprobs, strict=True):
        assert entry.logprob == expected.logprob
        assert bytes(entry.bytes) == server.front_end.tokenizer.token_bytes(expected.token)
        assert [top.logprob for top in entry.top_logprobs] == [logprob for _, logprob in expected.top]

    role_chunk, *chunks, usage_chunk = server.client.chat.completions.create(**request, **WITH_STREAM_USAGE)
    assert role_chunk.choices[0].delta.role == "assistant"
    assert usage_chunk.usage == completion.usage
    assert chunks[-1].choices[0].finish_reason == finish_reason

    streamed_text = ""
    streamed_logprobs = []
    for chunk in chunks:
        streamed = ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0]
        streamed_text += streamed.delta.content
        streamed_logprobs += streamed.logprobs.content
    assert streamed_text == output.text
    assert streamed_logprobs == choice.logprobs.content


def test_n_streamed_choices_match_the_library(server, llm):
    request = seeded_request(messages=MESSAGES, n=3, max_tokens=5)
    with server.client.chat.completions.stream(**request) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "chunk"]

    texts = [choice.message.content for choice in snapshots[-1].choices]
    assert texts == [output.text for output in library_outputs(llm, n=3, max_tokens=5)]


def test_the_default_limit_is_the_rest_of_the_context(server):
    assert get_usage(server)["total_tokens"] == 128


def test_max_completion_tokens_overrides_max_tokens(server):
    usage = get_usage(server, max_tokens=9, max_completion_tokens=2)
    assert usage["completion_tokens"] == 2


def test_chat_template_kwargs_reach_the_template(server):
    plain = get_usage(server, max_tokens=1)
    with_lead = get_usage(server, max_tokens=1, chat_template_kwargs={"lead": "!"})
    assert with_lead["prompt_tokens"] == plain["prompt_tokens"] + 1


def test_null_and_neutral_fields_are_accepted(server):
    body = {
        "messages": MESSAGES,
        "max_tokens": 1,
        "stream": True,
        "stream_options": None,
        "return_meta_info": True,
        "n": 1,
        "best_of": 1,
        "echo": False,
        "logit_bias": {},
        "tools": [],
        "response_format": {"type": "text"},
    }
    response = server.http.post(ROUTE, json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("\n\ndata: [DONE]\n\n")
    assert "usage" not in response.text
