"""The base of the response formatters, which turn a request's output deltas into the JSON of one API."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.server.common.encoding import Json
from longstride.server.common.errors import format_openai_error


class ResponseFormatter(ABC):
    """Formats the response to one request, either whole or as the events of a stream.

    A stream has the start events, the events of each delta, and then either the end events or the error events.
    The defaults are those of OpenAI's Completions API.
    """

    has_named_events: ClassVar[bool] = False  # whether an event's "type" is also sent as its name
    stream_terminator: ClassVar[str] = "data: [DONE]\n\n"

    def __init__(self, states: Sequence[OutputState]) -> None:
        self.states = states  # one for each choice

    @abstractmethod
    def format_response(self, deltas: list[OutputDelta]) -> Json | list[Json]:
        """Returns the body of a response that is not streamed. Each choice has one delta, in any order."""

    def format_start(self) -> list[Json]:
        """Returns the events that are sent at once, before the engine has given a token."""
        return []

    @abstractmethod
    def format_delta(self, delta: OutputDelta) -> list[Json]:
        """Returns the events for the next delta of one choice. They are encoded before the next call.

        It runs on the event loop for every token, so it must be cheap.
        """

    def format_keep_alive(self) -> list[Json]:
        """Returns the events for a stream that has been silent. If there are none, a blank line is sent."""
        return []

    def format_end(self) -> list[Json]:
        """Returns the events that follow the last delta of the last choice."""
        return []

    def format_error(self, message: str, status: int) -> list[Json]:
        """Returns the events that end a failed stream. `status` is what a whole response would have had."""
        return [format_openai_error(message, status)]


def new_id() -> str:
    """Returns a random id for a response, a content block or a tool call."""
    return uuid.uuid4().hex
