import json

import pytest
from transformers import AutoTokenizer

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.chat.reasoning_effort import REASONING_EFFORTS
from longstride.frontend.chat.template import ChatTemplate
from longstride.frontend.tokenization.tokenizer import Tokenizer
from tests.checkpoints import SMOLLM
from tests.frontend.agents import TEMPLATE
from tests.frontend.chat.messages import message, text_parts, tool_call_message
from tests.frontend.vocabularies import byte_level, save

HELLO = [message("user", "hello {{ 1 + 1 }}")]
EVERY_FEATURE = """{{ bos_token }}year {{ strftime_now('%Y') | length }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% if message.role == 'assistant' %}
        {% generation %}{% set inner = 1 %}{{ message.content | trim }}{% endgeneration %}{{ inner }}
    {% else %}
  {{ message | tojson }} {{ message | tojson(indent=2, sort_keys=true) }}
    {% endif %}
{% endfor %}
{{ tools is none }} {{ flavour }}{% if add_generation_prompt %}{{ eos_token }}{% endif %}
"""
CLEAN = "{% for m in messages %}\n{{ m.role + ': ' + m.content -}}\n{% endfor %}\n{% if 1 %}\nyou:\n{% endif %}\n"
# It refuses what Mistral's templates refuse, and like them writes the system message into one of the user's.
ALTERNATING = r"""
{%- set system = messages[0].content if messages[0].role == 'system' %}
{%- set chat = messages[1:] if system else messages %}
{%- for m in chat if m.role != 'tool' and not m.tool_calls %}
    {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('out of turn') }}{% endif %}
{%- endfor %}
{%- for m in chat %}
    {{- m.role }}:{{ system + '\n\n' if system and m.role == 'user' and SYSTEM_PLACE }}{{ m.content }}|
{%- endfor %}"""


def load_template(model, given=None):
    source = ModelSource(str(model))
    return ChatTemplate(source, Tokenizer(source).named_tokens, given)


@pytest.fixture
def folder(tmp_path):
    return save(byte_level(), tmp_path, chat_template=EVERY_FEATURE)


@pytest.mark.parametrize("is_real_model", [False, pytest.param(True, marks=pytest.mark.hub)])
def test_prompts_match_transformers(folder, is_real_model):
    model = SMOLLM if is_real_model else folder
    messages = [
        message("system", "Be brief."),
        message("user", "<é> & 'so' {{ on }}"),
        message("assistant", " yes "),
        *HELLO,
    ]
    oracle = AutoTokenizer.from_pretrained(model)
    expected = oracle.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, flavour="mint")
    assert load_template(model).render(messages, {"flavour": "mint"}) == expected


def test_the_flag_wins_over_the_file_and_the_file_over_the_config(tmp_path):
    named_templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "config"}]
    folder = save(byte_level(), tmp_path, chat_template=named_templates)
    assert load_template(folder).render(HELLO) == "config"

    (folder / "chat_template.jinja").write_text("file")
    assert load_template(folder).render(HELLO) == "file"

    given = folder / "mine.jinja"
    given.write_text("flag")
    assert load_template(folder, given).render(HELLO) == "flag"
    assert load_template(folder, "{{ 'inline' }}").render(HELLO) == "inline"


def test_messages_are_taken_as_agents_send_them(folder):
    call = {"id": "0", "type": "function", "function": {"name": "add", "arguments": '{"x": 7}'}}
    messages = [
        message("system", text_parts("s1 ", "s2")),
        message("developer", text_parts("d1 ", "d2")),
        message("user", text_parts("u1 ", "u2")),
        message("assistant", text_parts("a1 ", "a2")),
        message("assistant", None, tool_calls=[call]),
        message("tool", text_parts("t1 ", "t2"), tool_call_id="0"),
    ]
    template = (
        "{% for m in messages %}{{ m.role + ':' + m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments.x }}{% endfor %}|{% endfor %}"
    )
    expected = "system:s1 s2|system:d1 d2|user:u1 u2|assistant:a1 a2|assistant:7|tool:t1 t2|"
    assert load_template(folder, template).render(messages) == expected


def test_a_template_that_wants_one_system_message_and_a_user_gets_them(folder):
    template = load_template(folder, TEMPLATE)

    def render(*roles):
        messages = [message(role, f"{role[0]}{index}") for index, role in enumerate(roles)]
        prompt = template.render(messages, {"add_generation_prompt": False})
        return prompt.replace("<|turn|>", "")

    assert render("system", "developer") == "system:s0\n\nd1</s>user:</s>"
    with_late_system = render("user", "system", "assistant", "system", "system")
    assert with_late_system == "user:u0\n\ns1</s>assistant:a2</s>user:s3\n\ns4</s>"


