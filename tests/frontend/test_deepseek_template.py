# ruff: noqa: RUF001  (DeepSeek's tokens have full-width bars)
import hashlib

import pytest

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.chat.template import ChatTemplate
from tests.checkpoints import edit_json
from tests.frontend.agents import dsml_calls

BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
SYSTEM, USER, ASSISTANT = "<｜System｜>", "<｜User｜>", "<｜Assistant｜>"
OFF = {"enable_thinking": False}
FIRST_ENCODER = 'raise SystemExit\n# REASONING_EFFORT_PROMPTS\nREASONING_EFFORT_MAX = "..."\n'
LATER_ENCODER = 'raise SystemExit\nREASONING_EFFORT_PROMPTS: Dict[str, str] = {"low": "", "high": ".", "max": ".."}\n'
TOOLS = [{"function": {"parameters": {"type": "object"}, "name": "f", "description": "é"}}, {"function": {"name": "g"}}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


HELLO = [say("user", "u")]
CHAT = [*HELLO, say("assistant", "a", reasoning_content="r"), say("user", "v")]


def load(folder, given=None, **config):
    edit_json(folder / "config.json", **config)
    return ChatTemplate(ModelSource(folder), {}, given)


def load_v4(folder, encoder, **config):
    if encoder:
        (folder / "encoding").mkdir()
        (folder / "encoding/encoding_dsv4.py").write_text(encoder)
    return load(folder, architectures=["DeepseekV4ForCausalLM"], **config)


def preface(template, effort):
    return template.render(HELLO, {"reasoning_effort": effort}).removeprefix(BEGIN).partition(USER)[0]


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return load_v4(tmp_path_factory.mktemp("v4"), LATER_ENCODER)


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    return load(tmp_path_factory.mktemp("v41"), architectures=["DeepseekV41ForCausalLM"])


@pytest.fixture(params=["v4", "v41"])
def template(request):
    return request.getfixturevalue(request.param)


def turns(prompt):
    return prompt[prompt.index(USER) :]


def test_the_config_chooses_it_over_a_stored_template_but_not_over_a_given_one(tmp_path, v4, v41):
    (tmp_path / "chat_template.jinja").write_text("stored")
    assert load(tmp_path, model_type="deepseek_v3").text == "stored"
    assert load(tmp_path, model_type="deepseek_v4").text == v4.text != v41.text
    assert load(tmp_path, model_type="deepseek_v41").text == v41.text
    assert load(tmp_path, "{{ 'given' }}").render(HELLO) == "given"


def test_system_messages(v4, v41):
    messages = [say("system", "s"), say("developer", "d"), *HELLO, say("system", "late")]
    assert v4.render(messages, OFF) == f"{BEGIN}s\n\nd{USER}u\n\nlate{ASSISTANT}</think>"
    assert v41.render(messages, OFF) == f"{BEGIN}{SYSTEM}s{SYSTEM}d{USER}u{SYSTEM}late{ASSISTANT}</think>"


def test_earlier_reasoning_is_dropped_unless_there_are_tools(template):
    dropped, kept = (f"{USER}u{ASSISTANT}{thought}</think>a{END}{USER}v{ASSISTANT}" for thought in ("", "<think>r"))
    assert turns(template.render(CHAT)) == f"{dropped}<think>"
    assert template.render(CHAT, OFF) == template.render(CHAT, {"reasoning_effort": "none"})
    assert template.render(CHAT, OFF) == f"{BEGIN}{dropped}</think>"
    assert turns(template.render(CHAT, {"tools": TOOLS} | OFF)) == f"{dropped}</think>"
    for variables in ({"tools": TOOLS}, {"drop_thinking": False}):
        assert turns(template.render(CHAT, variables)) == f"{kept}<think>"
    assert turns(template.render(CHAT[:2], continued=True)) == f"{USER}u{ASSISTANT}<think>r</think>a"


def test_efforts(v4, v41):
    assert preface(v4, None) == preface(v4, "low") == preface(v4, "minimal") == ""
    assert preface(v4, "medium") == preface(v4, "high") == preface(v4, "xhigh")
    assert preface(v4, "high").startswith("Reasoning Effort: Absolute maximum")
    assert preface(v4, "max").startswith("Reasoning Effort: Beyond maximum")
    for effort, level in {None: 75, "minimal": 50, "low": 50, "medium": 75, "max": 100, 1: 1}.items():
        assert preface(v41, effort).startswith(f"{SYSTEM}Reasoning Effort: {level} (range")
    for template, effort in [(v4, "much"), (v4, 50), (v41, "much"), (v41, 0), (v41, 101), (v41, True), (v41, [])]:
        with pytest.raises(RequestError, match="reasoning_effort must be none, minimal"):
            preface(template, effort)


@pytest.mark.parametrize("encoder", [FIRST_ENCODER, None])
def test_the_first_releases_of_v4_add_a_text_only_at_max(tmp_path, v4, encoder):
    first = load_v4(tmp_path, encoder)
    assert {preface(first, effort) for effort in (None, "minimal", "low", "medium", "high", "xhigh")} == {""}
    assert preface(first, "max") == preface(v4, "high")


def test_the_config_can_name_the_release(tmp_path, v4):
    later = load_v4(tmp_path, FIRST_ENCODER, dsv4_reasoning_effort_profile="official")
    assert preface(later, "max") == preface(v4, "max")
    with pytest.raises(LongstrideError, match="preview or official"):
        load(tmp_path, dsv4_reasoning_effort_profile="newest")


def test_parallel_calls_and_their_results_in_order(template, v41):
    calls = [("f", {"text": 'a "b"\n', "items": [1, {"é": None}]}), ("g", {})]
    made = [{"id": name, "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    parts = [{"type": "text", "text": text} for text in "12"]
    messages = [*HELLO, say("assistant", None, reasoning="r", tool_calls=made)]
    messages += [say("tool", parts, tool_call_id="g"), say("tool", "0", tool_call_id="f"), say("user", parts)]
    prompt = template.render(messages, {"tools": TOOLS})
    assert turns(prompt) == (
        f"{USER}u{ASSISTANT}<think>r</think>\n\n{dsml_calls(*calls, spaced=template is v41)}{END}"
        f"{USER}<tool_result>0</tool_result>\n\n<tool_result>1\n\n2</tool_result>\n\n1\n\n2{ASSISTANT}<think>"
    )
    assert '\n{"name": "f", "description": "é", "parameters": {"type": "object"}}\n' in prompt
    assert '\n{"name": "g", "description": "", "parameters": {}}\n' in prompt


@pytest.mark.parametrize(
    ("version", "variables", "digest"),
    [
        ("v4", {"tools": TOOLS, "reasoning_effort": "high"}, "2e8add90a08f"),
        ("v4", {"reasoning_effort": "max", "response_schema": {"type": "json_object"}}, "0571c0e9d64a"),
        ("v4", {"response_schema": {"type": "array"}} | OFF, "dd1a70e1a972"),
        ("v41", {"tools": TOOLS}, "a1f457837acd"),
        ("v41", {"response_schema": {"type": "json_object"}}, "b6f927274282"),
    ],
)
def test_the_words_that_the_models_were_trained_on(request, version, variables, digest):
    """The digests are of the prompts that DeepSeek's own encoder, deepseek-recipe 0.2.0, gives these requests."""
    prompt = request.getfixturevalue(version).render([say("system", "s"), say("user", "json")], variables)
    assert hashlib.sha256(prompt.encode()).hexdigest()[:12] == digest
