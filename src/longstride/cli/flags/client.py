"""The flags of the commands that send requests to a server: `bench serve` and `eval gsm8k`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from longstride.cli.flags.api_keys import clean_api_key


def _clean_optional_key(key: str | None) -> str | None:
    return None if key is None else clean_api_key(key, "--api-key")


BaseUrl = Annotated[
    str | None,
    Option(help="The server's URL. Default: http://HOST:PORT."),
]
Host = Annotated[
    str,
    Option(help="The server's address."),
]
Port = Annotated[
    int,
    Option(min=1, max=65535, help="The server's port."),
]
ApiKey = Annotated[
    str | None,
    Option(callback=_clean_optional_key, help="An API key, which is sent as a bearer token."),
]
ModelName = Annotated[
    str | None,
    Option(help="The model's name in requests. Default: the first in /v1/models."),
]
Temperature = Annotated[
    float,
    Option(min=0, help="The sampling temperature; 0 is greedy."),
]
ExtraBody = Annotated[
    str,
    Option(help="A JSON object of more fields for every request."),
]
Timeout = Annotated[
    float,
    Option(min=0.001, max=1e6, help="A request fails after this many seconds without data."),
]
OutputFile = Annotated[
    Path | None,
    Option(dir_okay=False, writable=True, help="Save the report here as JSON."),
]


def server_address(base_url: str | None, host: str, port: int) -> str:
    if base_url:
        return base_url
    is_ipv6 = ":" in host
    return f"[{host}]:{port}" if is_ipv6 else f"{host}:{port}"
