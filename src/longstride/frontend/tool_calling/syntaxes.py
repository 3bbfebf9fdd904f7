"""The syntaxes of a single tool call. `parsers/` has a parser for each, and `grammar/` writes a grammar for each."""

import re
from dataclasses import dataclass
from typing import ClassVar, Self

from longstride.frontend.tokenization.markers import DSML, END_TOOL_CALL


@dataclass(frozen=True)
class JsonSyntax:
    """A JSON object, as Qwen3, Granite and Llama 3 write it: {"name": "add", "arguments": {"x": 1}}."""

    arguments_key: str  # grammars ask for the model's own key, and the parser reads either

    opening: ClassVar[str] = "{"
    # Llama 3 may write this member before the name.
    type_member: ClassVar[tuple[str, ...]] = ('"type"', ":", '"function"', ",")


@dataclass(frozen=True)
class TaggedSyntax:
    """A tag for the function around a tag for each parameter. A string is written bare, and other values as JSON."""

    opening: str  # the function's opening tag, up to the tool's name
    function_end: str
    parameter_start: str  # up to the key
    key_end: str
    key_characters: re.Pattern[str]
    parameter_end: str
    calls_end: str  # the marker after the last call
    has_values_on_own_lines: bool  # the newlines around a value are markup, and a tag within a line is text


@dataclass(frozen=True)
class XmlSyntax(TaggedSyntax):
    """Qwen3.5's tags, each on its own line: <function=add><parameter=x>1</parameter></function>.

    Only the schema tells 1 from "1".
    """


@dataclass(frozen=True)
class DsmlSyntax(TaggedSyntax):
    """DeepSeek's tags: an invoke tag around parameter tags, each of which says whether it holds a string."""

    calls_start: str

    @classmethod
    def with_tag_names(cls, *, calls: str, invoke: str, parameter: str) -> Self:
        """DeepSeek's versions differ only in these names."""
        return cls(
            calls_start=f"<{DSML}{calls}>",
            opening=f'<{DSML}{invoke} name="',
            function_end=f"</{DSML}{invoke}>",
            parameter_start=f'<{DSML}{parameter} name="',
            key_end='"',
            key_characters=re.compile(r'[^"\n]*'),
            parameter_end=f"</{DSML}{parameter}>",
            calls_end=f"</{DSML}{calls}>",
            has_values_on_own_lines=False,
        )


@dataclass(frozen=True)
class NamedJsonSyntax:
    """The tool's name and then its arguments as JSON, as Mistral Small 3.2 writes them: add[ARGS]{"x": 1}."""

    opening: ClassVar[str] = ""


@dataclass(frozen=True)
class GemmaSyntax:
    """Gemma 4's call:add{x:1,unit:<|"|>cm<|"|>}. It is JSON with bare keys, and strings that need no escapes."""

    opening: ClassVar[str] = "call:"


@dataclass(frozen=True)
class HarmonySyntax:
    """A message of gpt-oss whose header names a function as its recipient, and whose text is the arguments as JSON."""

    opening: ClassVar[str] = "to=functions."


CallSyntax = JsonSyntax | XmlSyntax | DsmlSyntax | NamedJsonSyntax | GemmaSyntax | HarmonySyntax

NAMED_JSON = NamedJsonSyntax()
GEMMA = GemmaSyntax()
HARMONY = HarmonySyntax()
JSON = JsonSyntax(arguments_key="arguments")
LLAMA_JSON = JsonSyntax(arguments_key="parameters")
XML = XmlSyntax(
    opening="<function=",
    function_end="</function>",
    parameter_start="<parameter=",
    key_end=">",
    key_characters=re.compile(r"[^>\n]*"),
    parameter_end="</parameter>",
    calls_end=END_TOOL_CALL,
    has_values_on_own_lines=True,
)
DEEPSEEK_V4 = DsmlSyntax.with_tag_names(calls="tool_calls", invoke="invoke", parameter="parameter")
DEEPSEEK_V41 = DsmlSyntax.with_tag_names(calls=" calls", invoke=" invoke", parameter=" parameter")
