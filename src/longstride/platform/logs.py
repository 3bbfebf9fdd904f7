"""Sends the log to standard error, as plain text or as one JSON object a line."""

import json
import logging
import os
from datetime import UTC, datetime

_FORMAT_VARIABLE = "LONGSTRIDE_LOG_FORMAT"


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of ASCII. A record that was logged with `fields` gets them as keys."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": format_time(record.created),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        entry |= getattr(record, "fields", {})
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logging() -> None:
    """Starts this process's log, in the format that the environment names."""
    logging.basicConfig(format="%(message)s")
    if os.environ.get(_FORMAT_VARIABLE) != "json":
        return

    logging.captureWarnings(True)
    for handler in logging.getLogger().handlers:
        handler.setFormatter(JsonFormatter())


def use_json_logs() -> None:
    """Switches this process's log to JSON, and those of the processes that it starts from now on."""
    os.environ[_FORMAT_VARIABLE] = "json"
    configure_logging()


def format_time(timestamp: float) -> str:
    """Returns a Unix time in the form of RFC 3339, in UTC."""
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="milliseconds")
