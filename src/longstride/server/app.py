"""Puts the routes together behind the gate, and describes them."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from longstride.frontend.front_end import FrontEnd
from longstride.server import apis, chat_page, operations
from longstride.server.body_limits import BodyLanes, JsonRoute
from longstride.server.common.encoding import Json
from longstride.server.engine_thread import EngineThread
from longstride.server.error_handlers import EXPECTED, refusal
from longstride.server.middleware import OPEN_PATHS, Gate
from longstride.server.origins import HostMiddleware, OriginMiddleware
from longstride.server.request_ids import RequestIdMiddleware
from longstride.server.request_logger import RequestLogger
from longstride.server.settings import ServerSettings
from longstride.server.stats_logger import StatsLogger

_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": ["message", "type"]}},
}
_REFUSALS: dict[int | str, Json] = {
    status: {"description": meaning, "content": {"application/json": {"schema": _ERROR}}}
    for status, meaning in (("4XX", "The request is at fault."), ("503", "The server is full, stopping or broken."))
}


class App(FastAPI):
    def __init__(
        self,
        pipeline: FrontEnd,
        engine: EngineThread,
        pulse: StatsLogger,
        settings: ServerSettings,
        *,
        on_loopback: bool,
    ) -> None:
        super().__init__(
            title="Longstride",
            version=version("longstride"),
            docs_url=None,
            redoc_url=None,
            openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
            responses=_REFUSALS,
        )
        self._keyed = bool(settings.api_keys)
        self.state.body_lanes = BodyLanes()
        self.state.request_logger = None
        if settings.enable_log_requests or settings.enable_log_outputs:
            logger = RequestLogger(pipeline.tokenizer, settings.enable_log_outputs, settings.max_log_len)
            self.state.request_logger = logger
        self.router.route_class = JsonRoute
        apis.add_routes(self, pipeline, engine, settings.model_names[0])
        operations.add_routes(self, pipeline, engine, pulse, settings)
        if settings.webui:
            chat_page.add_routes(self)
        for kind in (*EXPECTED, Exception):
            self.add_exception_handler(kind, refusal)
        self._add_access_checks(engine, settings, on_loopback)
        if settings.enable_request_id_headers:
            self.add_middleware(RequestIdMiddleware)

    def _add_access_checks(self, engine: EngineThread, settings: ServerSettings, on_loopback: bool) -> None:
        """A request meets the last of these first. A web page has no API key, so a key makes two of them needless."""
        self.add_middleware(Gate, engine=engine, api_keys=settings.api_keys)
        if settings.allowed_origins:
            self.add_middleware(
                CORSMiddleware,
                allow_origins=settings.allowed_origins,
                allow_methods=settings.allowed_methods,
                allow_headers=settings.allowed_headers,
                allow_credentials=settings.allow_credentials,
                expose_headers=["retry-after", "x-request-id"],
            )
        if not settings.api_keys:
            self.add_middleware(OriginMiddleware, allowed_origins=settings.allowed_origins)
        if settings.allowed_hosts or (on_loopback and not settings.api_keys):
            self.add_middleware(HostMiddleware, allowed_hosts=(settings.host.lower(), *settings.allowed_hosts))

    def openapi(self) -> dict[str, Any]:
        """Adds what FastAPI cannot see: which replies may be streams, and which routes need the key."""
        spec = super().openapi()
        for route in self.routes:
            if isinstance(route, JsonRoute) and route.body_field:
                model: Any = route.body_field.field_info.annotation
                if "stream" in model.model_fields:
                    spec["paths"][route.path]["post"]["responses"]["200"]["content"]["text/event-stream"] = {}
        if self._keyed:
            spec["components"]["securitySchemes"] = {
                "bearer": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            }
            spec["security"] = [{"bearer": []}, {"header": []}]
            for path in OPEN_PATHS:
                spec["paths"][path]["get"]["security"] = []
        return spec
