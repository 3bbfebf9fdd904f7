import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.frontend.agents import xml_call

ADD = {"type": "function", "name": "add", "parameters": {"properties": {"x": {"enum": [1, 2]}}, "required": ["x"]}}
TOOLS = [
    ADD,
    {"type": "namespace", "name": "maths", "description": "Maths.", "tools": [ADD]},
    {"type": "custom", "name": "patch"},
    {"type": "web_search"},
]
EVENTS = TypeAdapter(ResponseStreamEvent)


def ask(agent, script, **fields):
    """The whole response. The stream must end with its equal, and the deltas add up to it."""
    agent.director.says(script)
    request = {"model": "any", "input": "the fox", "extra_body": {"seed": 1}} | fields
    whole = agent.client.responses.create(**request)
    Response.model_validate(whole.to_dict())
    with agent.client.responses.stream(**request) as stream:
        events = [EVENTS.validate_python(event.to_dict(warnings=False)) for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{whole.status}"
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert items(done) == items(events[-1].response.output) == items(whole.output)
    for index, item in enumerate(items(whole.output)):
        assert "".join(e.delta for e in events if e.type.endswith(".delta") and e.output_index == index) == item[-1]
    return whole


def items(output):
    def view(item):
        if item.type in ("message", "reasoning"):
            return item.type, item.content[0].text
        return item.type, item.namespace, item.name, item.arguments if item.type == "function_call" else item.input

    return list(map(view, output))


def test_text_reasoning_and_usage(agent):
    whole = ask(agent, "12</think>345", instructions="Be brief.")
    assert (items(whole.output), whole.status) == ([("reasoning", "12"), ("message", "345")], "completed")
    assert "system:Be brief." in agent.director.prompt
    usage = whole.usage
    assert (usage.output_tokens_details.reasoning_tokens, usage.output_tokens) == (2, 7)
    assert usage.input_tokens == usage.total_tokens - 7 == len(agent.director.prompt_ids)
    cut = ask(agent, "12345", reasoning={"effort": "none"}, max_output_tokens=3)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("123", "incomplete", "max_output_tokens")


def test_a_tool_loop_gives_the_model_back_its_own_words(agent):
    history = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Sandboxed."}]},
        {"role": "user", "content": [{"type": "input_text", "text": "Add."}]},
    ]
    fields = {"tools": TOOLS, "instructions": "Be brief.", "store": False, "include": ["reasoning.encrypted_content"]}
    calls = xml_call("add", x=1) + xml_call("maths.add", x=2) + xml_call("patch", input='"a"\nb')
    first = ask(agent, script := f"so\n</think>\n\nThree.{calls}", input=history, **fields)
    assert items(first.output)[2:] == [
        ("function_call", None, "add", '{"x": 1}'),
        ("function_call", "maths", "add", '{"x": 2}'),
        ("custom_tool_call", None, "patch", '"a"\nb'),
    ]
    before = agent.director.prompt
    outputs = [
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": str(index)}
        for index, call in enumerate(first.output[2:])
    ]
    second = ask(agent, "</think>Done.", input=[*history, *first.output, *outputs], **fields)
    results = "".join(f"<|turn|>tool:{index}</s>" for index in range(3))
    assert agent.director.prompt == f"{before}{script}</s>{results}<|turn|>assistant:<think>\n"
    assert second.output_text == "Done." and second.usage.input_tokens_details.cached_tokens > 0


def test_tool_choices_and_formats(agent):
    named = {"type": "function", "name": "add"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        reply = ask(agent, "</think>No", tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
        assert items(reply.output) in [[("function_call", None, "add", f'{{"x": {x}}}')] for x in (1, 2)]

    class Vote(BaseModel):
        agree: bool

    with agent.client.responses.stream(model="any", input="the fox", text_format=Vote) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Vote)


@pytest.mark.parametrize(
    ("complaint", "fields"),
    [
        ("send the whole conversation", {"previous_response_id": "resp_1"}),
        ("item_reference", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("input_image", {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]}),
        ("n must be 1", {"extra_body": {"n": 2}}),
    ],
)
def test_refusals(agent, complaint, fields):
    with pytest.raises(openai.BadRequestError, match=complaint):
        agent.client.responses.create(**{"model": "any", "input": "the fox"} | fields)
