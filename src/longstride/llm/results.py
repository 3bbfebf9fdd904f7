"""What `LLM` returns. The attributes have the names of vLLM's `RequestOutput` and `CompletionOutput`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from longstride.engine.protocol import TokenLogprobs
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.parsers.parts import ToolCall, tool_calls
from longstride.frontend.tokenization.tokenizer import Tokenizer

log = logging.getLogger("longstride")


class Logprob(NamedTuple):
    """One token's log-probability at one position."""

    logprob: float
    rank: int | None  # 1 for the likeliest; None if it is not among the likeliest that were asked for
    decoded_token: str


class PositionLogprobs(dict[int, Logprob]):
    """Maps token ids to their log-probabilities at one position: first the actual token, and then the likeliest."""

    @property
    def token(self) -> int:
        return next(iter(self))

    @property
    def logprob(self) -> float:
        return self[self.token].logprob

    @property
    def top(self) -> tuple[tuple[int, float], ...]:
        """The likeliest tokens with their log-probabilities, best first."""
        by_rank = {entry.rank: (token, entry.logprob) for token, entry in self.items() if entry.rank}
        return tuple(by_rank[rank] for rank in sorted(by_rank))


@dataclass(frozen=True)
class Output:
    """One completion of a prompt."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length", "tool_calls" or "error"
    stop_reason: str | int | None  # the entry of `stop` or `stop_token_ids` that ended it
    logprobs: list[PositionLogprobs] | None
    reasoning: str
    tool_calls: list[ToolCall]
    error: str | None = None  # why it could not go on: its limits left no token, or its schema proved too costly

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(entry.logprob for entry in self.logprobs)


@dataclass(frozen=True)
class Result:
    """A prompt and its `n` completions."""

    request_id: str = field(compare=False)
    prompt: str | None = field(compare=False)  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None  # for each prompt token; the first has None
    outputs: list[Output]
    cached_tokens: int = field(compare=False)  # of the prompt; they change nothing in the outputs
    finished: bool = True

    @property
    def num_cached_tokens(self) -> int:
        return self.cached_tokens


def make_result(
    prompt: str | None, choices: list[OutputState], deltas: Mapping[OutputState, OutputDelta], tokenizer: Tokenizer
) -> Result:
    first = choices[0]
    prompt_logprobs: list[PositionLogprobs | None] | None = None
    if first.params.prompt_logprobs is not None:
        prompt_logprobs = [None, *(_position_logprobs(entry, tokenizer) for entry in first.prompt_logprobs)]

    return Result(
        request_id=str(first.request.request_id),
        prompt=prompt,
        prompt_token_ids=list(first.prompt_token_ids),
        prompt_logprobs=prompt_logprobs,
        outputs=[_make_output(index, deltas[state], tokenizer) for index, state in enumerate(choices)],
        cached_tokens=first.num_cached_tokens,
    )


def _make_output(index: int, delta: OutputDelta, tokenizer: Tokenizer) -> Output:
    """The one delta of an output that is not streamed holds all of it."""
    assert delta.finish_reason is not None
    error = None
    if delta.finish_reason == "error":
        error = str(delta.state.error)
        log.warning("An output was ended early: %s", error)

    return Output(
        index=index,
        text=delta.text,
        token_ids=delta.token_ids,
        finish_reason=delta.finish_reason,
        stop_reason=_stop_reason(delta),
        logprobs=[_position_logprobs(entry, tokenizer) for entry in delta.logprobs] or None,
        reasoning=delta.reasoning,
        tool_calls=tool_calls(delta.parts),
        error=error,
    )


def _stop_reason(delta: OutputDelta) -> str | int | None:
    state = delta.state
    if state.stop_string is not None:
        return state.stop_string
    if delta.finish_reason == "stop" and delta.token_ids[-1] in (state.params.stop_token_ids or ()):
        return delta.token_ids[-1]
    return None


def _position_logprobs(entry: TokenLogprobs, tokenizer: Tokenizer) -> PositionLogprobs:
    def decode(token: int) -> str:
        return tokenizer.token_bytes(token).decode(errors="replace")

    position = PositionLogprobs()
    position[entry.token] = Logprob(entry.logprob, None, decode(entry.token))
    for rank, (token, logprob) in enumerate(entry.top, start=1):
        position[token] = Logprob(logprob, rank, decode(token))
    return position
