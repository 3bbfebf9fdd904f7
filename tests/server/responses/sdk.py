"""Calls /v1/responses through OpenAI's own SDK."""

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

ADD_TOOL = {
    "type": "function",
    "name": "add",
    "parameters": {"properties": {"x": {"enum": [1, 2]}}, "required": ["x"]},
}

_EVENT_ADAPTER = TypeAdapter(ResponseStreamEvent)


def create_response(server, script, **fields):
    """Has the model say `script`, and returns the whole response. A stream of the same request must agree with it."""
    server.director.set_output(script)
    request = {"model": "any", "input": "the fox", "extra_body": {"seed": 1}, **fields}
    response = server.client.responses.create(**request)
    Response.model_validate(response.to_dict())

    events = []
    with server.client.responses.stream(**request) as stream:
        for event in stream:
            events.append(_EVENT_ADAPTER.validate_python(event.to_dict(warnings=False)))
    _assert_events_add_up(events, response)
    return response


def summarize_items(items):
    """Returns the type and the content of each output item, without ids. The streamed text comes last."""
    return [_summarize_item(item) for item in items]


def _summarize_item(item):
    if item.type == "function_call":
        return item.type, item.namespace, item.name, item.arguments
    if item.type == "custom_tool_call":
        return item.type, item.namespace, item.name, item.input
    return item.type, item.content[0].text


def _assert_events_add_up(events, response):
    sequence_numbers = [event.sequence_number for event in events]
    assert sequence_numbers == list(range(len(events)))

    expected_items = summarize_items(response.output)
    done_items = [event.item for event in events if event.type == "response.output_item.done"]
    assert summarize_items(done_items) == expected_items

    last_event = events[-1]
    assert last_event.type == f"response.{response.status}"
    assert summarize_items(last_event.response.output) == expected_items

    streamed_texts = [""] * len(expected_items)
    for event in events:
        if event.type.endswith(".delta"):
            streamed_texts[event.output_index] += event.delta
    assert streamed_texts == [item[-1] for item in expected_items]
