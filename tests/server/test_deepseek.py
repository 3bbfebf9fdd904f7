"""DeepSeek's prompt encoding and parsers, which are chosen from the config alone, through each API's own SDK."""

import json
from functools import partial

import pytest

from tests.deepseek import VERSIONS, write_deepseek
from tests.frontend.agents import OutputScripter, dsml_calls, tool, write_tokenizer
from tests.frontend.vocabularies import VOCAB_SIZE
from tests.server.anthropic import sdk as anthropic_sdk
from tests.server.openai.sdk import NUM_DRAFT_TOKENS, TOOLS, VOTE_TOOL, Message, Vote, chat, compare_with_speculation
from tests.server.raw_requests import USER_MESSAGE
from tests.server.responses import sdk as responses_sdk
from tests.server.running import server_thread

CONTEXT_LENGTH = 4096


@pytest.fixture(scope="module", params=VERSIONS)
def deepseek(request, tmp_path_factory):
    """A scripted server of one version of DeepSeek. Its `format_calls` writes tool calls as that version does."""
    version = request.param
    folder = tmp_path_factory.mktemp(version)
    write_deepseek(
        folder,
        version,
        vocab_size=VOCAB_SIZE,
        max_position_embeddings=CONTEXT_LENGTH,
        engram_layer_ids=[],  # so that any tokenizer will do
        dspark_block_size=0,  # and any number of draft tokens
    )
    write_tokenizer(folder, "special")

    with server_thread(folder, context_length=CONTEXT_LENGTH, speculative_algorithm="NONE") as running:
        running.director = OutputScripter(running.front_end)
        running.folder = folder
        running.version = version
        running.format_calls = partial(dsml_calls, spaced=version == "v41")
        yield running


def assert_tool_loop_was_encoded(first_prompt, script, second_prompt):
    """The two text parts "p1" and "p2" were sent in the first turn, and again as the tool's result."""
    assert "p1\n\np2" in first_prompt
    assert second_prompt.startswith(first_prompt + script)
    assert "<tool_result>p1\n\np2</tool_result>" in second_prompt


@pytest.mark.parametrize(
    ("fields", "output_field"),
    [
        ({}, "reasoning"),
        ({"reasoning_effort": "max"}, "reasoning"),
        ({"enable_thinking": False, "chat_template_kwargs": {"thinking": True}}, "reasoning"),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"thinking": False}}, "text"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "text"),
        ({"thinking": {"type": "disabled"}}, "text"),
        ({"reasoning_effort": "none"}, "text"),
    ],
)
def test_the_output_starts_as_reasoning_unless_thinking_is_off(deepseek, fields, output_field):
    result = chat(deepseek, "1234567</think>8", max_tokens=5, **fields)
    assert result.message == Message(**{output_field: "12345"}, finish_reason="length")


def test_a_request_overrides_the_servers_default_for_thinking_under_its_other_name(deepseek):
    options = {"default_chat_template_kwargs": {"thinking": False}, "speculative_algorithm": "NONE"}
    with server_thread(deepseek.folder, context_length=1024, **options) as server:
        server.director = OutputScripter(server.front_end)
        assert chat(server, "1").message.text == "1"
        assert chat(server, "1", enable_thinking=True).message.reasoning == "1"


def test_tool_calls_are_parsed_as_the_request_allows(deepseek):
    arguments = {"x": 1, "label": "2"}
    markup = deepseek.format_calls(("add", arguments), ("wait", {}))
    calls = [("add", json.dumps(arguments)), ("wait", "{}")]
    message_with_calls = partial(Message, finish_reason="tool_calls")

    after_text = chat(deepseek, f"so</think>Now.\n\n{markup}", tools=TOOLS)
    assert after_text.message == message_with_calls(reasoning="so", text="Now.", tool_calls=calls)

    inside_reasoning = chat(deepseek, f"so\n\n{markup}", tools=TOOLS)
    assert inside_reasoning.message == message_with_calls(reasoning="so", tool_calls=calls)

    single = chat(deepseek, f"so</think>\n\n{markup}", tools=TOOLS, parallel_tool_calls=False)
    assert single.message == message_with_calls(reasoning="so", tool_calls=calls[:1])

    required = chat(deepseek, f"\n\n{markup}", tools=TOOLS, tool_choice="required", reasoning_effort="none")
    assert required.message == message_with_calls(tool_calls=calls)