@pytest.mark.parametrize(
    ("system_place", "roles", "expected"),
    [
        ("loop.last", "system user user", "user:0+1+2|"),
        ("loop.last", "system user call tool", "user:0+1|assistant:2|tool:3|"),
        ("loop.last", "system user call tool user", "user:1|assistant:2|tool:3|assistant: |user:0+4|"),
        ("loop.first", "system assistant assistant system user", "user:0+ |assistant:1+2|user:3+4|"),
        ("raise_exception('no system role')", "system user assistant user", "user:0+1|assistant:2|user:3|"),
    ],
)
def test_a_template_whose_turns_must_alternate_shows_every_message(folder, system_place, roles, expected):
    template = ALTERNATING.replace("SYSTEM_PLACE", system_place)
    messages = []
    for index, role in enumerate(roles.split()):
        fields = tool_call_message("f", "{}") if role == "call" else {"role": role}
        messages.append(fields | {"content": str(index)})

    assert load_template(folder, template).render(messages).replace("\n\n", "+") == expected


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [("", "{}"), (None, "{}"), ('{"x": ', "{}"), ("[1]", "{}"), ({"x": 1}, '{"x": 1}'), (r'"{\"x\": 1}"', '{"x": 1}')],
)
def test_earlier_arguments_of_any_kind_are_taken(folder, arguments, shown):
    template = load_template(folder, "{{ messages[-1].tool_calls[0].function.arguments | tojson }}")
    call_message = tool_call_message("f", arguments)
    del call_message["content"]
    assert template.render([call_message]) == shown


def test_variables_replace_neither_messages_nor_functions(folder):
    template = load_template(folder, "{{ messages[0].content }} {{ range(2) | list }} {{ flavour }}")
    variables = {"messages": [], "range": "mine", "flavour": "{{ 2 + 2 }}"}
    assert template.render(HELLO, variables) == "hello {{ 1 + 1 }} [0, 1] {{ 2 + 2 }}"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one"),
        (["hello"], r"messages\[0\] must be an object"),
        ([{"role": ["user"], "content": ""}], "role must be one of"),
        ([{"role": "user"}], "content must be"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
        ([{"role": "user", "content": [{"type": "text", "text": 1}]}], "must look like"),
        ([{"role": "assistant", "tool_calls": 3}], "must be a list"),
        ([{"role": "assistant", "tool_calls": [3]}], "function with a name"),
    ],
)
def test_bad_messages_are_refused_with_their_cause(folder, messages, cause):
    with pytest.raises(RequestError, match=cause):
        load_template(folder).render(messages)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_failing_template_refuses_the_request(folder, template, cause):
    with pytest.raises(RequestError, match=cause):
        load_template(folder, template).render(HELLO)


def test_a_bad_flag_fails_at_once_and_a_missing_template_only_in_chat(tmp_path):
    folder = save(byte_level(), tmp_path, chat_template=None)
    with pytest.raises(LongstrideError, match=r"absent\.jinja"):
        load_template(folder, folder / "absent.jinja")
    with pytest.raises(LongstrideError, match="line 2"):
        load_template(folder, "\n{% if %}")

    template = load_template(folder)
    with pytest.raises(RequestError, match="--chat-template"):
        template.render(HELLO)


@pytest.mark.parametrize(
    ("accepted", "expected"),
    [
        (["low", "medium", "xhigh"], "off low low medium xhigh xhigh xhigh"),
        (["none", "high"], "none high high high high high high"),
        (REASONING_EFFORTS, " ".join(REASONING_EFFORTS)),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_accepts(folder, accepted, expected):
    template = load_template(
        folder,
        "{% set effort = reasoning_effort | default('unset') %}{% if enable_thinking is false %}off"
        f"{{% elif effort in {[*accepted, 'unset']} %}}"
        "{{ effort }}{% else %}{{ raise_exception('no such effort') }}{% endif %}",
    )

    def render(effort):
        return template.render(HELLO, {"reasoning_effort": effort})

    assert " ".join(map(render, REASONING_EFFORTS)) == expected
    assert render(" High") == render("high")
    assert render(None) == "unset"
    with pytest.raises(RequestError, match="no such effort"):
        render("much")


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.jinja", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.jinja", " \n" + CLEAN.replace("}\n", "} \t\n") + "\n \n"),
        ("tokenizer_config.json", "\ufeff" + json.dumps({"chat_template": CLEAN}, indent=1).replace("\n", " \r\n")),
        ("config.txt", json.dumps({"chat_template": [{"name": "default", "template": CLEAN}]})),
    ],
)
def test_a_template_file_is_read_as_users_save_it(folder, tmp_path_factory, name, saved):
    file = tmp_path_factory.mktemp("given") / name
    file.write_bytes(saved.encode())
    assert load_template(folder, str(file)).render(HELLO) == "user: hello {{ 1 + 1 }}you:\n"


@pytest.mark.parametrize(
    ("name", "saved", "cause"),
    [
        ("a.jinja", b"", "is empty"),
        ("a.jinja", b"\xef\xbb\xbf \r\n", "is empty"),
        ("a.jinja", CLEAN.encode("utf-16"), "is not UTF-8"),
        ("a.jinja", CLEAN.replace("\n", " \n").encode(), "has spaces at the end of line 5"),
        ("a.json", b'{"eos_token": "</s>"}', "holds no chat_template"),
        ("a.json", b'{"chat_template": "{{ messages }}"', "as JSON"),
    ],
)
def test_a_template_file_that_cannot_be_read_rightly_is_refused_by_name(folder, name, saved, cause):
    file = folder / name
    file.write_bytes(saved)
    with pytest.raises(LongstrideError, match=f"{name} {cause}"):
        load_template(folder, file)
