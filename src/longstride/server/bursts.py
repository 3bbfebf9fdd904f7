"""Sends streamed deltas in bursts, where writing them takes a CPU from the step's compute threads."""

import time

from longstride.frontend.output_state import OutputDelta

# With these intervals, the event loop takes about 2% of the time.
BASE_INTERVAL_SECONDS = 0.025
INTERVAL_SECONDS_PER_STREAM = 0.007
MAX_INTERVAL_SECONDS = 0.2


class BurstBuffer:
    """Holds deltas until their burst is due. An output's first and last tokens never wait."""

    def __init__(self, *, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._held_deltas: list[OutputDelta] = []
        self._due_time = 0.0

    def add(self, deltas: list[OutputDelta]) -> list[OutputDelta]:
        """Takes a step's deltas, and returns those to deliver now."""
        self._held_deltas += deltas
        is_due = not self.is_enabled or time.monotonic() >= self._due_time
        if is_due or any(map(_is_first_or_last, deltas)):
            return self.flush()
        return []

    def flush(self) -> list[OutputDelta]:
        """Returns all the deltas that are held."""
        deltas = self._held_deltas
        self._held_deltas = []

        if deltas and self.is_enabled:
            num_streams = len({delta.state for delta in deltas})
            interval = BASE_INTERVAL_SECONDS + INTERVAL_SECONDS_PER_STREAM * num_streams
            self._due_time = time.monotonic() + min(interval, MAX_INTERVAL_SECONDS)
        return deltas


def _is_first_or_last(delta: OutputDelta) -> bool:
    return delta.finish_reason is not None or len(delta.token_ids) == delta.num_output_tokens
