"""The routes, and the status that each kind of error gets."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from longstride.engine.engine import Engine
from longstride.errors import RequestError
from longstride.server.apis import add_routes, error_body_for
from longstride.server.engine_thread import EngineStopped, EngineThread
from longstride.server.reply import Json, json_response
from longstride.text.pipeline import Pipeline


def create_app(pipeline: Pipeline, engine: EngineThread, model_name: str) -> FastAPI:
    app = FastAPI(title="Longstride", docs_url=None, redoc_url=None)
    card = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "longstride",
        "max_model_len": pipeline.engine.context_length,
    }

    add_routes(app, pipeline, engine, model_name)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name != model_name:
            raise HTTPException(404, f"this server has only the model {model_name}")
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        engine.check()
        return json_response({"status": "ok"})

    @app.get("/server_info")
    @app.get("/get_server_info")
    async def server_info() -> Response:
        return json_response(_server_info(pipeline.engine))

    for kind in (RequestError, RequestValidationError, HTTPException, EngineStopped, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


def _server_info(engine: Engine) -> Json:
    """SGLang's form, and the two counts from which a client can work out the accept length of its own run."""
    speculator, state = engine.speculator, dict[str, float]()
    if speculator:
        rounds, tokens = speculator.rounds, speculator.tokens
        state = {"spec_rounds": rounds, "spec_tokens": tokens}
        if rounds:
            state["avg_spec_accept_length"] = tokens / rounds
    return {
        "max_total_num_tokens": engine.capacity.cache_tokens,
        "context_length": engine.context_length,
        "speculative_algorithm": speculator.drafter.algorithm if speculator else None,
        "internal_states": [state],
    }


async def _error_response(request: Request, error: Exception) -> Response:
    param, headers = None, None
    match error:
        case RequestError():
            status, message = 400, str(error)
        case RequestValidationError():
            status, (param, message) = 400, _first_fault(error)
        case HTTPException():
            status, message, headers = error.status_code, error.detail, error.headers
        case EngineStopped():
            status, message = 503, str(error)
        case _:
            status, message = 500, "the server failed; its log has the cause"
    response = json_response(error_body_for(request.url.path, message, status, param), status)
    response.headers.update(headers or {})
    return response


def _first_fault(error: RequestValidationError) -> tuple[str | None, str]:
    """The first field at fault and what it should have been. A field of several types fails once for each."""
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return None, f"the body is not valid JSON: {first['ctx']['error']}"
    field = first["loc"][1] if len(first["loc"]) > 1 else None
    faults = [
        fault["msg"].removeprefix("Value error, ") for fault in error.errors() if fault["loc"][:2] == first["loc"][:2]
    ]
    return field, f"{field or 'the body'}: {'; or '.join(dict.fromkeys(faults))}"
