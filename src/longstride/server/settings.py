"""The settings of the HTTP server. The engine's are `EngineOptions`."""

import re
from dataclasses import dataclass, field

from longstride.config.error_collector import ErrorCollector
from longstride.errors import LongstrideError

_HOSTNAME = r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]"  # a name, an IPv4 address, or an IPv6 address in brackets
_HOST = re.compile(rf"(?P<name>\*|(\*\.)?({_HOSTNAME}))(:\d+)?")
_ORIGIN = re.compile(rf"\*|null|[a-z][a-z0-9+.-]*://({_HOSTNAME})(:\d+)?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """What the server calls its model, whom it lets in, and what it logs."""

    model_names: tuple[str, ...]  # responses carry the first
    host: str = "127.0.0.1"

    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    allowed_methods: tuple[str, ...] = ("*",)
    allowed_headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False

    enable_log_requests: bool = False
    enable_log_outputs: bool = False
    max_log_len: int | None = None

    enable_request_id_headers: bool = False
    disable_fastapi_docs: bool = False  # no /openapi.json
    webui: bool = True  # the chat page

    def __post_init__(self) -> None:
        """Normalizes the hosts and origins, and refuses those that could never match."""
        errors = ErrorCollector()
        with errors.collect():
            hosts = tuple(map(_normalize_host, self.allowed_hosts))
            object.__setattr__(self, "allowed_hosts", hosts)
        with errors.collect():
            origins = tuple(map(_normalize_origin, self.allowed_origins))
            object.__setattr__(self, "allowed_origins", origins)
        errors.raise_if_any()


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
