"""The FastAPI application: every route, behind the middleware."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from longstride.frontend.front_end import FrontEnd
from longstride.server import apis, chat_page, load_routes, operations
from longstride.server.async_engine import AsyncEngine
from longstride.server.body_limits import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES, BodyLimiter, JsonRoute
from longstride.server.error_handlers import EXPECTED_ERRORS, error_response
from longstride.server.metrics import new_registry
from longstride.server.middleware import AdmissionMiddleware, AuthenticationMiddleware
from longstride.server.not_found import NotFound
from longstride.server.origins import HostMiddleware, OriginMiddleware
from longstride.server.paths import PAGE_PREFIX, PUBLIC_PATHS
from longstride.server.recorder import ResponseKind
from longstride.server.request_logger import RequestLogger
from longstride.server.settings import ServerSettings
from longstride.server.stats_logger import StatsLogger

_ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": ["message", "type"]}},
}
_ERROR_CONTENT = {"application/json": {"schema": _ERROR_SCHEMA}}
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request is at fault.", "content": _ERROR_CONTENT},
    "503": {"description": "The server is full, stopping or broken.", "content": _ERROR_CONTENT},
}
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class App(FastAPI):
    """Serves one model. Its `state` holds the `body_limiter` and the `request_logger`, which may be None."""

    def __init__(
        self,
        front_end: FrontEnd,
        engine: AsyncEngine,
        stats_logger: StatsLogger,
        settings: ServerSettings,
        *,
        on_loopback: bool,
        response_counts: Mapping[ResponseKind, int],
    ) -> None:
        super().__init__(
            title="Longstride",
            version=version("longstride"),
            docs_url=None,
            redoc_url=None,
            openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
            responses=_ERROR_RESPONSES,
            servers=[{"url": settings.root_path}] if settings.root_path else None,
            redirect_slashes=not settings.root_path,  # the redirect would lose the prefix
        )
        self._needs_api_key = bool(settings.api_keys)
        self.state.body_limiter = BodyLimiter(MAX_IMAGE_BODY_BYTES if front_end.image_processor else MAX_BODY_BYTES)
        self.state.request_logger = _new_request_logger(front_end, settings)

        model_name = settings.model_names[0]
        self.router.route_class = JsonRoute
        apis.add_routes(self, front_end, engine, settings.model_names)
        registry = new_registry(front_end.client, engine.metrics, stats_logger, response_counts, model_name)
        operations.add_routes(self, front_end, engine, registry, settings)
        load_routes.add_routes(self, front_end.client, engine, stats_logger, settings.get_load_format)
        if settings.webui:
            chat_page.add_routes(self)

        self.paths = {route.path for route in self.routes if isinstance(route, Route)}
        self.router.default = NotFound(sorted(path for path in self.paths if not path.startswith(PAGE_PREFIX)))

        for error_type in (*EXPECTED_ERRORS, Exception):
            self.add_exception_handler(error_type, error_response)
        self._add_middleware(engine, settings, front_end.options.prefix_cache_dir, on_loopback=on_loopback)

    def openapi(self) -> dict[str, Any]:
        """Adds what FastAPI cannot see: which responses may be streams, and which routes need the API key."""
        spec = super().openapi()
        for route in self.routes:
            if isinstance(route, JsonRoute) and route.can_stream:
                responses = spec["paths"][route.path]["post"]["responses"]
                responses["200"]["content"]["text/event-stream"] = {}

        if self._needs_api_key:
            spec["components"]["securitySchemes"] = _SECURITY_SCHEMES
            spec["security"] = [{name: []} for name in _SECURITY_SCHEMES]
            for path in PUBLIC_PATHS:
                for operation in spec["paths"][path].values():
                    operation["security"] = []
        return spec

    def _add_middleware(
        self, engine: AsyncEngine, settings: ServerSettings, prefix_cache_dir: str | None, *, on_loopback: bool
    ) -> None:
        """A request meets the last of these first."""
        self.add_middleware(AdmissionMiddleware, engine=engine)
        self.add_middleware(AuthenticationMiddleware, api_keys=settings.api_keys, prefix_cache_dir=prefix_cache_dir)
        if settings.allowed_origins:
            self.add_middleware(
                CORSMiddleware,
                allow_origins=settings.allowed_origins,
                allow_methods=settings.allowed_methods,
                allow_headers=settings.allowed_headers,
                allow_credentials=settings.allow_credentials,
                expose_headers=["retry-after", "x-request-id"],
            )

        # A web page on another site has no API key, so a key makes these two checks needless.
        is_keyless = not settings.api_keys
        if is_keyless:
            self.add_middleware(OriginMiddleware, allowed_origins=settings.allowed_origins)
        if settings.allowed_hosts or (on_loopback and is_keyless):
            self.add_middleware(HostMiddleware, allowed_hosts=(settings.host.lower(), *settings.allowed_hosts))


def _new_request_logger(front_end: FrontEnd, settings: ServerSettings) -> RequestLogger | None:
    if not (settings.enable_log_requests or settings.enable_log_outputs):
        return None
    return RequestLogger(front_end.tokenizer, log_outputs=settings.enable_log_outputs, max_log_len=settings.max_log_len)
