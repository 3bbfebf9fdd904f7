"""What Anthropic's API and OpenAI's Responses share: an answer is a row of blocks that open, grow and close."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.parsers.parts import Kind
from longstride.server.common.encoding import Json, event
from longstride.server.openai.formatter import new_id


@dataclass
class Block:
    index: int
    kind: Kind  # a "call" grows by its arguments
    name: str = ""  # of the tool that it calls
    texts: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: new_id(""))
    cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockWording(ABC):
    """Each step of an answer gives events, every one of which has a type."""

    def __init__(self, answer: OutputState, model_name: str) -> None:
        self.answers: Sequence[OutputState] = [answer]
        self._model_name = model_name
        self._id = new_id("")
        self._blocks: list[Block] = []

    @abstractmethod
    def _reply(self, last: OutputDelta) -> Json: ...

    @abstractmethod
    def _begin(self) -> list[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _end(self, last: OutputDelta) -> list[Json]: ...

    def whole(self, pieces: list[OutputDelta]) -> Json:
        (piece,) = pieces
        self._events(piece)
        return self._reply(piece)

    def opening(self) -> str:
        return self._spell(self._begin())

    def chunk(self, piece: OutputDelta) -> str:
        return self._spell(self._events(piece))

    def closing(self) -> str:
        return ""

    def _spell(self, events: list[Json]) -> str:
        return "".join(f"event: {each['type']}\n{event(each)}" for each in events)

    def _events(self, piece: OutputDelta) -> list[Json]:
        events: list[Json] = []
        blocks = self._blocks
        for kind, text in piece.parts:
            if kind == "call" or not blocks or kind not in ("arguments", blocks[-1].kind):
                events += self._close(blocks[-1]) if blocks else []
                blocks.append(Block(len(blocks), kind, text if kind == "call" else ""))
                events += self._open(blocks[-1])
            if kind != "call":
                blocks[-1].texts.append(text)
                events += self._grow(blocks[-1], text)
        if piece.finish_reason and blocks:
            blocks[-1].cut = piece.finish_reason == "length"
            events += self._close(blocks[-1])
        return events + self._end(piece) if piece.finish_reason else events
