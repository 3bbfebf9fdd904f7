"""Logs each request's prompts, parameters and outcome, for --enable-log-requests and --enable-log-outputs."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields
from itertools import count

from longstride.config.sampling_params import SamplingParams
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.tokenizer import Tokenizer

log = logging.getLogger("longstride")

_SECRET_PARAMS = {"cache_salt"}


class RequestLogger:
    """Writes one line when an output is submitted and one when it ends.

    Users' text is written as a Python literal, so it can neither start a line nor control a terminal.
    """

    def __init__(self, tokenizer: Tokenizer, log_outputs: bool, max_log_len: int | None) -> None:
        self._tokenizer = tokenizer
        self._log_outputs = log_outputs
        self._max_log_len = max_log_len
        self._numbers = count(1)

    def log_received(self, path: str, answers: Sequence[OutputState]) -> int:
        """Returns the request's number in the log."""
        number = next(self._numbers)
        for index, answer in enumerate(answers):
            log.info(
                "Request %d.%d to %s: params %r, %d prompt tokens: %s",
                number,
                index,
                path,
                _given_params(answer.params),
                len(answer.prompt_ids),
                self._quote(answer.prompt_ids),
            )
        return number

    def log_ended(self, number: int, answers: Sequence[OutputState], pieces: Iterable[OutputDelta]) -> None:
        token_ids: dict[OutputState, list[int]] = defaultdict(list)
        finish_reasons: dict[OutputState, str | None] = {}
        for piece in pieces:
            token_ids[piece.state] += piece.token_ids
            finish_reasons[piece.state] = piece.finish_reason
        for index, answer in enumerate(answers):
            reason = finish_reasons.get(answer) or "unfinished"
            output = f": {self._quote(token_ids[answer])}" if self._log_outputs else ""
            log.info("Request %d.%d ended (%s), %d tokens%s", number, index, reason, len(token_ids[answer]), output)

    def _quote(self, token_ids: Sequence[int]) -> str:
        """Returns the tokens' text, or their ids if the model has no tokenizer, cut to --max-log-len."""
        text = b"".join(map(self._tokenizer.token_bytes, token_ids)).decode(errors="replace")
        return repr((text or token_ids)[: self._max_log_len])


def _given_params(params: SamplingParams) -> dict[str, object]:
    given = {}
    for field in fields(params):
        value = getattr(params, field.name)
        if value not in (None, field.default) and field.name not in _SECRET_PARAMS:
            given[field.name] = value
    return given
