"""The forms in which models write tool calls."""

from typing import Literal, NamedTuple, Protocol

from longstride.frontend.lark import Lark
from longstride.frontend.parsers import xml_calls
from longstride.frontend.parsers.dsml_calls import DsmlCalls
from longstride.frontend.parsers.json_calls import JsonCalls
from longstride.frontend.parsers.parts import CALL, DSML, END_CALL, GRANITE_CALL, LLAMA_CALL, Emit
from longstride.frontend.parsers.scanner import Reading, Scanner
from longstride.frontend.schemas import Schema
from longstride.frontend.tools import Tools

ToolFormatName = Literal["xml", "json", "dsml", "spaced_dsml", "granite", "llama3", "generic"]


class Spelling(Protocol):
    """Of one call, between the markers."""

    OPENING: str

    def read(self, scan: Scanner, tools: Tools, emit: Emit) -> Reading[bool]:
        """Emits the call that begins here, and says whether it was one."""

    def grammar(self, lark: Lark, name: str, parameters: Schema | None, strict: bool) -> str:
        """For a call of this tool, with any arguments if there are no `parameters`."""


class ToolFormat(NamedTuple):
    call: str
    end_call: str  # empty if nothing closes the calls
    spellings: tuple[Spelling, ...]  # all are understood, and grammars ask for the first
    unmarked: tuple[str, str] | None = (
        None  # around a tool's name, these are surely a call, even without `call` before them
    )
    synonyms: tuple[str, ...] = ()  # of `call`, which start a grammar as it does
    misspelt: tuple[str, ...] = ()  # what models write for `call` by mistake
    one_block: bool = False  # all of an answer's calls share one pair of markers, which an empty line sets off
    list_start: str = ""  # between `call` and the first call of a block
    separator: str = ""  # between the calls of a block
    leading: JsonCalls | None = None  # an output may begin with such a call, without `call` before it
    marker_is_optional: bool = False  # that is the model's usual way, so strict tools are called so too
    ends_with_calls: bool = False  # the model was not trained to stop after its calls, and would invent their results

    @property
    def call_markers(self) -> tuple[str, ...]:
        return (self.call, *self.synonyms)


def _dsml(tags: DsmlCalls, *misspelt: str) -> ToolFormat:
    slips = tuple(f"<{DSML}{name}>" for name in misspelt)
    return ToolFormat(tags.call, tags.end_call, (tags,), (tags.OPENING, '"'), misspelt=slips, one_block=True)


_UNMARKED_XML = (xml_calls.OPENING, ">\n<")
_JSON = JsonCalls("arguments")
_LLAMA_JSON = JsonCalls("parameters")

TOOL_FORMATS: dict[ToolFormatName, ToolFormat] = {
    "xml": ToolFormat(CALL, END_CALL, (xml_calls, _JSON), _UNMARKED_XML),
    "json": ToolFormat(CALL, END_CALL, (_JSON, xml_calls), _UNMARKED_XML),
    "dsml": _dsml(DsmlCalls("tool_calls", "invoke", "parameter"), "toolcalls", "tool"),
    "spaced_dsml": _dsml(DsmlCalls(" calls", " invoke", " parameter")),
    # Granite 3.1 writes <tool_call>, though its template asks for the other marker.
    "granite": ToolFormat(
        GRANITE_CALL, "]", (_JSON,), synonyms=(CALL,), one_block=True, list_start="[", separator=",", leading=_JSON
    ),
    "llama3": ToolFormat(
        LLAMA_CALL, "", (_LLAMA_JSON,), one_block=True, separator=";", leading=_LLAMA_JSON, marker_is_optional=True
    ),
    # What tool_prompt.py asks of a model that has no format of its own.
    "generic": ToolFormat(CALL, END_CALL, (_JSON, xml_calls), _UNMARKED_XML, leading=_JSON, ends_with_calls=True),
}
