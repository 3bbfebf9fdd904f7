"""Counts the tokens of one request for its `usage`."""

from collections.abc import Sequence

from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.server.common.encoding import Json


class UsageCounter:
    """Keeps running totals, so that a chunk can report the usage without visiting every choice.

    A prompt counts once, whatever `n` is: `first_choices` has the first choice of each prompt.
    """

    def __init__(self, first_choices: Sequence[OutputState]) -> None:
        self._first_choices = set(first_choices)
        self._num_prompt_tokens = sum(len(state.prompt_token_ids) for state in first_choices)
        self._num_cached_tokens = 0
        self._num_completion_tokens = 0
        self._num_reasoning_tokens = 0

    def add(self, delta: OutputDelta, previous_delta: OutputDelta | None) -> None:
        """Counts a choice's next delta. Its totals replace those of the choice's previous one."""
        self._num_completion_tokens += delta.num_output_tokens
        self._num_reasoning_tokens += delta.num_reasoning_tokens

        if previous_delta:
            self._num_completion_tokens -= previous_delta.num_output_tokens
            self._num_reasoning_tokens -= previous_delta.num_reasoning_tokens
        elif delta.state in self._first_choices:
            self._num_cached_tokens += delta.state.num_cached_tokens

    def format(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_completion_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
        }
