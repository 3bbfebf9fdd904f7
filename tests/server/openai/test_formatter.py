"""The formatters' prompt logprobs, running usage and keep-alives."""

import pytest
from openai.types.chat import ChatCompletionChunk

from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.server.common.served_model import ServedModel
from longstride.server.openai.chat_formatter import ChatCompletionFormatter
from longstride.server.openai.completion_formatter import CompletionFormatter
from longstride.server.openai.protocol import ChatCompletionRequest, CompletionRequest
from tests.server.raw_requests import USER_MESSAGE, post_for_json


@pytest.fixture
def model(agent):
    return ServedModel(("any",), agent.front_end, agent.server.engine)


@pytest.mark.parametrize("stream", [False, True])
def test_a_completions_prompt_logprobs_are_the_echoed_ones_in_vllms_form(agent, stream):
    route = "/v1/completions"
    echo = post_for_json(agent, route, echo=True, logprobs=2, max_tokens=0, return_tokens_as_token_ids=True)
    echoed_logprobs = echo["choices"][0]["logprobs"]
    prompt_ids = agent.director.prompt_ids
    assert echoed_logprobs["tokens"] == [f"token_id:{token}" for token in prompt_ids]

    result = post_for_json(agent, route, prompt_logprobs=2, return_token_ids=True, stream=stream, rid="mine")
    first_body = result[0] if stream else result
    (choice,) = first_body["choices"]
    positions = choice["prompt_logprobs"]
    assert first_body["id"] == "cmpl-mine"
    assert choice["prompt_token_ids"] == prompt_ids
    assert len(positions) == len(prompt_ids)
    assert positions[0] is None

    for index in range(1, len(prompt_ids)):
        position = positions[index]
        logprobs = {f"token_id:{token}": entry["logprob"] for token, entry in position.items()}
        ranks = {entry["rank"] for entry in position.values()}
        assert logprobs == echoed_logprobs["top_logprobs"][index]
        assert str(prompt_ids[index]) in position
        assert ranks >= {1, 2}


@pytest.mark.parametrize("stream", [False, True])
def test_a_chats_prompt_logprobs_come_once(agent, stream):
    result = post_for_json(agent, "/v1/chat/completions", prompt_logprobs=0, stream=stream)
    bodies = result if stream else [result]
    (body,) = [body for body in bodies if "prompt_logprobs" in body]

    scored_tokens = []
    for position in body["prompt_logprobs"][1:]:
        scored_tokens += map(int, position)
    assert scored_tokens == agent.director.prompt_ids[1:]


def test_running_usage_reads_only_the_choice_that_grew(model):
    class CountingState(OutputState):
        num_reads = 0

        def __init__(self):
            self.prompt_token_ids = [1, 2]
            self.num_cached_tokens = 1

        def __getattribute__(self, name):
            CountingState.num_reads += 1
            return super().__getattribute__(name)

    num_prompts = 2048
    body = {"prompt": ["a"] * num_prompts, "stream_options": {"continuous_usage_stats": True}}
    states = [CountingState() for _ in range(num_prompts)]
    formatter = CompletionFormatter(CompletionRequest.model_validate(body), states, model)

    chunks = []
    for num_output_tokens in (1, 3):
        for state in states:
            chunks += formatter.format_delta(OutputDelta(state, num_output_tokens=num_output_tokens))

    usage = chunks[-1]["usage"]
    assert usage["prompt_tokens"] == 2 * num_prompts
    assert usage["completion_tokens"] == 3 * num_prompts
    assert usage["prompt_tokens_details"]["cached_tokens"] == num_prompts
    assert CountingState.num_reads < 10 * len(chunks)


def test_a_chats_keep_alive_is_an_empty_chunk_of_an_unfinished_choice(model):
    request = ChatCompletionRequest.model_validate({"messages": [USER_MESSAGE], "n": 2, "stream": True})
    states = model.inputs.prepare(request.to_chat(), request.to_sampling_params())
    formatter = ChatCompletionFormatter(request, states, model)
    formatter.format_delta(OutputDelta(states[0], finish_reason="stop"))

    (chunk,) = formatter.format_keep_alive()
    (choice,) = ChatCompletionChunk.model_validate(chunk).choices
    assert choice.index == 1
    assert choice.delta.content == ""
    assert choice.finish_reason is None
