"""Runs a command that writes a JSON report."""

import json
from typing import NamedTuple

from longstride.cli import main


class Outcome(NamedTuple):
    status: int
    report: dict | None


FAILED_WITHOUT_REPORT = Outcome(status=1, report=None)


def run_for_report(command, report_file, flags):
    """Runs `longstride COMMAND`. A later `--output-file` among the flags overrides `report_file`."""
    report_file.unlink(missing_ok=True)
    status = main([*command.split(), "--output-file", str(report_file), *flags])
    if not report_file.exists():
        return Outcome(status, None)
    return Outcome(status, json.loads(report_file.read_text()))


def to_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)
