"""Prints and saves the reports of `bench serve` and `eval gsm8k`."""

import json
import os
from pathlib import Path
from typing import Any

from longstride.errors import LongstrideError


def check_output_file(path: Path | None) -> None:
    """Fails before a long run if its report could not be saved. Typer checks a file that already exists."""
    if path is None or path.exists():
        return
    if not os.access(path.parent, os.W_OK):
        raise LongstrideError(f"cannot write in {path.parent}; make that folder or change --output-file")


def publish_report(report: dict[str, Any], text: str, path: Path | None) -> None:
    """Prints a report's text and saves its JSON, and only then raises if any of its requests failed."""
    print(text)
    if path:
        try:
            path.write_text(json.dumps(report, indent=1) + "\n")
        except OSError as error:
            raise LongstrideError(f"cannot write {path} ({error.strerror}); change --output-file") from None

    num_failed = report["failed"]
    if num_failed:
        num_requests = len(report["answers"])
        first_cause = next(iter(report["failures"]))
        raise LongstrideError(f"{num_failed} of {num_requests} requests failed: {first_cause}")
