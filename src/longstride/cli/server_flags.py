"""The flags of the HTTP server, and the settings that they make."""

import json
import logging
import os
import re
from typing import Annotated

from typer import Option

from longstride.cli.api_keys import server_keys
from longstride.config.refusals import Refusals
from longstride.errors import LongstrideError
from longstride.server.settings import ServerSettings

log = logging.getLogger("longstride")

Words = list[str] | None

_JSON_ARRAY = re.compile(r"\s*\[(?![\da-fA-F]*:)")  # an IPv6 address begins with a bracket too


def server_settings(
    model: str,
    *,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    served_model_name: Annotated[
        Words, Option(help="The names in /v1/models; replies carry the first. Default: MODEL.")
    ] = None,
    api_key: Annotated[
        Words, Option(help="Requests must carry one of these keys. Default: LONGSTRIDE_API_KEY or VLLM_API_KEY.")
    ] = None,
    api_key_file: Annotated[Words, Option(help="A file of such keys, one a line.")] = None,
    allowed_hosts: Annotated[Words, Option(help="More names that the Host header may give, as behind a proxy.")] = None,
    allowed_origins: Annotated[Words, Option(help="The web origins whose pages may call the server.")] = None,
    allowed_methods: Annotated[Words, Option(help="The methods that they may use. Default: all.")] = None,
    allowed_headers: Annotated[Words, Option(help="The headers that they may send. Default: all.")] = None,
    allow_credentials: Annotated[bool, Option("--allow-credentials", help="They may send cookies.")] = False,
    enable_log_requests: Annotated[bool, Option("--enable-log-requests", help="Log each request.")] = False,
    enable_log_outputs: Annotated[bool, Option("--enable-log-outputs", help="Log each output.")] = False,
    max_log_len: Annotated[int | None, Option(min=0, help="The most characters logged of a prompt or output.")] = None,
    enable_request_id_headers: Annotated[
        bool, Option("--enable-request-id-headers", help="Replies carry an X-Request-Id.")
    ] = False,
    no_webui: Annotated[bool, Option("--no-webui", help="Serve no chat page.")] = False,
    disable_fastapi_docs: Annotated[bool, Option("--disable-fastapi-docs", help="Serve no /openapi.json.")] = False,
) -> ServerSettings:
    refusals = Refusals()
    keys: tuple[str, ...] = ()
    with refusals.collect():
        keys = server_keys(api_key or (), api_key_file or ())
    with refusals.collect():
        settings = ServerSettings(
            host=host,
            model_names=tuple(served_model_name or [model]),
            api_keys=keys,
            allowed_hosts=_items("--allowed-hosts", allowed_hosts or [], refusals),
            allowed_origins=_items("--allowed-origins", allowed_origins or [], refusals),
            allowed_methods=_items("--allowed-methods", allowed_methods or ["*"], refusals),
            allowed_headers=_items("--allowed-headers", allowed_headers or ["*"], refusals),
            allow_credentials=allow_credentials,
            enable_log_requests=enable_log_requests,
            enable_log_outputs=enable_log_outputs,
            max_log_len=max_log_len,
            enable_request_id_headers=enable_request_id_headers,
            webui=not no_webui,
            disable_fastapi_docs=disable_fastapi_docs,
        )
    refusals.raise_if_any()
    _note_unread_variables()
    return settings


def _items(flag: str, words: list[str], refusals: Refusals) -> tuple[str, ...]:
    """A list given as words, as vLLM's JSON array or with llama-server's commas."""
    items: list[str] = []
    for word in words:
        with refusals.collect():
            is_json = _JSON_ARRAY.match(word)
            items += _json_strings(flag, word) if is_json else word.split(",")
    return tuple(item.strip() for item in items if item.strip())


def _json_strings(flag: str, text: str) -> list[str]:
    complaint = LongstrideError(f"""{flag} must be words or a JSON array of strings, such as '["a", "b"]'""")
    try:
        items: list[str] = json.loads(text)
    except ValueError:
        raise complaint from None
    if not all(isinstance(item, str) for item in items):
        raise complaint
    return items


def _note_unread_variables() -> None:
    names = sorted(name for name in os.environ if name.startswith("LLAMA_ARG_") and name != "LLAMA_ARG_API_KEY_FILE")
    if names:
        log.warning("llama-server's variables are not read (%s); give them as flags", ", ".join(names))
