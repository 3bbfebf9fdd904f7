"""What is known of an HTTP request once it has ended. The log, the counters and the traces all read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPMethod
from typing import NamedTuple, Protocol

CLIENT_LEFT_STATUS = 499  # nginx's status for a client that left before its response began
OTHER = "other"  # the label of an unknown route or method

_METHODS = frozenset(HTTPMethod)


class Output(Protocol):
    """The part of an `OutputState` that is recorded. Importing that class would delay the first probe."""

    num_cached_tokens: int
    num_output_tokens: int
    queue_seconds: float
    first_step_time: float
    finish_reason: str | None

    @property
    def prompt_token_ids(self) -> Sequence[int]: ...


class Usage(NamedTuple):
    """The totals of a request's outputs. Each prompt and each of `n` choices is one output."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    finish_reason: str  # the different ones, joined by commas; "abort" for an output that was not finished
    queue_seconds: float | None  # these two are of the first output to get a token, if any did
    first_token_seconds: float | None


@dataclass(slots=True)
class RequestRecord:
    """Holds no text of the prompt or the output. The id, the method and the path are the client's, so may be odd."""

    request_id: str
    method: str
    path: str
    route: str  # the path's template, or `OTHER`, so it has few values
    status: int
    start_time: float  # a Unix time
    seconds: float
    usage: Usage | None  # None unless the request reached the engine
    headers: Sequence[tuple[bytes, bytes]]

    @property
    def method_label(self) -> str:
        return self.method if self.method in _METHODS else OTHER


def sum_usage(outputs: Sequence[Output], arrival_time: float) -> Usage:
    """Sums a request's outputs. `arrival_time` is by the monotonic clock."""
    queue_seconds = None
    first_token_seconds = None
    started = [output for output in outputs if output.num_output_tokens]
    if started:
        first = min(started, key=lambda output: output.first_step_time)
        queue_seconds = first.queue_seconds
        first_token_seconds = first.first_step_time - arrival_time

    finish_reasons = {output.finish_reason or "abort" for output in outputs}
    return Usage(
        prompt_tokens=sum(len(output.prompt_token_ids) for output in outputs),
        cached_tokens=sum(output.num_cached_tokens for output in outputs),
        output_tokens=sum(output.num_output_tokens for output in outputs),
        finish_reason=",".join(sorted(finish_reasons)),
        queue_seconds=queue_seconds,
        first_token_seconds=first_token_seconds,
    )
