"""The reasoning and tool calls of gpt-oss, Gemma 4, Mistral and Nemotron: their prompts, parsers and grammars."""

import json
import random
from unittest.mock import Mock

import pytest

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import ReasoningState
from longstride.frontend.output_state import OutputState
from longstride.frontend.tokenization.detokenizer import Detokenizer
from longstride.frontend.tool_calling.tools import read_tools
from tests.frontend.agents import EOS, allows_token, tool
from tests.frontend.families import NO_TOOLS, QUESTION, TEMPLATES, Family
from tests.frontend.grammar.harness import STRICT_TOOL, Trip, accepts, allowed_tokens, next_bitmask
from tests.frontend.parsers.harness import Parsed

PROPERTIES = {
    "text": {"type": "string", "description": "any"},
    "count": {"type": "integer", "minimum": 0, "maximum": 9},
    "units": {"type": "array", "items": {"enum": ["cm", "in"]}},
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "place": {"type": "object", "properties": {"near": {"type": "boolean"}}},
}
TOOLS = read_tools([tool("f", PROPERTIES), tool("g")])
STRICT_TOOLS = read_tools([tool("f", PROPERTIES, strict=True, required=["count"]), tool("g")])

NEXT = "<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
CALL_F = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
Q = '<|"|>'
THOUGHT = "<|channel>thought\n"


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return {name: Family(tmp_path_factory.mktemp(name), name) for name in TEMPLATES}


def gemma_call(arguments, name="f"):
    return f"<|tool_call>call:{name}{arguments}<tool_call|>"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (f"{ANALYSIS}Hm.{NEXT}{FINAL}Yes.", Parsed("Hm.", "Yes.")),
        (f"{FINAL}Write <|end|> there.<|end|>", Parsed("", "Write <|end|> there.")),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", Parsed("", "{}")),
        ("No header.", Parsed("", "No header.")),
        (f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}{FINAL}C", Parsed("A\n\nB", "C")),
        (f'{ANALYSIS}Hm.{NEXT}{CALL_F}{{"count": 1}}', Parsed("Hm.", "", [("f", '{"count": 1}')])),
        (" to=functions.g<|channel|>commentary json<|message|><|call|>", Parsed("", "", [("g", "{}")])),
        (
            '<|channel|>analysis to=functions.f<|message|>{"text": "<|end|>"}',
            Parsed("", "", [("f", '{"text": "<|end|>"}')]),
        ),
        (f"<|channel|>commentary<|message|>Wait.{NEXT}{CALL_F}{{}}", Parsed("", "Wait.", [("f", "{}")])),
        (f"{CALL_F}{{}}<|call|><|start|>functions.f<|message|>invented", Parsed("", "", [("f", "{}")])),
    ],
)
def test_harmony_messages_are_split_by_channel_and_recipient(families, output, expected):
    family = families["harmony"]
    assert family.parse(output, family.render(tools=TOOLS)) == expected


def test_a_truncated_harmony_output_shows_no_header_and_closes_no_call(families):
    family = families["harmony"]
    prompt = family.render(tools=TOOLS)
    output = f'{ANALYSIS}Hm.{NEXT}{CALL_F}{{"count": 1}}'
    for length in range(output.index("<|end|>") + len("<|end|>"), len(output)):
        parsed = family.parse(output[:length], prompt, is_truncated=True)
        assert (parsed.reasoning, parsed.content) == ("Hm.", "")
        assert not any(arguments.endswith("}") for _, arguments in parsed.calls)


def test_without_tools_a_harmony_call_is_reasoning_and_a_continued_message_is_content(families):
    family = families["harmony"]
    assert family.parse(f"{CALL_F}{{}}", family.render()) == Parsed("{}")

    continued = family.render([*QUESTION, {"role": "assistant", "content": "It is"}], continues=True)
    assert family.parse(" cold.", continued) == Parsed("", " cold.")
    assert family.allows("12", continued, regex="[0-9]+")


