"""What `LLM` returns. The classes and their attributes have vLLM's names."""

import logging
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longstride.config.sampling_params import RequestOutputKind
from longstride.engine.protocol import EngineInfo, TokenLogprobs
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.parsers.parts import Part, ToolCall, merge_parts, tool_calls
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
class CompletionOutput:
    """One completion of a prompt."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None  # "stop", "length", "tool_calls", "abort" or "error"; None while a stream goes on
    stop_reason: str | int | None  # the entry of `stop` or `stop_token_ids` that ended it
    logprobs: list[PositionLogprobs] | None
    reasoning: str
    tool_calls: list[ToolCall]
    error: str | None = None  # why it could not go on: its limits left no token, or its schema proved too costly
    cumulative_logprob: float | None = None  # of the whole output so far, even in a DELTA
    new_text: str = field(default="", compare=False, repr=False)  # since a stream's previous result
    routed_experts: NDArray[np.int32] | None = field(default=None, compare=False)  # [tokens, MoE layers, top_k]


@dataclass(frozen=True)
class RequestOutput:
    """A prompt and its `n` completions."""

    request_id: str = field(compare=False)
    prompt: str | None = field(compare=False)  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None  # for each prompt token; the first has None
    outputs: list[CompletionOutput]
    cached_tokens: int = field(compare=False)  # of the prompt; they change nothing in the outputs
    finished: bool = True

    @property
    def num_cached_tokens(self) -> int:
        return self.cached_tokens


class ResultBuilder:
    """Adds up the deltas of one prompt's choices. An output that is not streamed has a single delta."""

    def __init__(self, prompt: str | None, choices: list[OutputState], tokenizer: Tokenizer, info: EngineInfo) -> None:
        self.choices = choices
        self._kind = choices[0].params.output_kind
        self._prompt = prompt
        self._tokenizer = tokenizer
        self._routed_experts_shape = info.routed_experts_shape
        self._prompt_token_ids = list(choices[0].prompt_token_ids)
        self._prompt_logprobs: list[PositionLogprobs | None] | None = None
        self._parts: dict[OutputState, list[Part]] = {state: [] for state in choices}
        self._token_logprobs: dict[OutputState, list[float]] = {state: [] for state in choices}
        self._outputs = {state: _empty_output(index) for index, state in enumerate(choices)}

    @property
    def is_finished(self) -> bool:
        return all(output.finish_reason for output in self._outputs.values())

    @property
    def has_result(self) -> bool:
        """Whether a stream yields a result for the deltas that have just been added."""
        return self._kind is not RequestOutputKind.FINAL_ONLY or self.is_finished

    def add(self, delta: OutputDelta) -> None:
        state = delta.state
        self._parts[state] += delta.parts
        before = self._outputs[state]
        logprobs = [_position_logprobs(entry, self._tokenizer) for entry in delta.logprobs]
        token_logprobs = self._token_logprobs[state]
        token_logprobs += [entry.logprob for entry in logprobs]
        output = replace(
            before,
            text=before.text + delta.text,
            new_text=before.new_text + delta.text,
            reasoning=before.reasoning + delta.reasoning,
            token_ids=before.token_ids + delta.token_ids,
            logprobs=(before.logprobs or []) + logprobs or None,
            cumulative_logprob=sum(token_logprobs) if token_logprobs else None,
        )
        self._outputs[state] = self._finish(output, delta) if delta.finish_reason else output

        first = self.choices[0]
        if state is first and first.params.prompt_logprobs is not None and self._prompt_logprobs is None:
            entries = (_position_logprobs(entry, self._tokenizer) for entry in first.prompt_logprobs)
            self._prompt_logprobs = [None, *entries] if delta.token_ids else None

    def take_result(self) -> RequestOutput:
        """Returns all that has been added. The next result's `new_text` starts here."""
        outputs = list(self._outputs.values())
        self._outputs = {state: self._carry_over(output) for state, output in self._outputs.items()}
        first = self.choices[0]
        return RequestOutput(
            request_id=str(first.request.request_id),
            prompt=self._prompt,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=self._prompt_logprobs,
            outputs=outputs,
            cached_tokens=first.num_cached_tokens,
            finished=self.is_finished,
        )

    def _carry_over(self, output: CompletionOutput) -> CompletionOutput:
        if self._kind is RequestOutputKind.DELTA:
            return replace(output, text="", new_text="", reasoning="", token_ids=[], logprobs=None, tool_calls=[])
        return replace(output, new_text="")

    def _finish(self, output: CompletionOutput, last_delta: OutputDelta) -> CompletionOutput:
        state = last_delta.state
        error = None
        if last_delta.finish_reason == "error":
            error = str(state.error)
            log.warning("An output was ended early: %s", error)

        routed_experts = None
        if self._routed_experts_shape and state.params.return_routed_experts:
            routed_experts = np.frombuffer(state.routed_experts, np.int32).reshape(-1, *self._routed_experts_shape)

        return replace(
            output,
            finish_reason=last_delta.finish_reason,
            stop_reason=_stop_reason(last_delta),
            tool_calls=tool_calls(merge_parts(self._parts[state])),
            routed_experts=routed_experts,
            error=error,
        )


def _empty_output(index: int) -> CompletionOutput:
    return CompletionOutput(
        index=index,
        text="",
        token_ids=[],
        finish_reason=None,
        stop_reason=None,
        logprobs=None,
        reasoning="",
        tool_calls=[],
    )


def _stop_reason(delta: OutputDelta) -> str | int | None:
    state = delta.state
    if state.stop_string is not None:
        return state.stop_string
    if delta.finish_reason == "stop" and delta.token_ids and delta.token_ids[-1] in (state.params.stop_token_ids or ()):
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
