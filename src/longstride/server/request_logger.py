"""Logs each request's prompts, parameters and outcome, for --enable-log-requests and --enable-log-outputs."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields

from longstride.config.sampling_params import SamplingParams
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.tokenization.tokenizer import Tokenizer

log = logging.getLogger("longstride")

_SECRET_PARAMS = {"cache_salt"}


class RequestLogger:
    """Writes one line when an output is submitted and one when it ends.

    Users' text is written as a Python literal, so it can neither start a line nor control a terminal.
    """

    def __init__(self, tokenizer: Tokenizer, *, log_outputs: bool, max_log_len: int | None) -> None:
        self._tokenizer = tokenizer
        self._log_outputs = log_outputs
        self._max_log_len = max_log_len
        self._request_numbers = itertools.count(1)

    def log_received(self, path: str, states: Sequence[OutputState]) -> int:
        """Returns the request's number in the log."""
        request_number = next(self._request_numbers)
        for index, state in enumerate(states):
            log.info(
                "Request %d.%d to %s: params %r, %d prompt tokens: %s",
                request_number,
                index,
                path,
                _given_params(state.params),
                len(state.prompt_token_ids),
                self._quote(state.prompt_token_ids),
            )
        return request_number

    def log_ended(self, request_number: int, states: Sequence[OutputState], deltas: Iterable[OutputDelta]) -> None:
        """Logs what the client was sent, which is all of `deltas`."""
        token_ids_by_state: dict[OutputState, list[int]] = defaultdict(list)
        finish_reasons: dict[OutputState, str | None] = {}
        for delta in deltas:
            token_ids_by_state[delta.state] += delta.token_ids
            finish_reasons[delta.state] = delta.finish_reason

        for index, state in enumerate(states):
            token_ids = token_ids_by_state[state]
            reason = finish_reasons.get(state) or "unfinished"
            output = f": {self._quote(token_ids)}" if self._log_outputs else ""
            log.info("Request %d.%d ended (%s), %d tokens%s", request_number, index, reason, len(token_ids), output)

    def _quote(self, token_ids: Sequence[int]) -> str:
        """Returns the tokens' text, or their ids if the model has no tokenizer, cut to --max-log-len."""
        data = b"".join(map(self._tokenizer.token_bytes, token_ids))
        shown = data.decode(errors="replace") or list(token_ids)
        return repr(shown[: self._max_log_len])


def _given_params(params: SamplingParams) -> dict[str, object]:
    """Returns the parameters that differ from their defaults, but for secrets."""
    given = {}
    for field in fields(params):
        value = getattr(params, field.name)
        is_default = value in (None, field.default)
        if not is_default and field.name not in _SECRET_PARAMS:
            given[field.name] = value
    return given
