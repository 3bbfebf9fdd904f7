import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstride.engine.protocol import ReasoningState
from longstride.frontend.parsers.output_parser import OutputParser
from longstride.frontend.parsers.parts import merged, text_of
from longstride.frontend.parsers.tool_formats import TOOL_FORMATS
from longstride.frontend.tokenization.markers import DSML
from longstride.frontend.tools import read_tools
from tests.frontend import test_reader
from tests.frontend.agents import dsml_calls, xml_call
from tests.frontend.test_reader import OFFERED, TOOLS, parts_of

read = partial(test_reader.read, form="dsml")
ONE = ("f", {"count": 1})


def spelled(*calls):
    return [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]


def marked(text):
    return text.replace("@", DSML)


@pytest.mark.parametrize("form", ["dsml", "spaced_dsml"])
def test_parallel_calls_with_strings_and_json(form):
    tricky = marked(' a "b" \\ {é}\n</@parameter>, </@ parameter> <\n')
    calls = [("f", {"text": tricky, "items": [1, {"é": None}], "maybe": "null", "either": "7"}), ("g", {})]
    text = "hm</think>One moment.\n\n" + dsml_calls(*calls, spaced=form == "spaced_dsml")
    assert read(text, ReasoningState.OPEN, form=form) == ("hm", "One moment.", spelled(*calls))
    single = read_tools(OFFERED, parallel=False)
    assert read(text, ReasoningState.OPEN, single, form=form) == ("hm", "One moment.", spelled(calls[0]))


@pytest.mark.parametrize(
    ("tag", "written", "value"),
    [
        ('"unknown" string="true"', "12", "12"),
        ('"unknown" string="false"', "12", 12),
        ('"unknown"', "a b", "a b"),
        ('"text" string="true"', "", ""),
        ('"text" string="false"', "12", "12"),
        ('"count" string="true"', "12", 12),
        ('"count" string="false"', "many", "many"),
        ('"maybe" string="false"', "null", None),
        ('"day" string="false"', '"2020-01-01"', "2020-01-01"),
    ],
)
def test_the_tag_types_a_value_unless_the_schema_forbids_that(tag, written, value):
    text = f'<@tool_calls><@invoke name="f"><@parameter name={tag}>{written}</@parameter></@invoke></@tool_calls>'
    ((_, arguments),) = read(marked(text))[2]
    assert repr(list(json.loads(arguments).values())) == repr([value])


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("</@parameter>", ""),
        ("\n</@invoke>", ""),
        ("\n</@tool_calls>", ""),
        ("\n</@invoke>\n</@tool_calls>", ""),
        ("<@tool_calls>\n", ""),
        ("<@tool_calls>", "<@toolcalls>"),
        ("<@tool_calls>", "<@tool>"),
        ('"f">', '"f" >'),
    ],
)
def test_careless_calls_are_understood(right, wrong):
    call = ("f", {"text": "a", "count": 1})
    text = dsml_calls(call, call).replace(marked(right), marked(wrong))
    assert read(f"Now.\n\n{text}") == ("", "Now.", spelled(call, call))


@pytest.mark.parametrize("opening", ["<@tool_calls>\n", ""])
@pytest.mark.parametrize("end", ["/>", " />"])
def test_a_call_without_parameters_may_close_its_own_tag(opening, end):
    text = marked(f'{opening}<@invoke name="g"{end}\n') + dsml_calls(ONE).partition("\n")[2]
    assert read(text) == ("", "", spelled(("g", {}), ONE))


def test_arguments_may_be_json_and_garbled_ones_stay_broken():
    text = marked('<@tool_calls>\n<@invoke name="f">\n{}\n</@invoke>\n</@tool_calls>')
    assert read(text.format('{"count": 1}')) == ("", "", spelled(ONE))
    assert read(text.format("count is 1")) == ("", "", [("f", "{")])
    debris = marked('<@parameter name="count" string="false">1</@parameter> or 2')
    assert read(text.format(debris)) == ("", "", [("f", '{"count": ')])


def test_what_is_no_call_stays_as_text():
    unmarked = dsml_calls(ONE).partition("\n")[2]
    for text in (marked("See \n<@tool_calls> and <@tool> "), xml_call("g"), unmarked.replace('"f"', '"h"')):
        assert read(text) == ("", text, [])


def test_arguments_come_as_they_are_written_and_a_cut_call_is_left_open():
    call = ("f", {"text": "a long string", "count": 12})
    text, ((_, whole),) = dsml_calls(call), spelled(call)
    reader = OutputParser(ReasoningState.CLOSED, TOOLS, TOOL_FORMATS["dsml"])
    reader.add(text[: text.index("ong")])
    assert text_of(reader.parts, "arguments") == '{"text": "a l'
    for end in range(text.index('"f">') + 4, text.rindex("invoke>")):
        parts = parts_of(text[:end], 3, ReasoningState.CLOSED, cut=True, form="dsml")
        arguments = text_of(parts, "arguments")
        assert whole.startswith(arguments) and arguments != whole and not text_of(parts, "text")


def test_a_cut_inside_the_next_calls_tag_leaves_no_text():
    text = dsml_calls(ONE, ONE)
    assert read(text[: text.rindex("voke name")], cut=True) == ("", "", spelled(ONE))


def test_calls_made_while_thinking_count_once():
    block, calls = dsml_calls(ONE, ("g", {})), spelled(ONE, ("g", {}))
    assert read(f"so\n\n{block}", ReasoningState.OPEN) == ("so", "", calls)
    assert read(f"so\n\n{block}</think>Done.", ReasoningState.OPEN) == ("so", "Done.", calls)
    assert read(f"so\n\n{block}</think>{dsml_calls(ONE)}", ReasoningState.OPEN) == ("so", "", calls[:1])
    assert read(f"so\n\n{block}", ReasoningState.OPEN, cut=True)[2] == []


FRAGMENTS = [
    *["<@tool_calls>", "</@tool_calls>", "<@tool>", '<@invoke name="', '<@invoke name="f">', "</@invoke>"],
    *['<@parameter name="text" string="true">', '<@parameter name="items"', "</@parameter>", "</think>", "</"],
    '<@tool_calls><@invoke name="f"><@parameter name="text" string="true">',
    *'<>/@{}"\\ \n1é',
    dsml_calls(ONE),
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=14), st.sampled_from(ReasoningState), st.booleans())
def test_pieces_of_any_size_add_up_to_the_whole(fragments, thinking, cut):
    text = marked("".join(fragments))
    whole = OutputParser(thinking, TOOLS, TOOL_FORMATS["dsml"])
    whole.add(text, last=True, cut=cut)
    for size in (1, 2, 3, 5, 8, 13):
        assert parts_of(text, size, thinking, cut=cut, form="dsml") == merged(whole.parts)
