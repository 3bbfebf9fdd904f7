"""Granite's and Llama 3's formats, and the generic one."""

import json

import pytest

from longstride.checkpoint.source import ModelSource
from longstride.engine.protocol import ReasoningState
from longstride.errors import RequestError
from longstride.frontend.chat.messages import plain_messages
from longstride.frontend.chat.tool_prompt import with_calls_for_template
from longstride.frontend.parsers.output_format import OutputFormat
from longstride.frontend.parsers.output_parser import OutputParser
from longstride.frontend.parsers.parts import text_of, tool_calls
from longstride.frontend.parsers.tool_formats import TOOL_FORMATS
from longstride.frontend.tokenizer import Tokenizer
from longstride.frontend.tools import read_tools
from tests.frontend.agents import EOS, json_call, tool, write_tokenizer, written_calls
from tests.frontend.test_guide import LOOSE, SIZE, TRIP, Grammars, Trip, accepts, encode, new_guide, walk
from tests.frontend.test_markup import choose
from tests.frontend.test_reader import read

TIDE = tool("next_tide", {"port": {"type": "string"}})
TOOLS = read_tools([TIDE])
CORK = ("next_tide", '{"port": "Cork"}')
CALL = '{"name": "next_tide", "arguments": {"port": "Cork"}}'
LLAMA_CALL = CALL.replace("arguments", "parameters")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(ModelSource(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), "special")))


def test_the_template_or_a_flag_chooses_the_format():
    granite = "<|start_of_role|>tools {{ tools }} respond with <|tool_call|>"
    llama = """{{ tools }} {{ '"parameters": ' }} <|start_header_id|>ipython"""
    assert choose(granite) == choose("{{ tools }}", tool_call_parser="granite") == OutputFormat(False, "granite", True)
    assert choose(llama) == choose("{{ tools }}", tool_call_parser="llama3_json") == OutputFormat(False, "llama3", True)


@pytest.mark.parametrize(
    ("form", "text", "prose", "count"),
    [
        ("granite", f"<|tool_call|>[{CALL}]", "", 1),
        ("granite", f"Now.\n<|tool_call|> [\n  {CALL},\n  {CALL}\n]", "Now.", 2),
        ("granite", '<tool_call>[{"arguments": {"port": "Cork"}, "name": "next_tide"}]', "", 1),
        ("granite", f"<tool_call>[{CALL}]", "", 1),
        ("granite", f"<|tool_call|>{CALL}", "", 1),
        ("granite", f"[{CALL}]", "", 1),
        ("llama3", LLAMA_CALL, "", 1),
        ("llama3", f"<|python_tag|>{LLAMA_CALL}; {CALL}", "", 2),
        ("llama3", "\n" + json.dumps({"type": "function"} | json.loads(LLAMA_CALL), separators=(", ", ": ")), "", 1),
        ("llama3", '{"parameters": {"port": "Cork"}, "name": "next_tide"}', "", 1),
        ("llama3", f'{{"type": "function", "function": {LLAMA_CALL}}}', "", 1),
        ("llama3", f"{LLAMA_CALL}\nOne moment.", "One moment.", 1),
    ],
)
def test_calls_are_read(form, text, prose, count):
    assert read(text, tools=TOOLS, form=form) == ("", prose, [CORK] * count)


@pytest.mark.parametrize("form", ["granite", "llama3", "generic"])
@pytest.mark.parametrize(
    "text", ['{"name": "Ann", "parameters": {}}', ' {"name": "next_tide"}', "[1, 2]", "{x} ", f"Write {LLAMA_CALL}"]
)
def test_other_json_is_text(form, text):
    assert read(text, tools=TOOLS, form=form) == ("", text, [])


@pytest.mark.parametrize("form", ["granite", "llama3"])
def test_arguments_and_other_json_are_streamed(form):
    for text, kind, expected in [
        (written_calls(form, ("next_tide", {"port": "Cork"})).partition("rk")[0], "arguments", '{"port": "Co'),
        ('{"city": "Co', "text", '{"city": "Co'),
    ]:
        reader = OutputParser(ReasoningState.CLOSED, TOOLS, TOOL_FORMATS[form])
        reader.add(text)
        assert text_of(reader.parts, kind) == expected


