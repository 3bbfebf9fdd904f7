"""What a request must pass before its body is read: the key, and a place in the queue."""

import hashlib
import hmac
import time
from collections.abc import Sequence
from contextlib import ExitStack

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from longstride.server.chat_page import PAGE_FILES
from longstride.server.engine_thread import EngineStopped, EngineThread, QueueFull
from longstride.server.error_handlers import refusal
from longstride.server.tenant import TenantState

OPEN_PATHS = {"/health", "/health_generate", "/metrics"}
_CONTROL_PATHS = {"/flush_cache", "/reset_prefix_cache", "/abort_request"}  # needed most when the queue is full


class Gate:
    def __init__(self, app: ASGIApp, engine: EngineThread, api_keys: Sequence[str]) -> None:
        self._app = app
        self._engine = engine
        self._tenants = {_digest(key.encode(errors="surrogateescape")): TenantState() for key in api_keys}
        self._anonymous = TenantState(salt="")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["arrived"] = time.monotonic()
        with ExitStack() as stack:
            app = self._app
            try:
                scope["tenant"] = self._authenticate(scope)
                if scope["method"] == "POST" and scope["path"] not in _CONTROL_PATHS:
                    self._engine.check()
                    stack.enter_context(self._engine.holding(1))
            except (HTTPException, EngineStopped, QueueFull) as error:
                app = await refusal(Request(scope), error)
            await app(scope, receive, send)

    def _authenticate(self, scope: Scope) -> TenantState:
        if not self._tenants or scope["path"] in OPEN_PATHS or scope["path"] in PAGE_FILES:
            return self._anonymous
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offers = (token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        for offer in filter(None, offers):
            digest = _digest(offer)
            for key_digest, tenant in self._tenants.items():
                if hmac.compare_digest(digest, key_digest):
                    return tenant
        message = "the API key is missing or wrong; send it as Authorization: Bearer KEY or as x-api-key"
        raise HTTPException(401, message, {"www-authenticate": "Bearer"})


def _digest(key: bytes) -> bytes:
    """Digests are compared, so that the time taken does not tell even the key's length."""
    return hashlib.sha256(key).digest()
