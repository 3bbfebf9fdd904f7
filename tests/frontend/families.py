"""Small stand-ins for the tokenizers and chat templates of several families, and their models' outputs."""

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.frontend.chat.renderer import ChatRenderer
from longstride.frontend.chat.request import Chat
from longstride.frontend.chat.template import ChatTemplate
from longstride.frontend.grammar.compiler import GrammarCompiler
from longstride.frontend.grammar.factory import MatcherFactory
from longstride.frontend.parsers.output_format import OutputFormat
from longstride.frontend.parsers.output_parser import OutputParser
from longstride.frontend.parsers.parts import merge_parts, text_of, tool_calls
from longstride.frontend.tokenization.markers import MARKERS
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.frontend.tool_calling.formats import TOOL_FORMATS
from longstride.frontend.tool_calling.tools import Tools
from tests.frontend.agents import EOS
from tests.frontend.grammar.harness import accepts
from tests.frontend.parsers.harness import Parsed
from tests.frontend.vocabularies import byte_level, save

VOCAB_SIZE = 352
NO_TOOLS = Tools()
QUESTION = [{"role": "user", "content": "Hi"}]

# Each refuses what the published template refuses.
TEMPLATES = {
    "harmony": """Reasoning: {{ reasoning_effort | default('medium') }}
{%- for tool in tools or [] %}{{ '//' + tool.function.description + tool.function.name }}
    {%- for schema in tool.function.parameters.properties.values() if schema.enum and schema.default is defined %}
        {{- '=' + schema.default }}
    {%- endfor %}
{%- endfor %}
{%- for m in messages %}
    {%- if m.tool_calls %}
        {%- if m.content and m.thinking %}{{ raise_exception('both content and thinking') }}{% endif %}
        {%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif -%}
        <|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|message|><|call|>
    {%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}""",
    "gemma4": """{{ tools | tojson }}{% for m in messages %}<|turn|>({{ m.reasoning_content }}){{ m.content }}
{%- for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}{}<tool_call|>{% endfor %}{% endfor -%}
<|turn|>{% if not enable_thinking %}{{ '<|channel>thought\\n<channel|>' }}{% endif %}""",
    "mistral": """{{ tools | tojson }}{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}
{%- for call in m.tool_calls %}
    {%- if call.id | length != 9 %}{{ raise_exception('an id of another length') }}{% endif -%}
    [TOOL_CALLS]{{ call.function.name }} {{ call.id }}
{%- endfor %}{% endfor %}""",
}
TEMPLATES["nemotron"] = "{{ tools | tojson }}{# <TOOLCALL> #}{% for m in messages %}{{ m.content }}{% endfor %}"
# As in Mistral Small 3.2's, calls hide a message's text. As in Ministral 3's, reasoning is a part of the content.
TEMPLATES["mistral_named"] = """{{ tools | tojson }}{% for m in messages %}
{%- for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.id }}
{%- else %}
    {%- if m.role == 'assistant' and not m.content %}{{ raise_exception('an empty reply') }}
    {%- elif m.content is string %}{{ m.content }}
    {%- else %}[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}
{%- endfor %}{{ m.tool_call_id }}{% endfor %}"""


class Family:
    """A family's front end, from a chat to its prompt, its grammar and its parsed output. Markers are special."""

    def __init__(self, folder, name):
        backend = byte_level()
        backend.add_special_tokens(list(MARKERS))
        source = ModelSource(save(backend, folder, chat_template=TEMPLATES[name]))
        self.tokenizer = Tokenizer(source)
        template = ChatTemplate(source, self.tokenizer.named_tokens)
        self.format = OutputFormat.choose(template.text, EngineOptions())
        assert self.format.tool_format_name == name

        self._renderer = ChatRenderer(self.tokenizer, template, self.format, EngineOptions())
        self._formats = (TOOL_FORMATS[name], self.format.reasoning_format)
        self._factory = MatcherFactory(self.tokenizer, VOCAB_SIZE)
        self._compiler = GrammarCompiler(self._factory.backend, *self._formats)

    def render(self, messages=QUESTION, tools=NO_TOOLS, *, continues=False, **variables):
        return self._renderer.render(Chat(messages, variables, tools, continues), context_length=None)

    def text(self, token_ids):
        return b"".join(map(self.tokenizer.token_bytes, token_ids)).decode(errors="replace")

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def new_parser(self, prompt):
        return OutputParser(prompt.reasoning_state, prompt.tools, *self._formats)

    def parse(self, text, prompt, *, is_truncated=False):
        """Parses an output in chunks of several sizes, which must all give the same result."""
        results = []
        for chunk_size in (1, 2, 3, 7, len(text) + 1):
            parser = self.new_parser(prompt)
            for start in range(0, len(text), chunk_size):
                parser.add(text[start : start + chunk_size])
            parser.add("", is_last=True, is_truncated=is_truncated)
            results.append(merge_parts(parser.parts))

        parts = results[0]
        assert all(other == parts for other in results)
        calls = [(call.name, call.arguments) for call in tool_calls(parts)]
        return Parsed(text_of(parts, "reasoning"), text_of(parts, "text"), calls)

    def new_matcher(self, prompt, budget=None, **constraint):
        spec = self._compiler.compile(SamplingParams(**constraint), prompt.tools, prompt.reasoning_state, budget)
        return self._factory.grammar_matcher(spec, [EOS])

    def allows(self, text, prompt, **request):
        """Says whether an output may be the text and then end."""
        return accepts(self.new_matcher(prompt, **request), [*self.encode(text), EOS])