@pytest.mark.parametrize("end", ["</tool_call>", ""])
def test_under_the_generic_prompt_the_output_ends_with_its_calls(end):
    reader = OutputParser(ReasoningState.CLOSED, TOOLS, TOOL_FORMATS["generic"])
    reader.add(f"{json_call('next_tide', port='Cork')}\n<tool_call>\n{CALL}\n{end}\n")
    assert not reader.done
    reader.add("<tool_response>")
    assert reader.done and len(tool_calls(reader.parts)) == 2 and not text_of(reader.parts, "text")


@pytest.mark.parametrize(
    ("form", "choice", "opening"),
    [
        ("granite", "required", ""),
        ("granite", TRIP, ""),
        ("granite", "auto", "Now.<|tool_call|>"),
        ("granite", "auto", "<tool_call>"),
        ("granite", "auto", "<think>so <|tool_call|>"),
        ("llama3", "required", ""),
        ("llama3", TRIP, ""),
        ("llama3", "auto", '{"name": "trip"'),
        ("llama3", "auto", ' {\n  "type": "function",\n  "name":"trip"'),
        ("llama3", "auto", "<|python_tag|>"),
    ],
)
def test_whatever_a_strict_tool_allows_is_a_valid_call(tokenizer, form, choice, opening):
    grammars, tools = Grammars(tokenizer, SIZE, form), read_tools([TRIP], choice)
    thinking = ReasoningState.UNDECIDED if "<think>" in opening else ReasoningState.CLOSED
    for seed in range(2):
        parts = walk(new_guide(grammars, thinking, tools=tools), tokenizer, thinking, tools, opening, seed, form)
        assert [Trip.model_validate_json(call.arguments) for call in tool_calls(parts)]


@pytest.mark.parametrize("form", ["granite", "llama3"])
def test_each_tool_choice_admits_its_own_outputs(tokenizer, form):
    grammars = Grammars(tokenizer, SIZE, form)
    trip, loose = ("trip", {"note": "a", "code": "07", "mode": None, "place": {"x": 1}}), ("loose", {})
    texts = ["text", '{"name": "Ann"}', '{"city": 1}']
    texts += [written_calls(form, *calls) for calls in ([trip], [loose, trip], [("trip", {})], [loose, ("trip", {})])]

    def admitted(choice, schema=None, parallel=True):
        guides = [new_guide(grammars, schema=schema, tools=read_tools([TRIP, LOOSE], choice, parallel)) for _ in texts]
        return [i for i, text in enumerate(texts) if accepts(guides[i], [*encode(tokenizer, text), EOS])]

    assert admitted("auto") == [0, 1, 2, 3, 4]
    assert admitted("required") == [3, 4]
    assert admitted("required", parallel=False) == admitted(TRIP) == [3]
    assert admitted("auto", {"type": "object", "properties": {"name": {}, "city": {}}}) == [1, 2, 3, 4]


def test_earlier_calls_are_written_as_each_template_takes_them():
    calls = [{"id": port, "function": {"name": "next_tide", "arguments": {"port": port}}} for port in ("Cork", "Cobh")]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": call["id"]} for call in calls]
    messages = plain_messages([{"role": "assistant", "content": "Now.", "tool_calls": calls}, *results], "")
    written = written_calls("granite", *(("next_tide", call["function"]["arguments"]) for call in calls))
    assert with_calls_for_template(messages, "granite") == [
        {"role": "assistant", "content": f"Now.\n{written}"},
        *results,
    ]
    first, second = ({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls)
    text = {"role": "assistant", "content": "Now."}
    assert with_calls_for_template(messages, "llama3") == [text, first, results[0], second, results[1]]


def test_a_tool_of_another_type_is_refused():
    with pytest.raises(RequestError, match=r"tools\[1\] has the type 'web_search'"):
        read_tools([TIDE, {"type": "web_search"}])
