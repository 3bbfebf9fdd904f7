import anthropic
import pytest
from anthropic.types import Message
from pydantic import BaseModel

from tests.frontend.agents import xml_call
from tests.server.running import PATIENCE

MESSAGES = [{"role": "user", "content": "the fox"}]
SCHEMA = {"type": "object", "properties": {"x": {"enum": [1, 2]}, "label": {"const": "a"}}, "required": ["x"]}
ADD = {"name": "add", "description": "Adds.", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(scope="module")
def client(agent):
    with anthropic.Anthropic(base_url=agent.url, api_key="unused", max_retries=0, timeout=PATIENCE) as client:
        yield client


@pytest.fixture
def ask(agent, client):
    """Gives the whole message, which the client's own sum of the stream must equal."""

    def ask(script, **fields):
        agent.director.says(script)
        request = {"model": "any", "max_tokens": 300, "messages": MESSAGES, "extra_body": {"seed": 1}} | fields
        whole = client.messages.create(**request)
        Message.model_validate(whole.to_dict())
        with client.messages.stream(**request) as stream:
            streamed = stream.get_final_message()
        for view in (blocks, lambda m: (m.stop_reason, m.stop_sequence, m.usage.output_tokens, prompt_tokens(m))):
            assert view(streamed) == view(whole)
        assert all(block.signature for block in streamed.content if block.type == "thinking")
        return whole

    return ask


def blocks(message):
    keys = {"thinking": ["thinking"], "text": ["text"], "tool_use": ["name", "input"]}
    return [(block.type, *(getattr(block, key) for key in keys[block.type])) for block in message.content]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_text_and_why_it_stops(ask, agent, client):
    whole = ask("12345", system="Be brief.")
    assert (blocks(whole), whole.stop_reason, whole.usage.output_tokens) == ([("text", "12345")], "end_turn", 6)
    counted = client.messages.count_tokens(model="any", messages=MESSAGES, system="Be brief.").input_tokens
    assert counted == prompt_tokens(whole) == len(agent.director.prompt_ids)
    stopped = ask("12345", stop_sequences=["9", "34"])
    assert (blocks(stopped), stopped.stop_reason, stopped.stop_sequence) == ([("text", "12")], "stop_sequence", "34")
    assert ask("12345", max_tokens=2).stop_reason == "max_tokens"
    assert blocks(ask("</s>")) == []
    assert blocks(ask(" red", messages=[*MESSAGES, {"role": "assistant", "content": "It is"}])) == [("text", " red")]
    assert agent.director.prompt.endswith("It is")


@pytest.mark.parametrize("reminder", ["", "<system-reminder>"])
def test_a_tool_loop_keeps_its_thinking_and_its_cached_prefix(ask, agent, reminder):
    def system(turn):
        return [{"type": "text", "text": f"x-anthropic-billing-header: cch={turn};"}, {"type": "text", "text": "Add."}]

    fields = {"tools": [ADD, {"type": "web_search_20250305", "name": "web_search"}], "thinking": THINKING}
    first = ask(f"so\n</think>\n\nTwice.{xml_call('add', x=1)}{xml_call('add', x=2)}", system=system(1), **fields)
    calls = [("tool_use", "add", {"x": x}) for x in (1, 2)]
    assert (blocks(first), first.stop_reason) == ([("thinking", "so"), ("text", "Twice."), *calls], "tool_use")
    before = agent.director.prompt
    results = [
        {"type": "tool_result", "tool_use_id": first.content[3].id, "content": [{"type": "text", "text": "two"}]},
        {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "one"},
    ]
    turns = [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
        {"role": "system", "content": "Hurry."},
    ]
    if reminder:
        results.append({"type": "text", "text": reminder + turns.pop()["content"]})
    second = ask("</think>Done.", system=system(2), messages=MESSAGES + turns, **fields)
    assert agent.director.prompt == (
        f"{before}so\n</think>\n\nTwice.{xml_call('add', x=1)}{xml_call('add', x=2)}</s>"
        f"<|turn|>tool:one</s><|turn|>tool:two\n\n{reminder}Hurry.</s><|turn|>assistant:<think>\n"
    )
    assert second.usage.cache_read_input_tokens > 0 and prompt_tokens(second) == len(agent.director.prompt_ids)


def test_tool_choices_budgets_and_cut_calls(ask):
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "add"}):
        ((_, name, arguments),) = blocks(ask("No", tools=[ADD], tool_choice=choice))
        assert name == "add" and arguments["x"] in (1, 2)
    call = xml_call("add", x=1, label="7" * 50)
    assert blocks(ask(call, tools=[ADD], tool_choice={"type": "none"})) == [("text", call)]
    cut = ask(call, tools=[ADD], max_tokens=80)
    assert (blocks(cut), cut.stop_reason) == ([("tool_use", "add", {"x": 1})], "max_tokens")
    assert blocks(ask("12345", thinking=THINKING | {"budget_tokens": 3}, max_tokens=8))[0] == ("thinking", "123")


def test_structured_output(agent, client):
    class Vote(BaseModel):
        agree: bool

    agent.director.says("No")
    reply = client.messages.parse(model="any", max_tokens=100, messages=MESSAGES, output_format=Vote)
    assert isinstance(reply.parsed_output, Vote)


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("complaint", "fields"),
    [
        ("'image'", {"messages": [{"role": "user", "content": [IMAGE]}]}),
        ("prompt is too long", {"messages": [{"role": "user", "content": "7" * 3000}]}),
        ("at least one", {"messages": []}),
        ("role", {"messages": [{"role": "tool", "content": ""}]}),
        ("max_tokens", {"max_tokens": "many"}),
        ("tool_choice", {"tools": [ADD], "tool_choice": {"type": "tool", "name": "other"}}),
    ],
)
def test_errors_have_anthropics_form(client, complaint, fields):
    with pytest.raises(anthropic.BadRequestError) as caught:
        client.messages.create(**{"model": "any", "max_tokens": 1, "messages": MESSAGES} | fields)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert complaint in body["error"]["message"]
