"""What the commands that talk to a server share."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from longstride.cli.api_keys import clean_key
from longstride.errors import LongstrideError


def _clean_key(key: str | None) -> str | None:
    return None if key is None else clean_key(key, "--api-key")


BaseUrl = Annotated[str | None, Option(help="The server. Default: http://HOST:PORT.")]
Host = Annotated[str, Option(help="The server's address.")]
Port = Annotated[int, Option(min=1, max=65535, help="The server's port.")]
ApiKey = Annotated[str | None, Option(callback=_clean_key, help="Sent as a bearer token.")]
ModelName = Annotated[str | None, Option(help="Default: the first in /v1/models.")]
Temperature = Annotated[float, Option(min=0, help="0 is greedy.")]
ExtraBody = Annotated[str, Option(help="A JSON object of more fields for every request.")]
Timeout = Annotated[float, Option(min=0.001, max=1e6, help="A request fails after this many silent seconds.")]
OutputFile = Annotated[Path | None, Option(dir_okay=False, writable=True, help="Gets the report as JSON.")]


def address(base_url: str | None, host: str, port: int) -> str:
    return base_url or (f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


def check_writable(file: Path | None) -> None:
    if file and not file.exists() and not os.access(file.parent, os.W_OK):
        raise LongstrideError(f"cannot write in {file.parent}; make that folder or change --output-file")


def deliver(report: dict[str, Any], text: str, file: Path | None) -> None:
    """Prints and saves a report, and only then raises if it holds failures."""
    print(text)
    if file:
        try:
            file.write_text(json.dumps(report, indent=1) + "\n")
        except OSError as error:
            raise LongstrideError(f"cannot write {file} ({error.strerror}); change --output-file") from None
    if report["failed"]:
        cause = next(iter(report["failures"]))
        raise LongstrideError(f"{report['failed']} of {len(report['answers'])} requests failed: {cause}")
