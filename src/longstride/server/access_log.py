"""Writes one log line for each request, as `key=value` pairs (logfmt). It never has a prompt, an output or a key."""

import json
import logging
import re

from longstride.platform.logs import format_time
from longstride.server.paths import is_routine
from longstride.server.request_record import RequestRecord

log = logging.getLogger("longstride.access")

_MAX_CHARACTERS = 200  # of a method or a path
_PLAIN_VALUE = re.compile(r"[\w/.,:+@-]+", re.ASCII)

_Fields = dict[str, str | float]


def log_request(record: RequestRecord) -> None:
    level = logging.DEBUG if is_routine(record.path) else logging.INFO
    if not log.isEnabledFor(level):
        return

    fields = _collect_fields(record)
    pairs = [f"{name}={_quote(value)}" for name, value in fields.items()]
    log.log(level, " ".join(pairs), extra={"fields": fields})


def _collect_fields(record: RequestRecord) -> _Fields:
    fields: _Fields = {
        "time": format_time(record.start_time + record.seconds),
        "request_id": record.request_id,
        "method": record.method[:_MAX_CHARACTERS],
        "path": record.path[:_MAX_CHARACTERS],
        "status": record.status,
        "duration_ms": _to_milliseconds(record.seconds),
    }
    usage = record.usage
    if usage is None:
        return fields

    fields["prompt_tokens"] = usage.prompt_tokens
    fields["cached_tokens"] = usage.cached_tokens
    fields["output_tokens"] = usage.output_tokens
    if usage.first_token_seconds is not None:
        fields["ttft_ms"] = _to_milliseconds(usage.first_token_seconds)
    fields["finish_reason"] = usage.finish_reason
    return fields


def _to_milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 1)


def _quote(value: str | float) -> str | float:
    """Quotes text that could otherwise pass for another field, start a line or control a terminal."""
    if isinstance(value, str) and not _PLAIN_VALUE.fullmatch(value):
        return json.dumps(value)
    return value
