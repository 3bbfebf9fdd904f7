"""The base of the Anthropic and Responses formatters, in whose APIs an output is a list of content blocks."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.parsers.parts import Part, PartKind
from longstride.server.common.encoding import Json
from longstride.server.common.formatter import ResponseFormatter, new_id


@dataclass
class ContentBlock:
    """An unbroken stretch of reasoning or text, or one tool call, whose text is its arguments."""

    index: int
    kind: PartKind
    tool_name: str = ""
    id: str = field(default_factory=new_id)
    text_deltas: list[str] = field(default_factory=list)
    is_truncated: bool = False  # by the token limit

    @property
    def text(self) -> str:
        return "".join(self.text_deltas)


class BlockFormatter(ResponseFormatter):
    """Groups the parts of one output into content blocks. A subclass formats the start, deltas and end of each."""

    has_named_events: ClassVar[bool] = True
    stream_terminator: ClassVar[str] = ""

    def __init__(self, state: OutputState) -> None:
        super().__init__([state])
        self._blocks: list[ContentBlock] = []

    @abstractmethod
    def _format_body(self, last_delta: OutputDelta) -> Json:
        """Returns the whole response, once every block is complete."""

    @abstractmethod
    def _format_block_start(self, block: ContentBlock) -> list[Json]:
        """Returns the events that announce a block, which is still empty."""

    @abstractmethod
    def _format_block_delta(self, block: ContentBlock, text: str) -> list[Json]:
        """Returns the events for the text that a block has just gained."""

    @abstractmethod
    def _format_block_end(self, block: ContentBlock) -> list[Json]:
        """Returns the events that close a complete block."""

    @abstractmethod
    def _format_finish(self, last_delta: OutputDelta) -> list[Json]:
        """Returns the events that follow the last block."""

    def format_response(self, deltas: list[OutputDelta]) -> Json:
        (delta,) = deltas
        self.format_delta(delta)  # builds the blocks just as a stream does, so the two always agree
        return self._format_body(delta)

    def format_delta(self, delta: OutputDelta) -> list[Json]:
        events = []
        for part in delta.parts:
            if self._starts_block(part):
                events += self._end_last_block()
                events += self._start_block(part)
            if part.kind != "call":
                block = self._blocks[-1]
                block.text_deltas.append(part.text)
                events += self._format_block_delta(block, part.text)

        if delta.finish_reason:
            events += self._end_last_block(is_truncated=delta.finish_reason in ("length", "abort"))
            events += self._format_finish(delta)
        return events

    def _starts_block(self, part: Part) -> bool:
        if part.kind == "call" or not self._blocks:
            return True
        if part.kind == "arguments":
            return False
        return part.kind != self._blocks[-1].kind

    def _start_block(self, part: Part) -> list[Json]:
        block = ContentBlock(index=len(self._blocks), kind=part.kind)
        if part.kind == "call":
            block.tool_name = part.text
        self._blocks.append(block)
        return self._format_block_start(block)

    def _end_last_block(self, *, is_truncated: bool = False) -> list[Json]:
        if not self._blocks:
            return []
        block = self._blocks[-1]
        block.is_truncated = is_truncated
        return self._format_block_end(block)
