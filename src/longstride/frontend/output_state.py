"""One request's output: the engine's tokens become text, which ends at a stop string."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import EngineOutput, EngineRequest, FinishReason, TokenLogprobs
from longstride.errors import LongstrideError
from longstride.frontend.detokenizer import Detokenizer
from longstride.frontend.parsers.output_parser import OutputParser
from longstride.frontend.parsers.parts import Part, merged, text_of
from longstride.frontend.stop_strings import StopStrings


@dataclass
class OutputDelta:
    """A stretch of an answer. Its parts may lag its tokens: the start of a character, marker or stop string waits."""

    state: "OutputState"
    text: str = ""
    reasoning: str = ""
    parts: list[Part] = field(default_factory=list)  # those two and the tool calls, in order
    token_ids: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token's text starts in the whole answer
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # one for each token, if asked for
    finish_reason: str | None = None  # "stop", "length", "tool_calls", or "error" with the state's `failure`
    token_count: int = 0  # in the answer so far
    reasoning_tokens: int = 0  # of those
    rounds: int = 0  # the steps that gave it tokens so far, after the first
    seconds: float = 0  # that those steps took, with any waits between them


class OutputState:
    """A streamed answer comes as one piece a step; any other as a single piece when it is finished."""

    def __init__(
        self,
        request: EngineRequest,
        params: SamplingParams,
        detokenizer: Detokenizer,
        reader: OutputParser,
        *,
        streamed: bool,
    ) -> None:
        self.request = request
        self.params = params
        self.prompt_ids = request.prompt_token_ids
        # These three are known from the first token on.
        self.cached_tokens = 0
        self.queue_seconds = 0.0
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.failure: LongstrideError | None = None
        self.streamed = streamed
        self.token_count = 0
        self.finished = False
        self._detokenizer = detokenizer
        self._stops = StopStrings(params.stop_strings, include_match=params.include_stop_str_in_output)
        self._reader = reader
        self._rounds = -1
        self._first_time = self._last_time = 0.0
        self._characters = 0
        self._offsets: list[int] = []
        # Not kept as a Piece, whose reference back would leave the request's memory to the cycle collector.
        self._parts: list[Part] = []
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._finish_reason: str | None = None

    @property
    def stop_string(self) -> str | None:
        """The one that ended it."""
        return self._stops.match

    def add(self, output: EngineOutput) -> None:
        """Takes a step's tokens, as far as one that finishes the output here, such as the end of a stop string."""
        if output.prefill:
            self.cached_tokens = output.prefill.num_cached_tokens
            self.queue_seconds = output.prefill.queue_seconds
            self.prompt_logprobs = output.prefill.prompt_logprobs
        last = len(output.token_ids) - 1
        for index, token in enumerate(output.token_ids):
            reason = output.finish_reason if index == last and not output.error else None
            self._add_token(token, output.logprobs[index] if output.logprobs else None, reason)
            if self.finished:
                return
        if output.error:
            self.failure = output.error.to_exception()
            self._add_decoded("", "error")

    def _add_token(self, token: int, logprobs: TokenLogprobs | None, reason: FinishReason | None) -> None:
        self.token_count += 1
        self._token_ids.append(token)
        self._offsets.append(self._characters)
        if logprobs is not None:
            self._logprobs.append(logprobs)
        is_shown = reason != "stop" or self.params.include_stop_str_in_output
        self._add_decoded(self._detokenizer.add(token) if is_shown else "", reason)

    def _add_decoded(self, text: str, reason: FinishReason | None) -> None:
        if reason:
            text += self._detokenizer.flush()
        self._characters += len(text)
        self._reader.add(text, last=reason is not None, cut=reason in ("length", "error"))
        self._collect_parts()
        if reason == "error":
            self._finish_reason = reason
        elif self._stops.found:
            self._finish_reason = "stop"
        elif self._reader.done or (self._reader.called and reason == "stop"):
            self._finish_reason = "tool_calls"
        else:
            self._finish_reason = reason
        self.finished = self._finish_reason is not None
        if self.finished:
            self._add_text(self._stops.flush())

    def _collect_parts(self) -> None:
        """Takes the reader's new parts, up to a stop string. Only content can hold one: not thinking, nor a call."""
        may_stop = self.token_count > (self.params.min_tokens or 0)
        for part in self._take_parsed():
            if part.kind == "text":
                self._add_text(self._stops.add(part.text, may_stop=may_stop))
            else:
                self._add_text(self._stops.flush())
                self._parts.append(part)
            if self._stops.found:
                # The reader may still hold a call that was begun while thinking. Cut short, it gives that as thinking.
                self._reader.add("", last=True, cut=True)
                self._parts += [late for late in self._take_parsed() if late.kind == "reasoning"]
                return

    def _take_parsed(self) -> list[Part]:
        parts = self._reader.parts
        self._reader.parts = []
        return parts

    def _add_text(self, text: str) -> None:
        if text:
            self._parts.append(Part("text", text))

    def end_step(self, now: float) -> None:
        """After all the tokens that a step gave it."""
        self._rounds += 1
        self._first_time, self._last_time = self._first_time if self._rounds else now, now

    def take(self) -> OutputDelta:
        """Everything that was added since the last call."""
        piece = OutputDelta(self, token_ids=self._token_ids, logprobs=self._logprobs, finish_reason=self._finish_reason)
        self._token_ids, self._logprobs = [], []
        piece.parts = merged(self._parts)
        self._parts = []
        piece.text, piece.reasoning = text_of(piece.parts, "text"), text_of(piece.parts, "reasoning")
        piece.offsets = self._offsets[self.token_count - len(piece.token_ids) :]
        piece.token_count, piece.reasoning_tokens = self.token_count, self._reasoning_tokens()
        piece.rounds, piece.seconds = self._rounds, self._last_time - self._first_time
        return piece

    def _reasoning_tokens(self) -> int:
        """Those between the markers."""
        start, end = self._reader.thought_start, self._reader.thought_end
        if start is None:
            return 0
        closing = self.token_count if end is None else bisect_right(self._offsets, end) - 1
        return max(0, closing - bisect_left(self._offsets, start))


def take_deltas(states: list[OutputState]) -> list[OutputDelta]:
    """Takes what is new from those that are streamed or finished."""
    return [state.take() for state in states if state.streamed or state.finished]