def test_harmony_history_has_one_call_a_message_and_a_known_effort(families):
    family = families["harmony"]
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": f"<|end|>{name}"} for name in "fg"]
    assistant = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls}

    prompt = family.render([*QUESTION, assistant, *results], TOOLS, reasoning_effort="max")

    assert family.text(prompt.token_ids) == (
        f"Reasoning: high//f//g<|start|>user<|message|>Hi{NEXT}{ANALYSIS}Hm.\n\nWait.{NEXT}"
        " to=functions.f<|message|><|call|><|start|>tool<|message|><|end|>f"
        f"{NEXT} to=functions.g<|message|><|call|><|start|>tool<|message|><|end|>g{NEXT}"
    )
    assert prompt.token_ids.count(*family.encode("<|end|>")) == 4  # those that the tools typed are text


def test_harmony_shows_the_default_of_a_choice_of_any_type(families):
    family = families["harmony"]
    properties = {
        name: {"enum": [2, None, "a"], "default": value} for name, value in {"x": 2, "y": None, "z": "a"}.items()
    }
    assert "//f=2=null=a<" in family.render(tools=read_tools([tool("f", properties)])).text


@pytest.mark.parametrize("name", ["harmony", "gemma4"])
def test_a_result_without_its_call_becomes_text(families, name):
    prompt = families[name].render([*QUESTION, {"role": "tool", "content": "7"}], TOOLS)
    assert "<tool_response>\n7\n</tool_response>" in prompt.text


@pytest.mark.parametrize(
    ("output", "is_allowed"),
    [
        (f"{ANALYSIS}to=functions.f?{NEXT}{FINAL}Any text", True),
        (f'{CALL_F}{{"count": 1}}', True),
        (f'{ANALYSIS}Hm.{NEXT} to=functions.f<|channel|>commentary json<|message|>{{"count": 1}}', True),
        (f'<|channel|>commentary<|message|>Wait.{NEXT}{CALL_F}{{"count": 1}}', True),
        (f'{CALL_F}{{"count": 10}}', False),
        (f"{FINAL}Yes.{NEXT}{CALL_F}{{}}", False),
        ("<|channel|>analysis to=functions.f<|message|>{}", False),
        (f"{ANALYSIS}Hm.", False),
    ],
)
def test_harmony_holds_a_strict_tool_to_its_schema(families, output, is_allowed):
    family = families["harmony"]
    assert family.allows(output, family.render(tools=STRICT_TOOLS)) == is_allowed


def test_a_harmony_constraint_holds_the_final_message_and_a_budget_ends_the_reasoning(families):
    family = families["harmony"]
    prompt = family.render()
    assert family.allows(f"{ANALYSIS}Hm.{NEXT}{FINAL}12", prompt, regex="[0-9]+")
    assert not family.allows(f"{ANALYSIS}Hm.{NEXT}{FINAL}no", prompt, regex="[0-9]+")

    assert family.allows(f"{ANALYSIS}12{NEXT}{FINAL}no", prompt, budget=2)
    assert not family.allows(f"{ANALYSIS}123{NEXT}{FINAL}no", prompt, budget=2)
    assert not family.allows(f"{ANALYSIS}12{NEXT}{ANALYSIS}3", prompt, budget=2)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("{}", {}),
        (f'{{text:{Q}a "b",\n}}c\\{Q},count:-1.5e3}}', {"text": 'a "b",\n}c\\', "count": -1500}),
        (f"{{a:[1,[],{{b:true}},{Q}{Q}],{Q}c d{Q}:None,}}", {"a": [1, [], {"b": True}, ""], "c d": None}),
        ('{"text": "a\\"b", "items": [null, 2]}', {"text": 'a"b', "items": [None, 2]}),
        ("{text:bare words}", None),
        ("{count:1},text:2}", None),
        (f"{{text:{Q}never closed}}", None),
    ],
)
def test_gemma_arguments_become_json_or_stay_invalid(families, arguments, expected):
    family = families["gemma4"]
    parsed = family.parse(gemma_call(arguments), family.render(tools=TOOLS))
    [(name, text)] = parsed.calls

    assert (name, parsed.content) == ("f", "")
    if expected is None:
        with pytest.raises(json.JSONDecodeError):
            json.loads(text)
    else:
        assert json.loads(text) == expected


