"""What a request must pass before its body is read: the API key, and then admission."""

import hashlib
import hmac
import time
from collections.abc import Sequence
from contextlib import ExitStack

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from longstride.server.async_engine import AsyncEngine
from longstride.server.error_handlers import send_error
from longstride.server.errors import EngineStoppedError, QueueFullError
from longstride.server.page_files import PAGE_FILES
from longstride.server.paths import MARKDOWN_PATH, PUBLIC_PATHS, TRAINER_PATHS
from longstride.server.tenant import TenantState

# These generate nothing, and are needed while the queue is full too.
_CONTROL_PATHS = {
    "/flush_cache",
    "/reset_prefix_cache",
    "/clear_hicache_storage_backend",
    "/abort_request",
    "/ping",
    MARKDOWN_PATH,
    *TRAINER_PATHS,
}
_WRONG_KEY = "the API key is missing or wrong; send it as Authorization: Bearer KEY or as x-api-key"


class AuthenticationMiddleware:
    """Checks the API key, and puts its holder's `TenantState` in the scope as "tenant"."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str], prefix_cache_dir: str | None) -> None:
        self._app = app
        self._anonymous = TenantState(salt="")
        self._tenants: dict[bytes, TenantState] = {}  # by the digest of their key
        for key in api_keys:
            digest = _digest(key.encode(errors="surrogateescape"))
            self._tenants[digest] = TenantState.for_key(digest, prefix_cache_dir)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tenant = self._authenticate(scope)
        if tenant is None:
            error = HTTPException(401, _WRONG_KEY, {"www-authenticate": "Bearer"})
            await send_error(error, scope, receive, send)
            return

        scope["tenant"] = tenant
        await self._app(scope, receive, send)

    def _authenticate(self, scope: Scope) -> TenantState | None:
        is_public = scope["path"] in PUBLIC_PATHS or scope["path"] in PAGE_FILES
        if is_public or not self._tenants:
            return self._anonymous

        for key in _offered_keys(scope):
            offered_digest = _digest(key)
            for digest, tenant in self._tenants.items():
                if hmac.compare_digest(offered_digest, digest):
                    return tenant
        return None


class AdmissionMiddleware:
    """Admits each POST as one output until its response ends, and puts its "arrival_time" in the scope."""

    def __init__(self, app: ASGIApp, engine: AsyncEngine) -> None:
        self._app = app
        self._engine = engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["arrival_time"] = time.monotonic()
        if scope["method"] != "POST" or scope["path"] in _CONTROL_PATHS:
            await self._app(scope, receive, send)
            return

        with ExitStack() as stack:
            try:
                self._engine.check_accepting()
                stack.enter_context(self._engine.admission.admit(1))
            except (EngineStoppedError, QueueFullError) as error:
                await send_error(error, scope, receive, send)
                return
            await self._app(scope, receive, send)


def _offered_keys(scope: Scope) -> list[bytes]:
    """Returns the keys in the Authorization and X-Api-Key headers."""
    headers = dict(scope["headers"])
    keys = []

    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        keys.append(token.strip())
    keys.append(headers.get(b"x-api-key", b""))
    return [key for key in keys if key]


def _digest(key: bytes) -> bytes:
    """Digests are compared in place of keys, so that the time taken does not tell even a key's length."""
    return hashlib.sha256(key).digest()
