"""The settings of the HTTP server. The engine's are `EngineOptions`."""

import re
from dataclasses import dataclass, field
from typing import Literal

from longstride.config.error_collector import ErrorCollector
from longstride.errors import LongstrideError

_HOSTNAME = r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]"  # a name, an IPv4 address, or an IPv6 address in brackets
_HOST = re.compile(rf"(?P<name>\*|(\*\.)?({_HOSTNAME}))(:\d+)?")
_ORIGIN = re.compile(rf"\*|null|[a-z][a-z0-9+.-]*://({_HOSTNAME})(:\d+)?")
_HTTP_URL = re.compile(rf"https?://({_HOSTNAME})(:\d+)?(/\S*)?", re.IGNORECASE)
_ROOT_PATH = re.compile(r"(/[\w.~:@-]+)*", re.ASCII)
_RESERVED_ROOT_PATHS = {"/v1", "/page"}
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}

GetLoadFormat = Literal["sglang", "vllm-router"]


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """What the server calls its model, whom it lets in, and what it logs."""

    model_names: tuple[str, ...]  # responses carry the first
    host: str = "127.0.0.1"
    root_path: str = ""

    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None  # without it, the key is in the certificate's file
    ssl_keyfile_password: str | None = field(default=None, repr=False)

    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    allowed_methods: tuple[str, ...] = ("*",)
    allowed_headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False

    access_log: bool = True
    enable_log_requests: bool = False
    enable_log_outputs: bool = False
    max_log_len: int | None = None
    otlp_traces_endpoint: str | None = None

    disable_fastapi_docs: bool = False  # no /openapi.json
    webui: bool = True  # the chat page
    get_load_format: GetLoadFormat = "sglang"

    def __post_init__(self) -> None:
        """Normalizes the hosts, the origins and the root path, and refuses settings that could never work."""
        errors = ErrorCollector()
        with errors.collect():
            hosts = tuple(map(_normalize_host, self.allowed_hosts))
            object.__setattr__(self, "allowed_hosts", hosts)
        with errors.collect():
            origins = tuple(map(_normalize_origin, self.allowed_origins))
            object.__setattr__(self, "allowed_origins", origins)
        with errors.collect():
            object.__setattr__(self, "root_path", _normalize_root_path(self.root_path))
        with errors.collect():
            self._check_tls()
        with errors.collect():
            self._check_traces_endpoint()
        errors.raise_if_any()

    def _check_tls(self) -> None:
        """A blank or missing certificate must not leave a server that was meant for TLS on plain HTTP."""
        tls_settings = (self.ssl_certfile, self.ssl_keyfile, self.ssl_keyfile_password)
        wants_tls = any(setting is not None for setting in tls_settings)
        if wants_tls and not self.ssl_certfile:
            raise LongstrideError("TLS needs a certificate in --ssl-certfile, and its key there or in --ssl-keyfile")

    def _check_traces_endpoint(self) -> None:
        if self.otlp_traces_endpoint is not None and not _HTTP_URL.fullmatch(self.otlp_traces_endpoint):
            raise LongstrideError("--otlp-traces-endpoint takes an OTLP/HTTP URL, like http://localhost:4318; not gRPC")


def _normalize_root_path(root_path: str) -> str:
    """Returns the prefix without a closing slash."""
    normalized = root_path.removesuffix("/")
    if not _ROOT_PATH.fullmatch(normalized):
        raise LongstrideError(f"--root-path is {root_path!r}; give a path like /llm")
    if normalized in _RESERVED_ROOT_PATHS:
        raise LongstrideError(f"--root-path {normalized} would hide the server's own routes; choose another")
    return normalized


def _normalize_host(host: str) -> str:
    """Returns the name in lower case and without its port, which does not matter to DNS rebinding."""
    match = _HOST.fullmatch(host.strip().lower())
    if not match:
        raise LongstrideError(f"--allowed-hosts has {host!r}; give names like llm.example.com or *.example.com, or *")
    return match["name"].removesuffix(".").strip("[]")


def _normalize_origin(origin: str) -> str:
    """Returns the origin as a browser sends it: in lower case, with no default port and no closing slash."""
    normalized = origin.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(normalized):
        raise LongstrideError(f"--allowed-origins has {origin!r}; give origins like https://app.example.com, or *")

    scheme, _, _ = normalized.partition(":")
    default_port = _DEFAULT_PORTS.get(scheme, "")
    return normalized.removesuffix(default_port)
