"""The HTTP APIs that the server speaks. Each has a folder with its request models, routes and response formatter.

A route that takes a request is a plain function, which FastAPI runs on its thread pool. That keeps chat templates,
tokenization and grammar compilation off the event loop.
"""

from contextlib import suppress

from fastapi import FastAPI

from longstride.errors import RequestError
from longstride.frontend.front_end import FrontEnd
from longstride.server import lora_routes, rollout_routes
from longstride.server.anthropic import routes as anthropic_routes
from longstride.server.anthropic.errors import format_anthropic_error
from longstride.server.async_engine import AsyncEngine
from longstride.server.common.encoding import Json
from longstride.server.common.errors import format_openai_error
from longstride.server.common.served_model import ServedModel
from longstride.server.native import routes as native_routes
from longstride.server.openai import routes as openai_routes
from longstride.server.pooling import routes as pooling_routes
from longstride.server.responses import routes as responses_routes


def add_routes(app: FastAPI, front_end: FrontEnd, engine: AsyncEngine, model_names: tuple[str, ...]) -> None:
    """Adds the routes of every API."""
    # The grammars' vocabulary is built now, since later that would stall every stream.
    with suppress(RequestError):  # the model has no tokenizer
        front_end.constraint_builder.matchers.warm_up()

    model = ServedModel(model_names, front_end, engine)
    openai_routes.add_routes(app, model)
    responses_routes.add_routes(app, model)
    anthropic_routes.add_routes(app, model)
    native_routes.add_routes(app, model)
    pooling_routes.add_routes(app, model)
    rollout_routes.add_routes(app, engine.control, front_end.options)
    if front_end.takes_named_adapters:
        lora_routes.add_routes(app, model, front_end.options.allowed_lora_path)


def error_body_for(path: str, message: str, status: int, param: str | None = None, code: str | None = None) -> Json:
    """Returns an error's body in the form of the API that a path belongs to."""
    if path.startswith(anthropic_routes.PATH_PREFIX):
        return format_anthropic_error(message, status)
    return format_openai_error(message, status, param, code)
