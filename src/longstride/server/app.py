"""Puts the routes together behind the gate, and describes them."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from longstride.server import apis, chat_page, generate, operations, tokens
from longstride.server.engine_thread import EngineThread
from longstride.server.gate import OPEN_PATHS, Gate
from longstride.server.intake import JsonRoute
from longstride.server.pulse import Pulse
from longstride.server.refusals import EXPECTED, refusal
from longstride.server.reply import Json
from longstride.server.settings import ServerSettings
from longstride.text.pipeline import Pipeline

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
    def __init__(self, pipeline: Pipeline, engine: EngineThread, pulse: Pulse, settings: ServerSettings) -> None:
        super().__init__(
            title="Longstride", version=version("longstride"), docs_url=None, redoc_url=None, responses=_REFUSALS
        )
        self._keyed = bool(settings.api_keys)
        self.router.route_class = JsonRoute
        apis.add_routes(self, pipeline, engine, settings.model_names[0])
        generate.add_routes(self, pipeline, engine)
        tokens.add_routes(self, pipeline)
        operations.add_routes(self, pipeline, engine, pulse, list(settings.model_names))
        chat_page.add_routes(self)
        for kind in (*EXPECTED, Exception):
            self.add_exception_handler(kind, refusal)
        self.add_middleware(Gate, engine=engine, api_keys=settings.api_keys)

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
