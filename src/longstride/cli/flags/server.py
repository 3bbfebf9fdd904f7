"""The flags of the HTTP server, which become its `ServerSettings`."""

import json
import logging
import os
import re
from functools import partial
from typing import Annotated

from typer import Option

from longstride.cli.flags.api_keys import KEY_FILE_VARIABLE, collect_api_keys
from longstride.cli.flags.groups import FlagGroup
from longstride.config.error_collector import ErrorCollector
from longstride.errors import LongstrideError
from longstride.server.settings import GetLoadFormat, ServerSettings

log = logging.getLogger("longstride")

# Each declares a flag under one heading of --help.
HttpOption = partial(Option, rich_help_panel="HTTP server")
AccessOption = partial(Option, rich_help_panel="API keys and CORS")
LoggingOption = partial(Option, rich_help_panel="Logging")

_JSON_ARRAY = re.compile(r"\s*\[(?![\da-fA-F]*:)")  # an IPv6 address begins with a bracket too


def _build_settings(
    model: str,
    *,
    host: Annotated[
        str,
        HttpOption(help="The address to listen on."),
    ] = "127.0.0.1",
    served_model_name: Annotated[
        list[str] | None,
        HttpOption(help="The names in /v1/models; responses carry the first. Default: MODEL."),
    ] = None,
    root_path: Annotated[
        str,
        HttpOption(help="The prefix under which a proxy offers the server, such as /llm."),
    ] = "",
    get_load_format: Annotated[
        GetLoadFormat,
        HttpOption(help="Whose form /get_load answers in, since two routers read it differently."),
    ] = "sglang",
    ssl_certfile: Annotated[
        str | None,
        HttpOption(help="Serve HTTPS with this PEM certificate chain."),
    ] = None,
    ssl_keyfile: Annotated[
        str | None,
        HttpOption(help="The certificate's private key, unless its own file has it."),
    ] = None,
    ssl_keyfile_password: Annotated[
        str | None,
        HttpOption(help="The password of an encrypted private key."),
    ] = None,
    no_webui: Annotated[
        bool,
        HttpOption("--no-webui", help="Do not serve the chat page."),
    ] = False,
    disable_fastapi_docs: Annotated[
        bool,
        HttpOption("--disable-fastapi-docs", help="Do not serve /openapi.json."),
    ] = False,
    api_key: Annotated[
        list[str] | None,
        AccessOption(help="Requests must carry one of these keys. Default: LONGSTRIDE_API_KEY or VLLM_API_KEY."),
    ] = None,
    api_key_file: Annotated[
        list[str] | None,
        AccessOption(help="A file of API keys, one a line."),
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None,
        AccessOption(help="More names that the Host header may have, such as a proxy's."),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        AccessOption(help="The CORS origins whose pages may call the server."),
    ] = None,
    allowed_methods: Annotated[
        list[str] | None,
        AccessOption(help="The methods that CORS requests may use. Default: all."),
    ] = None,
    allowed_headers: Annotated[
        list[str] | None,
        AccessOption(help="The headers that CORS requests may send. Default: all."),
    ] = None,
    allow_credentials: Annotated[
        bool,
        AccessOption("--allow-credentials", help="Let CORS requests send cookies."),
    ] = False,
    disable_access_log: Annotated[
        bool,
        LoggingOption("--disable-access-log", help="Do not log a line for each request."),
    ] = False,
    enable_log_requests: Annotated[
        bool,
        LoggingOption("--enable-log-requests", help="Log each request's prompt and parameters."),
    ] = False,
    enable_log_outputs: Annotated[
        bool,
        LoggingOption("--enable-log-outputs", help="Log each output."),
    ] = False,
    max_log_len: Annotated[
        int | None,
        LoggingOption(min=0, help="The most characters of a prompt or output that are logged."),
    ] = None,
    otlp_traces_endpoint: Annotated[
        str | None,
        LoggingOption(help="Send a span for each request to this OTLP/HTTP collector, such as http://localhost:4318."),
    ] = None,
) -> ServerSettings:
    errors = ErrorCollector()
    api_keys: tuple[str, ...] = ()
    with errors.collect():
        api_keys = collect_api_keys(api_key or (), api_key_file or ())

    with errors.collect():
        settings = ServerSettings(
            host=host,
            root_path=root_path,
            ssl_certfile=ssl_certfile,
            ssl_keyfile=ssl_keyfile,
            ssl_keyfile_password=ssl_keyfile_password,
            model_names=tuple(served_model_name or [model]),
            api_keys=api_keys,
            allowed_hosts=_parse_list("--allowed-hosts", allowed_hosts or [], errors),
            allowed_origins=_parse_list("--allowed-origins", allowed_origins or [], errors),
            allowed_methods=_parse_list("--allowed-methods", allowed_methods or ["*"], errors),
            allowed_headers=_parse_list("--allowed-headers", allowed_headers or ["*"], errors),
            allow_credentials=allow_credentials,
            access_log=not disable_access_log,
            enable_log_requests=enable_log_requests,
            enable_log_outputs=enable_log_outputs,
            max_log_len=max_log_len,
            otlp_traces_endpoint=otlp_traces_endpoint,
            webui=not no_webui,
            get_load_format=get_load_format,
            disable_fastapi_docs=disable_fastapi_docs,
        )
    errors.raise_if_any()

    _warn_of_unread_variables()
    return settings


def _parse_list(flag: str, words: list[str], errors: ErrorCollector) -> tuple[str, ...]:
    """Parses a list that is given as words, as vLLM's JSON array, or with llama-server's commas."""
    items = []
    for word in words:
        if _JSON_ARRAY.match(word):
            with errors.collect():
                items += _parse_json_strings(flag, word)
        else:
            items += word.split(",")

    stripped_items = [item.strip() for item in items]
    return tuple(item for item in stripped_items if item)


def _parse_json_strings(flag: str, text: str) -> list[str]:
    message = f"""{flag} must be words or a JSON array of strings, such as '["a", "b"]'"""
    try:
        items: list[str] = json.loads(text)
    except ValueError:
        raise LongstrideError(message) from None

    if not all(isinstance(item, str) for item in items):
        raise LongstrideError(message)
    return items


def _warn_of_unread_variables() -> None:
    variables = {name for name in os.environ if name.startswith("LLAMA_ARG_")}
    unread = sorted(variables - {KEY_FILE_VARIABLE})
    if unread:
        log.warning("llama-server's variables are not read (%s); give them as flags", ", ".join(unread))


SERVER_FLAGS = FlagGroup.from_function(_build_settings)