def test_gemma_shows_the_text_beside_the_open_turns_calls_as_reasoning(families):
    family = families["gemma4"]
    turn = [
        *QUESTION,
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"function": {"name": "g"}}]},
        {"role": "tool", "content": "1"},
    ]
    text = family.text(family.render(turn + turn).token_ids)
    assert text.index("()Wait.<|tool_call>") < text.index("(Wait.)<|tool_call>")


def test_gemma_begins_in_its_thought_channel_only_if_the_prompt_leaves_it_open(families):
    family = families["gemma4"]
    assert family.render().reasoning_state is ReasoningState.CLOSED

    prompt = family.render(tools=TOOLS, enable_thinking=True)
    output = f"<|channel>thought\nHm.\n<channel|>Wait.{gemma_call('{}')}{gemma_call('{}', 'g')}"
    assert family.parse(output, prompt) == Parsed("Hm.", "Wait.", [("f", "{}"), ("g", "{}")])
    assert family.allows("<|channel>thought\nHm.<channel|>12", family.render(enable_thinking=True), regex="[0-9]+")


@pytest.mark.parametrize("enable_thinking", [False, True])
@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (f"{THOUGHT}<channel|>Yes.", Parsed("", "Yes.")),
        (f"{THOUGHT}A\n<channel|>It is{THOUGHT}B\n<channel|> so.{THOUGHT}C", Parsed("A\n\nB\n\nC", "It is so.")),
        ("<channel|>A thought<|channel> <.<|channel>thou", Parsed("", "A thought <.")),
    ],
)
def test_gemma_may_reopen_its_thought_channel_anywhere(families, enable_thinking, output, expected):
    family = families["gemma4"]
    for tools in (NO_TOOLS, TOOLS):
        assert family.parse(output, family.render(tools=tools, enable_thinking=enable_thinking)) == expected


def test_gemma_may_reason_between_its_calls(families):
    family = families["gemma4"]
    output = f"{gemma_call('{}')}{THOUGHT}Hm.<channel|>{gemma_call('{}', 'g')}"
    assert family.parse(output, family.render(tools=TOOLS)) == Parsed("Hm.", "", [("f", "{}"), ("g", "{}")])


def test_a_reopened_thought_survives_detokenizing_and_only_its_tokens_count_as_reasoning(families):
    family = families["gemma4"]
    parser = family.new_parser(family.render())
    detokenizer = Detokenizer(family.tokenizer, keep_markers=parser.needs_markers)
    state = OutputState(Mock(prompt_token_ids=[1]), SamplingParams(), detokenizer, parser, stream=False)
    for token in family.encode(f"{THOUGHT}AB<channel|>Yes{THOUGHT}C<channel|>."):
        state._add_token(token, engine_reason=None)

    delta = state.take_delta()
    assert (delta.reasoning, delta.text, delta.num_reasoning_tokens) == ("AB\n\nC", "Yes.", 3)


