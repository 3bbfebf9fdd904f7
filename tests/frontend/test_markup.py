import pytest

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.protocol import ReasoningState
from longstride.errors import LongstrideError
from longstride.frontend.chat.built_in_templates import built_in_template
from longstride.frontend.parsers.output_format import OutputFormat
from tests.checkpoints import edit_json
from tests.frontend.agents import TEMPLATE


def choose(template, **flags):
    return OutputFormat.choose(template, EngineOptions(**flags))


def test_the_template_chooses_unless_a_flag_does():
    assert choose(TEMPLATE) == choose(TEMPLATE, reasoning_parser="auto") == OutputFormat(True, "xml", True)
    assert choose("{{ tools }} <tool_call>") == OutputFormat(False, "json", True)
    assert choose("{{ tools }}") == choose("{{ tools }} <function=") == OutputFormat(False, "generic", False)
    assert choose("{{ tools }}", reasoning_parser="deepseek-r1", tool_call_parser="qwen3_coder") == choose(TEMPLATE)
    assert choose(TEMPLATE, reasoning_parser="none", tool_call_parser="hermes") == OutputFormat(False, "json", True)
    for flag in ("reasoning_parser", "tool_call_parser"):
        with pytest.raises(LongstrideError, match=r"parser mistral is not supported; use one of auto, qwen3"):
            choose(TEMPLATE, **{flag: "mistral"})


@pytest.mark.parametrize(("version", "form"), [("v4", "dsml"), ("v41", "spaced_dsml")])
def test_deepseeks_parsers_follow_its_template_and_take_the_peers_names(tmp_path, version, form):
    expected = OutputFormat(True, form, True)
    edit_json(tmp_path / "config.json", model_type=f"deepseek_{version}")
    assert choose(built_in_template(ModelSource(tmp_path)).text) == expected
    for name in (f"deepseek-{version}", f"deepseek_{version}", f"deepseek{version}"):
        assert choose("{{ tools }}", reasoning_parser=name, tool_call_parser=name) == expected
        assert choose("", tool_call_parser=name) == OutputFormat(
            False, "generic", False
        )  # as the messages then describe


@pytest.mark.parametrize(
    ("prompt", "begun", "thinking"),
    [
        ("assistant\n<think>\n", "", ReasoningState.OPEN),
        ("assistant\n<think>\n\n</think>\n\n", "", ReasoningState.CLOSED),
        ("user: what is <think>? assistant\n", "", ReasoningState.UNDECIDED),
        ("user: what is <think>? assistant\n", "It is", ReasoningState.CLOSED),
        ("assistant\n", "<think>Well,", ReasoningState.OPEN),
    ],
)
def test_the_end_of_the_prompt_says_whether_thinking_is_open(prompt, begun, thinking):
    assert choose(TEMPLATE).thinking_after(prompt + begun, begun) == thinking
    assert choose("").thinking_after(prompt + begun, begun) == ReasoningState.CLOSED
