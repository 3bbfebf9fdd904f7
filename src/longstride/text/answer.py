"""One request's output: the engine's tokens become text, which ends at a stop string."""

from dataclasses import dataclass, field

from longstride.engine.request import Request, TokenLogprobs, Update
from longstride.text.detokenizer import Detokenizer
from longstride.text.stop_strings import StopStrings
from longstride.text.tokenizer import Tokenizer


@dataclass
class Piece:
    """A stretch of an answer. Its text may lag its tokens: part of a character or of a stop string is held back."""

    answer: "Answer"
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token's text starts in the whole answer
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # one for each token, if asked for
    finish_reason: str | None = None


class Answer:
    """A streamed answer comes as one piece a step; any other as a single piece when it is finished."""

    def __init__(self, request: Request, prompt_ids: list[int], tokenizer: Tokenizer, *, streamed: bool) -> None:
        self.request = request
        self.prompt_ids = prompt_ids
        self.streamed = streamed
        self.token_count = 0
        self.finished = False
        self._detokenizer = Detokenizer(tokenizer)
        self._stops = StopStrings(request.params.stop_strings)
        self._characters = 0
        self._texts: list[str] = []
        self._piece = Piece(self)

    def add(self, update: Update) -> None:
        piece, last = self._piece, update.finish_reason is not None
        self.token_count += 1
        piece.token_ids.append(update.token)
        piece.offsets.append(self._characters)
        if update.logprobs is not None:
            piece.logprobs.append(update.logprobs)
        text = "" if update.finish_reason == "stop" else self._detokenizer.add(update.token)
        if last:
            text += self._detokenizer.flush()
        self._characters += len(text)
        self._texts.append(self._stops.add(text, last=last))
        piece.finish_reason = "stop" if self._stops.found else update.finish_reason
        self.finished = piece.finish_reason is not None

    def take(self) -> Piece:
        """Everything that was added since the last call."""
        piece, self._piece = self._piece, Piece(self)
        piece.text, self._texts = "".join(self._texts), []
        return piece
