"""OpenAI's Responses API, mostly through its own SDK."""

import openai
import pytest
from pydantic import BaseModel

from tests.frontend.agents import xml_call
from tests.server.raw_requests import USER_MESSAGE, post_for_json
from tests.server.responses.sdk import ADD_TOOL, create_response, summarize_items

ROUTE = "/v1/responses"
TOOLS = [
    ADD_TOOL,
    {"type": "namespace", "name": "maths", "description": "Maths.", "tools": [ADD_TOOL]},
    {"type": "custom", "name": "patch"},
    {"type": "web_search"},
]
ADD_CHOICE = {"type": "function", "name": "add"}
IMAGE = {"type": "input_image", "image_url": "data:"}


def test_a_response_has_reasoning_text_and_usage(agent):
    response = create_response(agent, "12</think>345", instructions="Be brief.")
    assert summarize_items(response.output) == [("reasoning", "12"), ("message", "345")]
    assert response.status == "completed"
    assert "system:Be brief." in agent.director.prompt

    usage = response.usage
    num_prompt_tokens = len(agent.director.prompt_ids)
    assert usage.input_tokens == num_prompt_tokens
    assert usage.output_tokens == 7
    assert usage.output_tokens_details.reasoning_tokens == 2
    assert usage.total_tokens == num_prompt_tokens + 7


def test_a_response_that_reaches_the_token_limit_is_incomplete(agent):
    response = create_response(agent, "12345", reasoning={"effort": "none"}, max_output_tokens=3)
    assert response.output_text == "123"
    assert response.status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_tool_loop_gives_the_model_back_its_own_output(agent):
    history = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Sandboxed."}]},
        {"role": "user", "content": [{"type": "input_text", "text": "Add."}]},
    ]
    fields = {"tools": TOOLS, "instructions": "Be brief.", "store": False, "include": ["reasoning.encrypted_content"]}
    script = "so\n</think>\n\nThree."
    script += xml_call("add", x=1)
    script += xml_call("maths.add", x=2)
    script += xml_call("patch", input='"a"\nb')

    first = create_response(agent, script, input=history, **fields)
    first_prompt = agent.director.prompt
    calls = first.output[2:]
    assert summarize_items(calls) == [
        ("function_call", None, "add", '{"x": 1}'),
        ("function_call", "maths", "add", '{"x": 2}'),
        ("custom_tool_call", None, "patch", '"a"\nb'),
    ]

    history += first.output
    for index, call in enumerate(calls):
        history.append({"type": f"{call.type}_output", "call_id": call.call_id, "output": str(index)})
    second = create_response(agent, "</think>Done.", input=history, **fields)

    results = "<|turn|>tool:0</s><|turn|>tool:1</s><|turn|>tool:2</s>"
    assert agent.director.prompt == f"{first_prompt}{script}</s>{results}<|turn|>assistant:<think>\n"
    assert second.output_text == "Done."
    assert second.usage.input_tokens_details.cached_tokens > 0


@pytest.mark.parametrize(
    "tool_choice",
    [ADD_CHOICE, {"type": "allowed_tools", "mode": "required", "tools": [ADD_CHOICE]}],
)
def test_a_tool_choice_forces_a_valid_call(agent, tool_choice):
    response = create_response(agent, "</think>No", tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False)
    (call,) = summarize_items(response.output)
    assert call in [
        ("function_call", None, "add", '{"x": 1}'),
        ("function_call", None, "add", '{"x": 2}'),
    ]


def test_the_sdk_parses_a_structured_output(agent):
    class Vote(BaseModel):
        agree: bool

    agent.director.set_output("</think>No")
    with agent.client.responses.stream(model="any", input="the fox", text_format=Vote) as stream:
        response = stream.get_final_response()
    assert isinstance(response.output_parsed, Vote)


@pytest.mark.parametrize("script", ["so\n</think>\n\nk té", f"</think>k té{xml_call('f')}", "</think>k té"])
def test_logprobs_cover_the_text_alone(agent, script):
    fields = {"top_logprobs": 2, "tools": [{"type": "function", "name": "f"}]}
    items = post_for_json(agent, ROUTE, script, **fields)["output"]
    (message,) = [item for item in items if item["type"] == "message"]
    part = message["content"][0]
    logprobs = part["logprobs"]

    scored_bytes = b"".join(bytes(entry["bytes"]) for entry in logprobs)
    assert scored_bytes.decode() == "k té"
    assert part["text"] == "k té"
    assert all(len(entry["top_logprobs"]) == 2 for entry in logprobs)

    streamed_logprobs = []
    done_logprobs = []
    for event in post_for_json(agent, ROUTE, script, stream=True, **fields):
        if event["type"] == "response.output_text.delta":
            streamed_logprobs += event["logprobs"]
        elif event["type"] == "response.output_text.done":
            done_logprobs.append(event["logprobs"])
    assert streamed_logprobs == logprobs
    assert done_logprobs == [logprobs]


def test_an_image_in_a_functions_output_becomes_a_note_and_is_counted(agent):
    items = [USER_MESSAGE, {"type": "function_call_output", "output": [IMAGE]}]
    post_for_json(agent, ROUTE, input=items)
    assert "tool:[The tool returned an image" in agent.director.prompt

    counted = agent.client.responses.input_tokens.count(input=items)
    assert counted.input_tokens == len(agent.director.prompt_ids)


@pytest.mark.parametrize(
    ("reason", "fields"),
    [
        ("send the whole conversation", {"previous_response_id": "resp_1"}),
        ("item_reference", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("input_image", {"input": [{"role": "user", "content": [IMAGE]}]}),
        ("n must be 1", {"extra_body": {"n": 2}}),
    ],
)
def test_what_cannot_be_served_gets_a_400(agent, reason, fields):
    request = {"model": "any", "input": "the fox", **fields}
    with pytest.raises(openai.BadRequestError, match=reason):
        agent.client.responses.create(**request)