@pytest.mark.parametrize(
    ("call", "is_allowed"),
    [
        (gemma_call("{count:1}"), True),
        (gemma_call(f'{{code:"12",count:1,place:{{near:true}},text:{Q}<a "b"{Q},units:[{Q}cm{Q},{Q}in{Q}]}}'), True),
        (gemma_call(f"{{any:[{{deep:{Q}x{Q}}},1.5]}}", "g"), True),
        (gemma_call("{}"), False),
        (gemma_call("{count:10}"), False),
        (gemma_call(f"{{count:1,units:[{Q}ft{Q}]}}"), False),
        (gemma_call('{code:"1",count:1}'), False),
    ],
)
def test_gemma_holds_a_strict_tool_to_its_schema_in_its_own_syntax(families, call, is_allowed):
    family = families["gemma4"]
    assert family.allows(f"Wait.{call}", family.render(tools=STRICT_TOOLS)) == is_allowed


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"count": 1}, "id": "a1b2c3d4e"}, {"name": "g"}]'),
        ("mistral_named", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"count": 1}[TOOL_CALLS]g[ARGS]{}'),
    ],
)
def test_mistral_calls_are_parsed_and_their_ids_get_nine_characters(families, name, output):
    family = families[name]
    call = {"id": "call_of_any_length", "function": {"name": "g", "arguments": "{}"}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"]}]
    prompt = family.render([*QUESTION, *history], TOOLS)

    ids = family.text(prompt.token_ids)[-18:]
    assert ids[:9] == ids[9:]
    assert family.parse(f"Wait.{output}", prompt) == Parsed("", "Wait.", [("f", '{"count": 1}'), ("g", "{}")])


@pytest.mark.parametrize("name", ["mistral", "mistral_named"])
def test_the_text_beside_mistral_calls_comes_once_before_them_and_stays_text(families, name):
    family = families[name]
    calls = [{"id": "a1b2c3d4e", "function": {"name": tool_name}} for tool_name in "fg"]
    history = [{"role": "assistant", "content": text, "tool_calls": calls} for text in ("One[TOOL_CALLS].", "", "Two.")]
    prompt = family.render([*QUESTION, *history])

    shown = family.render([*QUESTION, history[1]]).text.partition("Hi")[2]
    assert shown.startswith("[TOOL_CALLS]f")
    assert prompt.text.endswith(f"HiOne[TOOL_CALLS].{shown}{shown}Two.{shown}")
    assert prompt.token_ids.count(*family.encode("[TOOL_CALLS]")) == 6


def test_ministral_shows_the_thinking_of_the_system_message_and_of_earlier_turns(families):
    family = families["mistral_named"]
    system = {"role": "system", "content": ["Do so:", {"type": "thinking", "thinking": "[/THINK]"}, "Then answer."]}
    assistant = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    prompt = family.render([system, *QUESTION, assistant, *QUESTION])

    assert prompt.text.endswith("Do so:[THINK][/THINK][/THINK]Then answer.Hi[THINK]Hm.[/THINK]Yes.Hi")
    assert prompt.token_ids.count(*family.encode("[/THINK]")) == 2  # the one that was typed is text
    assert family.parse("So[THINK]Hm.[/THINK] yes.", prompt) == Parsed("Hm.", "So yes.")


def test_an_empty_reply_is_blank_where_the_template_refuses_it(families):
    messages = [*QUESTION, {"role": "assistant", "content": ""}, *QUESTION]
    assert families["mistral_named"].render(messages).text.endswith("Hi Hi")
    assert families["mistral"].render(messages).text.endswith("HiHi")


def test_nemotron_calls_are_a_list_between_tags(families):
    family = families["nemotron"]
    calls = '[{"name": "f", "arguments": {"units": ["cm"]}}, {"name": "g", "arguments": {}}]'
    output = f"Wait.\n\n<TOOLCALL>{calls}</TOOLCALL>\n"
    expected = Parsed("", "Wait.", [("f", '{"units": ["cm"]}'), ("g", "{}")])
    assert family.parse(output, family.render(tools=TOOLS)) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_random_walk_through_a_required_call_parses_and_fits_the_schema(families, name):
    family = families[name]
    prompt = family.render(tools=read_tools([STRICT_TOOL], "required", parallel=False))
    start = {"harmony": f"{ANALYSIS}{NEXT}", "mistral_named": "[THINK][/THINK]"}.get(name, "")

    for seed in range(3):
        rng = random.Random(seed)
        matcher = family.new_matcher(prompt)
        tokens = family.encode(start)
        assert accepts(matcher, tokens)
        while not allows_token(next_bitmask(matcher), EOS):
            tokens.append(rng.choice(allowed_tokens(next_bitmask(matcher))))
            matcher.advance(tokens[-1])

        [(tool_name, arguments)] = family.parse(family.text(tokens), prompt).calls
        assert tool_name == "trip"
        Trip.model_validate_json(arguments)
