"""The formats in which models write tool calls: the markers around the calls, and the syntax of each call."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from longstride.frontend.tokenization.markers import (
    DSML,
    END_TOOL_CALL,
    GEMMA_END_TOOL_CALL,
    GEMMA_TOOL_CALL,
    GRANITE_TOOL_CALL,
    HARMONY_CALL,
    HARMONY_START,
    LLAMA_TOOL_CALL,
    MISTRAL_TOOL_CALLS,
    NEMOTRON_END_TOOL_CALL,
    NEMOTRON_TOOL_CALL,
    TOOL_CALL,
)
from longstride.frontend.tool_calling.syntaxes import (
    DEEPSEEK_V4,
    DEEPSEEK_V41,
    GEMMA,
    HARMONY,
    JSON,
    LLAMA_JSON,
    NAMED_JSON,
    XML,
    CallSyntax,
    DsmlSyntax,
    JsonSyntax,
)

ToolFormatName = Literal[
    "xml",
    "json",
    "dsml",
    "spaced_dsml",
    "granite",
    "llama3",
    "mistral",
    "mistral_named",
    "nemotron",
    "gemma4",
    "harmony",
    "generic",
]


class UnmarkedCall(NamedTuple):
    """The texts around a tool's name that surely make a call, even where the model left out the start marker."""

    before_name: str
    after_name: str


@dataclass(frozen=True)
class ToolFormat:
    start_marker: str
    end_marker: str  # empty if nothing closes the calls
    syntaxes: tuple[CallSyntax, ...]  # the parser reads them all, and grammars ask for the first

    # A block is the calls between one pair of markers.
    has_single_block: bool = False  # all of an output's calls share one block, which an empty line sets off
    list_start: str = ""  # between the start marker and a block's first call
    separator: str = ""  # between the calls of a block

    other_start_markers: tuple[str, ...] = ()  # these start a grammar as the start marker does
    misspelled_markers: tuple[str, ...] = ()  # what models write for the start marker by mistake
    unmarked_call: UnmarkedCall | None = None
    leading_syntax: JsonSyntax | None = None  # an output may begin with such a call, without the start marker
    is_marker_optional: bool = False  # that is the model's usual way, so strict tools are called so too
    calls_end_output: bool = False  # the model was not trained to stop after its calls, and would invent their results

    @property
    def start_markers(self) -> tuple[str, ...]:
        return (self.start_marker, *self.other_start_markers)

    @property
    def main_syntax(self) -> CallSyntax:
        """The syntax that the model was trained on."""
        return self.syntaxes[0]

    @property
    def is_harmony(self) -> bool:
        """Whether the whole output is a series of messages, and not a text with calls in it."""
        return self.main_syntax is HARMONY


def _dsml_format(syntax: DsmlSyntax, misspelled_markers: tuple[str, ...] = ()) -> ToolFormat:
    return ToolFormat(
        start_marker=syntax.calls_start,
        end_marker=syntax.calls_end,
        syntaxes=(syntax,),
        has_single_block=True,
        misspelled_markers=misspelled_markers,
        unmarked_call=UnmarkedCall(before_name=syntax.opening, after_name='"'),
    )


_UNMARKED_XML_CALL = UnmarkedCall(before_name=XML.opening, after_name=">\n<")

TOOL_FORMATS: dict[ToolFormatName, ToolFormat] = {
    "xml": ToolFormat(
        start_marker=TOOL_CALL,
        end_marker=END_TOOL_CALL,
        syntaxes=(XML, JSON),
        unmarked_call=_UNMARKED_XML_CALL,
    ),
    "json": ToolFormat(
        start_marker=TOOL_CALL,
        end_marker=END_TOOL_CALL,
        syntaxes=(JSON, XML),
        unmarked_call=_UNMARKED_XML_CALL,
    ),
    "dsml": _dsml_format(DEEPSEEK_V4, misspelled_markers=(f"<{DSML}toolcalls>", f"<{DSML}tool>")),
    "spaced_dsml": _dsml_format(DEEPSEEK_V41),
    "granite": ToolFormat(
        start_marker=GRANITE_TOOL_CALL,
        end_marker="]",
        syntaxes=(JSON,),
        has_single_block=True,
        list_start="[",
        separator=",",
        other_start_markers=(TOOL_CALL,),  # Granite 3.1 writes this, though its template asks for the other
        leading_syntax=JSON,
    ),
    "llama3": ToolFormat(
        start_marker=LLAMA_TOOL_CALL,
        end_marker="",
        syntaxes=(LLAMA_JSON,),
        has_single_block=True,
        separator=";",
        leading_syntax=LLAMA_JSON,
        is_marker_optional=True,
    ),
    "mistral": ToolFormat(
        start_marker=MISTRAL_TOOL_CALLS,
        end_marker="]",
        syntaxes=(JSON,),
        has_single_block=True,
        list_start="[",
        separator=",",
    ),
    "mistral_named": ToolFormat(start_marker=MISTRAL_TOOL_CALLS, end_marker="", syntaxes=(NAMED_JSON,)),
    "nemotron": ToolFormat(
        start_marker=NEMOTRON_TOOL_CALL,
        end_marker="]" + NEMOTRON_END_TOOL_CALL,
        syntaxes=(JSON,),
        has_single_block=True,
        list_start="[",
        separator=",",
    ),
    "gemma4": ToolFormat(start_marker=GEMMA_TOOL_CALL, end_marker=GEMMA_END_TOOL_CALL, syntaxes=(GEMMA,)),
    "harmony": ToolFormat(start_marker=HARMONY_START, end_marker=HARMONY_CALL, syntaxes=(HARMONY,)),
    # What chat/tool_prompt.py asks of a model that has no format of its own.
    "generic": ToolFormat(
        start_marker=TOOL_CALL,
        end_marker=END_TOOL_CALL,
        syntaxes=(JSON, XML),
        unmarked_call=_UNMARKED_XML_CALL,
        leading_syntax=JSON,
        calls_end_output=True,
    ),
}