def test_a_schema_is_shown_and_enforced(deepseek):
    schema = Vote.model_json_schema()
    response_format = {"type": "json_schema", "json_schema": {"name": "n", "strict": False, "schema": schema}}
    result = chat(deepseek, "so</think>Nonsense", response_format=response_format)
    Vote.model_validate_json(result.message.text)
    assert f"to reply:\n{json.dumps(schema)}<" in deepseek.director.prompt


def test_a_tool_loop_in_the_responses_api(deepseek):
    parts = [{"type": "input_text", "text": "p1"}, {"type": "input_text", "text": "p2"}]
    tools = [responses_sdk.ADD_TOOL]
    items = [{"role": "user", "content": parts}]
    script = "so</think>\n\n" + deepseek.format_calls(("add", {"x": 1}))

    response = responses_sdk.create_response(deepseek, script, input=items, tools=tools)
    first_prompt = deepseek.director.prompt
    assert responses_sdk.summarize_items(response.output) == [
        ("reasoning", "so"),
        ("function_call", None, "add", '{"x": 1}'),
    ]

    items += [item.to_dict() for item in response.output]
    items.append({"type": "function_call_output", "call_id": response.output[1].call_id, "output": parts})
    responses_sdk.create_response(deepseek, "a", input=items, tools=tools)
    assert_tool_loop_was_encoded(first_prompt, script, deepseek.director.prompt)


def test_a_tool_loop_in_anthropics_api(deepseek):
    parts = [{"type": "text", "text": "p1"}, {"type": "text", "text": "p2"}]
    request = {"model": "any", "max_tokens": 300, "system": parts, "tools": [anthropic_sdk.ADD_TOOL]}
    messages = [USER_MESSAGE]
    script = "so</think>\n\n" + deepseek.format_calls(("add", {"x": 1}))

    with anthropic_sdk.anthropic_client(deepseek) as client:
        deepseek.director.set_output("yes")
        message = client.messages.create(**request, messages=messages)
        assert anthropic_sdk.summarize_blocks(message) == [("text", "yes")]

        deepseek.director.set_output(script)
        request["thinking"] = anthropic_sdk.THINKING
        with client.messages.stream(**request, messages=messages) as stream:
            message = stream.get_final_message()
        first_prompt = deepseek.director.prompt
        assert anthropic_sdk.summarize_blocks(message) == [("thinking", "so"), ("tool_use", "add", {"x": 1})]

        tool_result = {"type": "tool_result", "tool_use_id": message.content[1].id, "content": parts}
        messages.append({"role": "assistant", "content": message.content})
        messages.append({"role": "user", "content": [tool_result]})
        client.messages.create(**request, messages=messages)
    assert_tool_loop_was_encoded(first_prompt, script, deepseek.director.prompt)


def test_grammars_and_budgets_hold_among_draft_tokens(deepseek):
    strict_tool = tool("f", {"a": {"enum": [1, 2]}}, strict=True, required=["a"])
    stride = 5 if deepseek.version == "v41" else 1  # one version is enough to try every position

    with compare_with_speculation(deepseek, deepseek.folder) as chat_with_both:
        for num_reasoning_tokens in range(1, NUM_DRAFT_TOKENS + 1, stride):
            reasoning = "7" * num_reasoning_tokens
            script = f"{reasoning}</think>N"
            result, num_verify_steps = chat_with_both(script, tools=[strict_tool], tool_choice=strict_tool)
            _, arguments = result.message.tool_calls[0]
            assert result.message.reasoning == reasoning
            assert json.loads(arguments) in ({"a": 1}, {"a": 2})
            assert num_verify_steps <= result.num_completion_tokens - num_reasoning_tokens

        invalid_vote = deepseek.format_calls(("Vote", {"agree": True, "colour": "green"}))
        result, _ = chat_with_both(f"so</think>{invalid_vote}", tools=[VOTE_TOOL])
        _, arguments = result.message.tool_calls[0]
        Vote.model_validate_json(arguments)

        result, _ = chat_with_both("7" * 40, thinking_token_budget=10, max_tokens=20, ignore_eos=True)
        assert result.message.reasoning == "7" * 10
        assert result.message.text
        assert result.num_reasoning_tokens == 10
        assert result.num_completion_tokens == 20
