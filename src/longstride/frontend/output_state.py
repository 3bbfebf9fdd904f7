"""The state of one output: its tokens are detokenized, parsed, and cut at a stop string."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import EngineOutput, EngineRequest, FinishReason, TokenLogprobs
from longstride.errors import LongstrideError
from longstride.frontend.parsers.output_parser import OutputParser
from longstride.frontend.parsers.parts import Part, merge_parts
from longstride.frontend.parsers.stop_strings import StopStrings
from longstride.frontend.tokenization.detokenizer import Detokenizer

_EndReason = FinishReason | Literal["abort"]


@dataclass(slots=True)
class OutputDelta:
    """What an output has gained since its last delta.

    Its parts may lag its tokens, since the start of a character, a marker or a stop string is held back.
    """

    state: "OutputState"
    text: str = ""
    reasoning: str = ""
    parts: list[Part] = field(default_factory=list)  # those two and the tool calls, in order
    token_ids: list[int] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)  # where each token's text starts in the whole output
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # one for each token, if they were asked for
    finish_reason: str | None = None  # "stop", "length", "tool_calls", "abort", or "error" with the state's `error`

    # Totals of the output so far.
    num_output_tokens: int = 0
    num_reasoning_tokens: int = 0
    num_decode_steps: int = 0  # the steps that gave it tokens, after the first
    decode_seconds: float = 0  # that those steps took, with any waits between them


class OutputState:
    """Turns one request's tokens into deltas. A streamed output has many, and any other has one when it is finished."""

    def __init__(
        self,
        request: EngineRequest,
        params: SamplingParams,
        detokenizer: Detokenizer,
        parser: OutputParser,
        *,
        stream: bool,
    ) -> None:
        self.request = request
        self.params = params
        self.prompt_token_ids = request.prompt_token_ids
        self.is_streamed = stream

        # These are known from the first token on.
        self.num_cached_tokens = 0
        self.queue_seconds = 0.0
        self.first_step_time = 0.0  # by the monotonic clock
        self.prompt_logprobs: list[TokenLogprobs] = []

        self.num_output_tokens = 0
        self.routed_experts = bytearray()  # as in `EngineOutput`, for every token of the prompt and output but the last
        self.embedding = b""  # as in `EngineOutput`
        self.num_steps = 0  # that gave it tokens or an error
        self.finish_reason: str | None = None
        self.error: LongstrideError | None = None

        self._detokenizer = detokenizer
        self._parser = parser
        self._stop_strings = StopStrings(params.stop_strings, include_match=params.include_stop_str_in_output)
        self._has_stop_strings = bool(params.stop_strings)
        self._last_step_time = 0.0
        self._num_characters = 0
        self._text_offsets: list[int] = []

        # The next delta. An `OutputDelta` would refer back to this, and leave its memory to the cycle collector.
        self._new_parts: list[Part] = []
        self._new_token_ids: list[int] = []
        self._new_logprobs: list[TokenLogprobs] = []

    @property
    def is_finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the output, if one did."""
        return self._stop_strings.match

    def add(self, output: EngineOutput, now: float) -> None:
        """Takes one step's tokens, as far as one that finishes the output here, such as the end of a stop string."""
        if not self.num_steps:
            self.first_step_time = now
        self._last_step_time = now
        self.num_steps += 1

        if output.prefill:
            self.num_cached_tokens = output.prefill.num_cached_tokens
            self.queue_seconds = output.prefill.queue_seconds
            self.prompt_logprobs = output.prefill.prompt_logprobs

        self.routed_experts += output.routed_experts
        last_index = len(output.token_ids) - 1
        for index, token in enumerate(output.token_ids):
            if output.logprobs:
                self._new_logprobs.append(output.logprobs[index])
            is_last = index == last_index and not output.error
            self._add_token(token, output.finish_reason if is_last else None)
            if self.finish_reason:
                self._drop_routed_experts(last_index - index)
                return

        if output.embedding:
            self.embedding = output.embedding
            self.finish_reason = output.finish_reason
        if output.error:
            self.error = output.error.to_exception()
            self._add_text("", "error")

    def abort(self) -> None:
        """Finishes the output with the tokens that it has."""
        self._add_text("", "abort")

    def _drop_routed_experts(self, num_unused_tokens: int) -> None:
        num_kept = len(self.prompt_token_ids) + self.num_output_tokens - 1
        token_bytes = len(self.routed_experts) // (num_kept + num_unused_tokens)
        del self.routed_experts[num_kept * token_bytes :]

    def take_delta(self) -> OutputDelta:
        """Returns all that was added since the last call."""
        parts = self._new_parts
        if len(parts) > 1:
            parts = merge_parts(parts)

        text = ""
        reasoning = ""
        for part in parts:
            if part.kind == "text":
                text += part.text
            elif part.kind == "reasoning":
                reasoning += part.text

        first_new_index = self.num_output_tokens - len(self._new_token_ids)
        delta = OutputDelta(
            state=self,
            text=text,
            reasoning=reasoning,
            parts=parts,
            token_ids=self._new_token_ids,
            text_offsets=self._text_offsets[first_new_index:],
            logprobs=self._new_logprobs,
            finish_reason=self.finish_reason,
            num_output_tokens=self.num_output_tokens,
            num_reasoning_tokens=self._count_reasoning_tokens(),
            num_decode_steps=max(0, self.num_steps - 1),
            decode_seconds=self._last_step_time - self.first_step_time,
        )

        self._new_parts = []
        self._new_token_ids = []
        self._new_logprobs = []
        return delta

    def _add_token(self, token: int, engine_reason: FinishReason | None) -> None:
        self.num_output_tokens += 1
        self._new_token_ids.append(token)
        self._text_offsets.append(self._num_characters)

        is_hidden = engine_reason == "stop" and not self.params.include_stop_str_in_output
        text = "" if is_hidden else self._detokenizer.add(token)
        self._add_text(text, engine_reason)

    def _add_text(self, text: str, engine_reason: _EndReason | None) -> None:
        """Parses a token's text, and decides whether the output is finished."""
        if engine_reason:
            text += self._detokenizer.flush()
        self._num_characters += len(text)

        is_truncated = engine_reason in ("length", "error", "abort")
        self._parser.add(text, is_last=engine_reason is not None, is_truncated=is_truncated)
        if self._has_stop_strings:
            self._add_parts_until_stop_string()
        else:
            self._new_parts += self._take_parsed_parts()

        self.finish_reason = self._choose_finish_reason(engine_reason)
        if self.finish_reason:
            self._add_content(self._stop_strings.flush())

    def _choose_finish_reason(self, engine_reason: _EndReason | None) -> str | None:
        if engine_reason == "error":
            return engine_reason
        if self._stop_strings.match is not None:
            return "stop"
        if self._parser.is_finished or (engine_reason == "stop" and self._parser.has_tool_call):
            return "tool_calls"
        return engine_reason

    def _add_parts_until_stop_string(self) -> None:
        """Only content can hold a stop string: not reasoning, nor a tool call."""
        may_stop = self.num_output_tokens > (self.params.min_tokens or 0)
        for part in self._take_parsed_parts():
            if part.kind == "text":
                self._add_content(self._stop_strings.add(part.text, may_stop=may_stop))
            else:
                self._add_content(self._stop_strings.flush())
                self._new_parts.append(part)

            if self._stop_strings.match is not None:
                self._add_held_reasoning()
                return

    def _add_held_reasoning(self) -> None:
        """The parser may still hold a call that was begun while reasoning. Truncated, it gives that as reasoning."""
        self._parser.add("", is_last=True, is_truncated=True)
        for part in self._take_parsed_parts():
            if part.kind == "reasoning":
                self._new_parts.append(part)

    def _take_parsed_parts(self) -> list[Part]:
        parts = self._parser.parts
        self._parser.parts = []
        return parts

    def _add_content(self, text: str) -> None:
        if text:
            self._new_parts.append(Part("text", text))

    def _count_reasoning_tokens(self) -> int:
        """Counts the tokens between the reasoning's markers."""
        num_tokens = 0
        for span in self._parser.reasoning_spans:
            start = bisect_left(self._text_offsets, span.start)
            end = self.num_output_tokens if span.end is None else bisect_right(self._text_offsets, span.end) - 1
            num_tokens += max(0, end - start)
        return num_tokens


def take_deltas(states: Iterable[OutputState]) -> list[OutputDelta]:
    """Takes a delta from each state that is streamed or finished."""
    return [state.take_delta() for state in states if state.is_streamed or state.is_finished]
