"""A tiny model that thinks and calls tools as Qwen does, and says what a test tells it to."""

import json

import numpy as np
from tokenizers import AddedToken

from longstride.frontend.tokenization.markers import DSML, MARKERS
from tests.checkpoints import write_checkpoint
from tests.frontend.vocabularies import VOCAB_SIZE, byte_level, save

EOS = 1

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
    parameters = {"type": "object", "properties": properties or {}, **schema}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def xml_call(name, **arguments):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def json_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def dsml_calls(*calls, spaced=False):
    """DeepSeek-V4's block, or V4.1's, of calls that are each a name and its arguments."""
    block, mark = (f"{DSML} calls", f"{DSML} ") if spaced else (f"{DSML}tool_calls", DSML)
    lines = [f"<{block}>"]
    for name, arguments in calls:
        lines.append(f'<{mark}invoke name="{name}">')
        for key, value in arguments.items():
            flag, text = ("true", value) if isinstance(value, str) else ("false", json.dumps(value, ensure_ascii=False))
            lines.append(f'<{mark}parameter name="{key}" string="{flag}">{text}</{mark}parameter>')
        lines += [""] * (spaced and not arguments) + [f"</{mark}invoke>"]
    return "\n".join([*lines, f"</{block}>"])


def written_calls(form, *calls):
    """An output of these calls, each a name and its arguments, in any format."""
    if form.endswith("dsml"):
        return dsml_calls(*calls, spaced=form == "spaced_dsml")
    if form == "granite":
        return "<|tool_call|>" + json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls])
    if form == "llama3":
        return "; ".join(json.dumps({"name": name, "parameters": arguments}) for name, arguments in calls)
    write = xml_call if form == "xml" else json_call
    return "\n".join(write(name, **arguments) for name, arguments in calls)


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


def permits(mask, token):
    return mask is None or bool(mask[token // 32] >> token % 32 & 1)


class Script:
    """Stands in for a trained model: it picks its tokens until the request's own guide forbids one."""

    def __init__(self, tokens, guide):
        self.tokens, self.guide = list(tokens), guide

    def allowed(self, drafts):
        masks = self.guide.allowed(drafts) if self.guide else [None] * (len(drafts) + 1)
        for index, token in enumerate(self.tokens[: len(masks)]):
            if not permits(masks[index], token):
                break
            masks[index] = np.packbits(np.arange(VOCAB_SIZE) == token, bitorder="little").view(np.int32)
            if list(drafts[index : index + 1]) != [token]:
                return masks[: index + 1]
        return masks

    def advance(self, token):
        self.tokens = self.tokens[1:] if self.tokens[:1] == [token] else []
        if self.guide:
            self.guide.advance(token)


class Director:
    """Gives the answers that a pipeline runs a script, and keeps the latest prompt."""

    def __init__(self, pipeline):
        self.tokens, self.prompt_ids = [], []
        self._tokenizer = pipeline.tokenizer
        self._build_constraints = pipeline.constraint_builder
        self._engine = pipeline.client.engine
        pipeline.client.add = self.add

    def says(self, text):
        self.tokens = [*self._tokenizer.encode(text, add_special_tokens=False), EOS] if text else []

    @property
    def prompt(self):
        return b"".join(map(self._tokenizer.token_bytes, self.prompt_ids)).decode()

    def add(self, request):
        self.prompt_ids = request.prompt_token_ids
        constraints = None
        if self.tokens:
            constraints = self._build_constraints(request)
            constraints = constraints._replace(grammar=Script(self.tokens, constraints.grammar))
        self._engine.add(request, constraints)
