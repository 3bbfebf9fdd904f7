"""Splits a chat's output, as it is generated, into reasoning, content and tool calls."""

from longstride.engine.protocol import ReasoningState
from longstride.frontend.parsers.harmony_parser import HarmonyParser
from longstride.frontend.parsers.parts import Part, PartKind, ReasoningSpan
from longstride.frontend.parsers.reasoning_parser import CallBlock, ReasoningParser
from longstride.frontend.parsers.scanner import Parsing, Scanner
from longstride.frontend.parsers.tool_call_parser import Interruption, ToolCallParser
from longstride.frontend.tool_calling.formats import ToolFormat
from longstride.frontend.tool_calling.reasoning_formats import THINK_TAGS, ReasoningFormat
from longstride.frontend.tool_calling.tools import Tools


class OutputParser:
    """Parses one output. It drops the markers and the whitespace around them. What is not a call stays as text."""

    def __init__(
        self,
        reasoning_state: ReasoningState,
        tools: Tools,
        tool_format: ToolFormat,
        reasoning_format: ReasoningFormat = THINK_TAGS,
    ) -> None:
        self.parts: list[Part] = []  # those parsed so far; the caller may take them away
        self.has_tool_call = False  # whether the output has a tool call
        may_reason = reasoning_state is not ReasoningState.CLOSED or bool(reasoning_format.special_tokens)
        self.needs_markers = may_reason or bool(tools.allowed)

        self._tools = tools
        self._scanner = Scanner()
        self._reasoning_parser: ReasoningParser | HarmonyParser
        self._tool_call_parser: ToolCallParser | HarmonyParser
        if tool_format.is_harmony:
            harmony_parser = HarmonyParser(self._scanner, tools, self._emit)
            self._reasoning_parser = self._tool_call_parser = harmony_parser
            self._parsing = harmony_parser.parse(reasoning_state)
        else:
            self._reasoning_parser = ReasoningParser(self._scanner, tools, tool_format, reasoning_format, self._emit)
            interruption = Interruption(reasoning_format.special_tokens, self._reasoning_parser.parse_interruption)
            self._tool_call_parser = ToolCallParser(self._scanner, tools, tool_format, self._emit, interruption)
            self._parsing = self._parse(reasoning_state, self._reasoning_parser, self._tool_call_parser)

    @property
    def is_finished(self) -> bool:
        """Whether the output has made its last tool call, so that generation should stop."""
        return self._tool_call_parser.is_finished

    @property
    def reasoning_spans(self) -> list[ReasoningSpan]:
        """Where the output has reasoned so far."""
        return self._reasoning_parser.spans

    def add(self, text: str, *, is_last: bool = False, is_truncated: bool = False) -> None:
        """Parses the output's next chunk. An output is truncated if a limit ended it, and not the model."""
        self._scanner.feed(text, is_last=is_last, is_truncated=is_truncated)
        next(self._parsing, None)

    def _parse(
        self, reasoning_state: ReasoningState, reasoning: ReasoningParser, calls: ToolCallParser
    ) -> Parsing[None]:
        yield from reasoning.parse(reasoning_state)
        yield from calls.parse()
        if not self.has_tool_call:
            self._emit_calls_from_reasoning(reasoning.call_blocks)

    def _emit_calls_from_reasoning(self, blocks: list[CallBlock]) -> None:
        """A call that was made while reasoning counts, unless the model made others or was not allowed to finish."""
        if not self._tools.allows_parallel_calls:
            blocks = blocks[:1]

        for block in blocks:
            if self._scanner.is_truncated:
                self._emit("reasoning", block.text)
                continue
            for part in block.parts:
                self._emit(part.kind, part.text)

    def _emit(self, kind: PartKind, text: str) -> None:
        if not text:
            return
        self.parts.append(Part(kind, text))
        if kind == "call":
            self.has_tool_call = True
