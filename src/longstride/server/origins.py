"""Middleware that keeps web pages on other sites from using the server through a visitor's browser.

Starlette's `TrustedHostMiddleware` is not used, since its error cannot name a flag or take an API's form, and it
refuses health checks that send no Host.
"""

from fnmatch import fnmatchcase
from ipaddress import ip_address
from urllib.parse import SplitResult, urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from longstride.server.error_handlers import send_error

_SAFE_METHODS = {"GET", "HEAD"}
_PATHS_THAT_ACT_ON_GET = {"/flush_cache", "/health_generate"}


class HostMiddleware:
    """Refuses a foreign Host header, which a page sends once it has pointed its own name here (DNS rebinding)."""

    def __init__(self, app: ASGIApp, allowed_hosts: tuple[str, ...]) -> None:
        self._app = app
        self._patterns = ("localhost", "*.localhost", *allowed_hosts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        host = Headers(scope=scope).get("host")
        if not host or self._is_allowed(host):  # a browser always sends one
            await self._app(scope, receive, send)
            return

        name = _hostname(host) or "NAME"
        message = f"the Host {host!r} is not this server's; behind a proxy, start it with --allowed-hosts {name}"
        await send_error(HTTPException(403, message), scope, receive, send)

    def _is_allowed(self, host: str) -> bool:
        name = _hostname(host)
        if _is_local_address(name):
            return True
        return any(fnmatchcase(name, pattern) for pattern in self._patterns)


class OriginMiddleware:
    """Refuses a request that changes state and comes from a page of another origin (cross-site request forgery)."""

    def __init__(self, app: ASGIApp, allowed_origins: tuple[str, ...]) -> None:
        self._app = app
        self._allowed_origins = allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if not _changes_state(scope) or self._is_allowed(headers):
            await self._app(scope, receive, send)
            return

        origin = _find_origin(headers) or "ORIGIN"
        message = f"the request comes from a page of another origin; allow it with --allowed-origins {origin}"
        await send_error(HTTPException(403, message), scope, receive, send)

    def _is_allowed(self, headers: Headers) -> bool:
        origin = _find_origin(headers)
        if "*" in self._allowed_origins or origin in self._allowed_origins:
            return True

        # Browsers send this to HTTPS and loopback addresses. It stays right behind a proxy that rewrites the Host.
        site = headers.get("sec-fetch-site")
        if site:
            return site in ("same-origin", "none")

        if origin:
            host = headers.get("host", "").lower()
            return _split_url(origin).netloc == host
        return True  # not a browser


def _changes_state(scope: Scope) -> bool:
    return scope["method"] not in _SAFE_METHODS or scope["path"] in _PATHS_THAT_ACT_ON_GET


def _find_origin(headers: Headers) -> str:
    """Returns the origin of the page that made the request, or "". An image or a link sends only a Referer."""
    if "origin" in headers:
        return headers["origin"].lower()

    referer = _split_url(headers.get("referer", "").lower())
    if referer.netloc:
        return f"{referer.scheme}://{referer.netloc}"
    return ""


def _hostname(host: str) -> str:
    """Returns a Host header's name, without its port or a closing dot."""
    name = _split_url(f"//{host}").hostname or ""
    return name.removesuffix(".")


def _split_url(url: str) -> SplitResult:
    """Splits a URL. One that is malformed has only empty parts."""
    try:
        return urlsplit(url)
    except ValueError:
        return urlsplit("")


def _is_local_address(name: str) -> bool:
    """Returns whether it is a loopback address or 0.0.0.0, which SGLang's clients call by default."""
    try:
        address = ip_address(name)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified
