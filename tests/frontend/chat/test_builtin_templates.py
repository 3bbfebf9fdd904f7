# ruff: noqa: RUF001  (DeepSeek's tokens have full-width bars)
"""Our chat templates for DeepSeek-V4 and V4.1."""

import hashlib

import pytest

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.chat.template import ChatTemplate
from tests.checkpoints import edit_json
from tests.frontend.agents import dsml_calls
from tests.frontend.chat.messages import message, text_parts

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
SYSTEM = "<｜System｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"

NO_REASONING = {"enable_thinking": False}
FIRST_ENCODER = 'raise SystemExit\n# REASONING_EFFORT_PROMPTS\nREASONING_EFFORT_MAX = "..."\n'
LATER_ENCODER = 'raise SystemExit\nREASONING_EFFORT_PROMPTS: Dict[str, str] = {"low": "", "high": ".", "max": ".."}\n'
TOOLS = [{"function": {"parameters": {"type": "object"}, "name": "f", "description": "é"}}, {"function": {"name": "g"}}]
HELLO = [message("user", "u")]
CHAT = [*HELLO, message("assistant", "a", reasoning_content="r"), message("user", "v")]


def load_template(folder, given=None, **config):
    edit_json(folder / "config.json", **config)
    return ChatTemplate(ModelSource(folder), {}, given)


def load_v4(folder, encoder, **config):
    if encoder:
        (folder / "encoding").mkdir()
        (folder / "encoding/encoding_dsv4.py").write_text(encoder)
    return load_template(folder, architectures=["DeepseekV4ForCausalLM"], **config)


def preface(template, effort):
    """Returns what a prompt has before its first turn."""
    prompt = template.render(HELLO, {"reasoning_effort": effort})
    return prompt[: prompt.index(USER)].removeprefix(BOS)


def turns(prompt):
    return prompt[prompt.index(USER) :]


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return load_v4(tmp_path_factory.mktemp("v4"), LATER_ENCODER)


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    return load_template(tmp_path_factory.mktemp("v41"), architectures=["DeepseekV41ForCausalLM"])


@pytest.fixture(params=["v4", "v41"])
def template(request):
    return request.getfixturevalue(request.param)


def test_the_config_chooses_ours_over_the_models_template_but_not_over_a_given_one(tmp_path, v4, v41):
    (tmp_path / "chat_template.jinja").write_text("stored")
    assert v4.text != v41.text
    assert load_template(tmp_path, model_type="deepseek_v3").text == "stored"
    assert load_template(tmp_path, model_type="deepseek_v4").text == v4.text
    assert load_template(tmp_path, model_type="deepseek_v41").text == v41.text
    assert load_template(tmp_path, "{{ 'given' }}").render(HELLO) == "given"


def test_only_v41_keeps_system_messages_apart(v4, v41):
    messages = [message("system", "s"), message("developer", "d"), *HELLO, message("system", "late")]
    assert v4.render(messages, NO_REASONING) == f"{BOS}s\n\nd{USER}u\n\nlate{ASSISTANT}</think>"
    assert v41.render(messages, NO_REASONING) == f"{BOS}{SYSTEM}s{SYSTEM}d{USER}u{SYSTEM}late{ASSISTANT}</think>"


def test_earlier_reasoning_is_dropped_unless_there_are_tools(template):
    dropped = f"{USER}u{ASSISTANT}</think>a{EOS}{USER}v{ASSISTANT}"
    assert turns(template.render(CHAT)) == f"{dropped}<think>"
    assert template.render(CHAT, NO_REASONING) == f"{BOS}{dropped}</think>"
    assert template.render(CHAT, {"reasoning_effort": "none"}) == f"{BOS}{dropped}</think>"
    assert turns(template.render(CHAT, {"tools": TOOLS} | NO_REASONING)) == f"{dropped}</think>"

    kept = f"{USER}u{ASSISTANT}<think>r</think>a{EOS}{USER}v{ASSISTANT}"
    for variables in ({"tools": TOOLS}, {"drop_thinking": False}):
        assert turns(template.render(CHAT, variables)) == f"{kept}<think>"


