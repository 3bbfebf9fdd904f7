"""A tiny model that reasons and calls tools as Qwen does, and says what a test tells it to."""

import json

import numpy as np
from tokenizers import AddedToken

from longstride.frontend.tokenization.markers import DSML
from longstride.frontend.tokenization.markers import MARKERS as ALL_MARKERS
from tests.checkpoints import write_checkpoint
from tests.frontend.vocabularies import VOCAB_SIZE, byte_level, save

EOS = 1
MARKERS = ALL_MARKERS[:7]  # Qwen's, DeepSeek's, Granite's and Llama's; the vocabulary has room for no more

# It refuses what Qwen3.5's template refuses, and like it keeps only the reasoning after the last user message.
TEMPLATE = r"""
{%- set last = namespace(user=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{%- if last.user < 0 %}{{ raise_exception('nobody asks') }}{% endif %}
{%- for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}
{%- for m in messages %}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('a late system message') }}{% endif %}
    {{- '<|turn|>' + m.role + ':' }}
    {%- if m.role == 'assistant' and loop.index0 > last.user %}
        {{- '<think>\n' + m.reasoning_content | default('') + '\n</think>\n\n' }}
    {%- endif %}
    {{- m.content | trim }}
    {%- for call in m.tool_calls %}
        {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
        {%- for key, value in call.function.arguments | items %}
            {{- '<parameter=' + key + '>\n' + value | string + '\n</parameter>\n' }}
        {%- endfor %}
        {{- '</function>\n</tool_call>' }}
    {%- endfor %}
    {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|turn|>assistant:<think>\n' + ('\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""


def tool(name, properties=None, *, strict=False, **schema):
    """Returns a tool's definition in OpenAI's form. Other keywords go into its schema."""
    parameters = {"type": "object", "properties": properties or {}, **schema}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def xml_call(name, **arguments):
    lines = ["<tool_call>", f"<function={name}>"]
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value)
        lines += [f"<parameter={key}>", text, "</parameter>"]
    lines += ["</function>", "</tool_call>"]
    return "\n".join(lines)


def json_call(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def dsml_calls(*calls, spaced=False):
    """Returns DeepSeek-V4's block, or with `spaced` V4.1's, of calls that are each a name and its arguments."""
    block = f"{DSML} calls" if spaced else f"{DSML}tool_calls"
    prefix = f"{DSML} " if spaced else DSML

    lines = [f"<{block}>"]
    for name, arguments in calls:
        lines.append(f'<{prefix}invoke name="{name}">')
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            text = value if is_string else json.dumps(value, ensure_ascii=False)
            opening_tag = f'<{prefix}parameter name="{key}" string="{json.dumps(is_string)}">'
            lines.append(f"{opening_tag}{text}</{prefix}parameter>")
        if spaced and not arguments:
            lines.append("")
        lines.append(f"</{prefix}invoke>")
    lines.append(f"</{block}>")
    return "\n".join(lines)


def format_calls(tool_format, *calls):
    """Returns an output of these calls, each a name and its arguments, in any tool format."""
    if tool_format.endswith("dsml"):
        return dsml_calls(*calls, spaced=tool_format == "spaced_dsml")
    if tool_format == "granite":
        objects = [{"name": name, "arguments": arguments} for name, arguments in calls]
        return "<|tool_call|>" + json.dumps(objects)
    if tool_format == "llama3":
        objects = [{"name": name, "parameters": arguments} for name, arguments in calls]
        return "; ".join(map(json.dumps, objects))
    format_call = xml_call if tool_format == "xml" else json_call
    return "\n".join(format_call(name, **arguments) for name, arguments in calls)


def write_tokenizer(folder, markers="added"):
    """The markers are "added" tokens, "special" ones, or "plain" text. Two tokens run on past a marker's end."""
    tokenizer = byte_level()
    tokenizer.add_tokens([">x", ">\n"])
    if markers != "plain":
        tokenizer.add_tokens([AddedToken(marker, special=markers == "special") for marker in MARKERS])
    return save(tokenizer, folder, chat_template=TEMPLATE)


def write_agent(folder, markers="added"):
    write_checkpoint(folder, vocab_size=VOCAB_SIZE, eos_token_id=2, max_position_embeddings=2048)
    return write_tokenizer(folder, markers)


def allows_token(bitmask, token):
    """Says whether a token bitmask allows the token. None allows every token."""
    if bitmask is None:
        return True
    word, bit = divmod(token, 32)
    return bool((bitmask[word] >> bit) & 1)


class ScriptedMatcher:
    """Stands in for a trained model: it forces its tokens until the request's own grammar matcher forbids one."""

    def __init__(self, tokens, matcher):
        self._tokens = list(tokens)
        self._matcher = matcher

    def allowed(self, drafts):
        bitmasks = [None] * (len(drafts) + 1)
        if self._matcher:
            bitmasks = self._matcher.allowed(drafts)

        for index, token in enumerate(self._tokens[: len(bitmasks)]):
            if not allows_token(bitmasks[index], token):
                break
            is_token = np.arange(VOCAB_SIZE) == token
            bitmasks[index] = np.packbits(is_token, bitorder="little").view(np.int32)
            if index == len(drafts) or drafts[index] != token:
                return bitmasks[: index + 1]
        return bitmasks

    def advance(self, token):
        follows_script = self._tokens[:1] == [token]
        self._tokens = self._tokens[1:] if follows_script else []
        if self._matcher:
            self._matcher.advance(token)


class OutputScripter:
    """Scripts the outputs of a front end's requests, and keeps the latest prompt."""

    def __init__(self, front_end):
        self.tokens = []
        self.prompt_ids = []
        self._tokenizer = front_end.tokenizer
        self._build_constraints = front_end.constraint_builder
        self._engine = front_end.client.engine
        front_end.client.add = self.add

    def set_output(self, text):
        """Sets the text of every later output. An empty text leaves the model free."""
        self.tokens = []
        if text:
            self.tokens = [*self._tokenizer.encode(text, add_special_tokens=False), EOS]

    @property
    def prompt(self):
        return b"".join(map(self._tokenizer.token_bytes, self.prompt_ids)).decode()

    def add(self, request):
        self.prompt_ids = list(request.prompt_token_ids)
        constraints = None
        if self.tokens:
            constraints = self._build_constraints(request)
            constraints = constraints._replace(grammar=ScriptedMatcher(self.tokens, constraints.grammar))
        self._engine.add(request, constraints)
