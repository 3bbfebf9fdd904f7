import pytest

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.protocol import ReasoningState
from longstride.errors import LongstrideError
from longstride.frontend.chat.builtin_templates import find_builtin_template
from longstride.frontend.parsers.output_format import OutputFormat
from tests.checkpoints import edit_json
from tests.frontend.agents import TEMPLATE

TOOLS_ONLY = "{{ tools }}"
GENERIC = OutputFormat(False, "generic", template_has_tools=False)


def choose(template, **options):
    return OutputFormat.choose(template, EngineOptions(**options))


def native(tool_format, *, has_reasoning=False):
    return OutputFormat(has_reasoning, tool_format, template_has_tools=True)


def test_the_template_chooses_the_format():
    granite = "<|start_of_role|>tools {{ tools }} respond with <|tool_call|>"
    llama = """{{ tools }} {{ '"parameters": ' }} <|start_header_id|>ipython"""

    assert choose(TEMPLATE) == native("xml", has_reasoning=True)
    assert choose(TEMPLATE, reasoning_parser="auto") == native("xml", has_reasoning=True)
    assert choose("{{ tools }} <tool_call>") == native("json")
    assert choose(granite) == native("granite")
    assert choose(llama) == native("llama3")
    assert choose(TOOLS_ONLY) == GENERIC
    assert choose("{{ tools }} <function=") == GENERIC


def test_an_option_overrules_the_template():
    assert choose(TOOLS_ONLY, reasoning_parser="deepseek-r1", tool_call_parser="qwen3_coder") == choose(TEMPLATE)
    assert choose(TEMPLATE, reasoning_parser="none", tool_call_parser="hermes") == native("json")
    assert choose(TOOLS_ONLY, tool_call_parser="granite") == native("granite")
    assert choose(TOOLS_ONLY, tool_call_parser="llama3_json") == native("llama3")


@pytest.mark.parametrize("option", ["reasoning_parser", "tool_call_parser"])
def test_an_unknown_parser_is_refused(option):
    with pytest.raises(LongstrideError, match=r"parser pythonic is not supported; use one of auto, qwen3"):
        choose(TEMPLATE, **{option: "pythonic"})


@pytest.mark.parametrize(("version", "tool_format"), [("v4", "dsml"), ("v41", "spaced_dsml")])
def test_deepseeks_parsers_follow_its_template_and_take_other_servers_names(tmp_path, version, tool_format):
    expected = native(tool_format, has_reasoning=True)
    edit_json(tmp_path / "config.json", model_type=f"deepseek_{version}")
    assert choose(find_builtin_template(ModelSource(tmp_path)).text) == expected

    for name in (f"deepseek-{version}", f"deepseek_{version}", f"deepseek{version}"):
        assert choose(TOOLS_ONLY, reasoning_parser=name, tool_call_parser=name) == expected
        # A template that shows no tools gets the generic prompt, which asks for the generic format.
        assert choose("", tool_call_parser=name) == GENERIC


@pytest.mark.parametrize(
    ("prompt", "continued_text", "state"),
    [
        ("assistant\n<think>\n", "", ReasoningState.OPEN),
        ("assistant\n<think>\n\n</think>\n\n", "", ReasoningState.CLOSED),
        ("user: what is <think>? assistant\n", "", ReasoningState.UNDECIDED),
        ("user: what is <think>? assistant\n", "It is", ReasoningState.CLOSED),
        ("assistant\n", "<think>Well,", ReasoningState.OPEN),
        ("assistant\n<think>\n", "Well, ", ReasoningState.OPEN),
        ("assistant\n<think>\n", "Well.</think>It is", ReasoningState.CLOSED),
    ],
)
def test_the_end_of_the_prompt_says_whether_reasoning_is_open(prompt, continued_text, state):
    prompt += continued_text
    assert choose(TEMPLATE).reasoning_state_after(prompt, continued_text) == state
    assert choose("").reasoning_state_after(prompt, continued_text) == ReasoningState.CLOSED