def test_a_continued_message_keeps_its_reasoning(template):
    prompt = template.render(CHAT[:2], continue_final_message=True)
    assert turns(prompt) == f"{USER}u{ASSISTANT}<think>r</think>a"


def test_v4_has_a_text_for_high_efforts(v4):
    for effort in (None, "minimal", "low"):
        assert preface(v4, effort) == ""
    for effort in ("medium", "xhigh"):
        assert preface(v4, effort) == preface(v4, "high")
    assert preface(v4, "high").startswith("Reasoning Effort: Absolute maximum")
    assert preface(v4, "max").startswith("Reasoning Effort: Beyond maximum")


def test_v41_has_a_level_for_each_effort(v41):
    levels = {None: 75, "minimal": 50, "low": 50, "medium": 75, "max": 100, 1: 1}
    for effort, level in levels.items():
        assert preface(v41, effort).startswith(f"{SYSTEM}Reasoning Effort: {level} (range")


def test_an_unknown_effort_is_refused(v4, v41):
    for template, efforts in [(v4, ["much", 50]), (v41, ["much", 0, 101, True, []])]:
        for effort in efforts:
            with pytest.raises(RequestError, match="reasoning_effort must be none, minimal"):
                preface(template, effort)


@pytest.mark.parametrize("encoder", [FIRST_ENCODER, None])
def test_the_first_releases_of_v4_add_a_text_only_at_max(tmp_path, v4, encoder):
    first_release = load_v4(tmp_path, encoder)
    for effort in (None, "minimal", "low", "medium", "high", "xhigh"):
        assert preface(first_release, effort) == ""
    assert preface(first_release, "max") == preface(v4, "high")


def test_the_config_can_name_the_release(tmp_path, v4):
    later_release = load_v4(tmp_path, FIRST_ENCODER, dsv4_reasoning_effort_profile="official")
    assert preface(later_release, "max") == preface(v4, "max")
    with pytest.raises(LongstrideError, match="preview or official"):
        load_template(tmp_path, dsv4_reasoning_effort_profile="newest")


def test_parallel_calls_are_followed_by_their_results_in_order(template, v41):
    calls = [("f", {"text": 'a "b"\n', "items": [1, {"é": None}]}), ("g", {})]
    tool_calls = [{"id": name, "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    messages = [
        *HELLO,
        message("assistant", None, reasoning="r", tool_calls=tool_calls),
        message("tool", text_parts("1", "2"), tool_call_id="g"),
        message("tool", "0", tool_call_id="f"),
        message("user", text_parts("1", "2")),
    ]
    prompt = template.render(messages, {"tools": TOOLS})

    block = dsml_calls(*calls, spaced=template is v41)
    assert turns(prompt) == (
        f"{USER}u{ASSISTANT}<think>r</think>\n\n{block}{EOS}"
        f"{USER}<tool_result>0</tool_result>\n\n<tool_result>1\n\n2</tool_result>\n\n1\n\n2{ASSISTANT}<think>"
    )
    assert '\n{"name": "f", "description": "é", "parameters": {"type": "object"}}\n' in prompt
    assert '\n{"name": "g", "description": "", "parameters": {}}\n' in prompt


@pytest.mark.parametrize(
    ("version", "variables", "digest"),
    [
        ("v4", {"tools": TOOLS, "reasoning_effort": "high"}, "2e8add90a08f"),
        ("v4", {"reasoning_effort": "max", "response_schema": {"type": "json_object"}}, "0571c0e9d64a"),
        ("v4", {"response_schema": {"type": "array"}} | NO_REASONING, "dd1a70e1a972"),
        ("v41", {"tools": TOOLS}, "a1f457837acd"),
        ("v41", {"response_schema": {"type": "json_object"}}, "b6f927274282"),
    ],
)
def test_prompts_have_the_words_that_the_models_were_trained_on(request, version, variables, digest):
    """The digests are of the prompts that DeepSeek's own encoder, deepseek-recipe 0.2.0, gives these requests."""
    template = request.getfixturevalue(version)
    prompt = template.render([message("system", "s"), message("user", "json")], variables)
    assert hashlib.sha256(prompt.encode()).hexdigest()[:12] == digest
