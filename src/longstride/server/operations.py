"""The routes through which operators and their tools watch and control the server."""

import asyncio
import os
import time
from dataclasses import asdict

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException

from longstride.config.sampling_params import SamplingParams
from longstride.frontend.front_end import FrontEnd
from longstride.server.async_engine import AsyncEngine
from longstride.server.common.encoding import Json, json_response
from longstride.server.common.request_model import RequestModel
from longstride.server.paths import LIVENESS_PATH
from longstride.server.settings import ServerSettings


class AbortBody(RequestModel):
    """Names a request to abort, or asks to abort all the caller's."""

    rid: str = ""
    abort_all: bool = False


def add_routes(
    app: FastAPI, front_end: FrontEnd, engine: AsyncEngine, registry: CollectorRegistry, settings: ServerSettings
) -> None:
    _add_model_routes(app, front_end, settings.model_names)
    _add_info_routes(app, front_end, settings.model_names[0])
    _add_health_routes(app, front_end, engine)
    _add_control_routes(app, engine, settings)

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        text = await asyncio.to_thread(generate_latest, registry)  # not on Starlette's pool, which requests may fill
        return Response(text, media_type="text/plain; version=0.0.4")


def _add_model_routes(app: FastAPI, front_end: FrontEnd, model_names: tuple[str, ...]) -> None:
    created = int(time.time())

    def new_card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "longstride",
            "max_model_len": front_end.info.max_model_len,
        }

    def list_cards() -> dict[str, Json]:
        cards = {name: new_card(name) for name in model_names}
        for named in front_end.adapters.list_all():
            cards[named.name] = new_card(named.name) | {"parent": model_names[0]}
        return cards

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(list_cards().values())})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        model_cards = list_cards()
        if name not in model_cards:
            raise HTTPException(404, f"this server has only {', '.join(model_cards)}")
        return json_response(model_cards[name])


def _add_info_routes(app: FastAPI, front_end: FrontEnd, model_name: str) -> None:
    model_path = front_end.source.name
    names = {
        "model_path": model_path,
        "tokenizer_path": os.fspath(front_end.options.tokenizer_path or model_path),
        "served_model_name": model_name,
    }

    @app.get("/model_info")
    @app.get("/get_model_info")
    async def model_info() -> Response:
        abilities = {
            "is_generation": front_end.info.embedding_size is None,
            "has_image_understanding": front_end.image_processor is not None,
        }
        return json_response(names | abilities)

    @app.get("/server_info")
    @app.get("/get_server_info")
    async def server_info() -> Response:
        return json_response(_describe_engine(front_end) | names | {"version": app.version})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": app.version})


def _add_health_routes(app: FastAPI, front_end: FrontEnd, engine: AsyncEngine) -> None:
    @app.get(LIVENESS_PATH)
    @app.head(LIVENESS_PATH)
    async def liveness() -> Response:
        """Succeeds while the process serves HTTP, even if it is loading its model or draining."""
        return json_response({"status": "ok"})

    @app.get("/health")
    @app.head("/health")
    @app.get("/ping")
    @app.head("/ping")
    @app.post("/ping")
    async def health() -> Response:
        engine.check_accepting()
        return json_response({"status": "ok"})

    @app.get("/health_generate")
    async def health_generate(request: Request) -> Response:
        """Waits for the engine to end a step: one of other requests' if there are any, so that it never queues."""
        engine.check_accepting()
        if engine.metrics.num_open_outputs or engine.control.is_paused or engine.control.is_sleeping:
            await engine.wait_for_engine()
        else:
            await generate_one_token(request)
        return await health()

    async def generate_one_token(request: Request) -> None:
        states = front_end.inputs.prepare_prefills([[0]], SamplingParams())
        with engine.generate(states, request.scope["arrival_time"], request.scope["tenant"]) as queue:
            async for _ in queue:
                pass


def _add_control_routes(app: FastAPI, engine: AsyncEngine, settings: ServerSettings) -> None:
    has_several_tenants = len(set(settings.api_keys)) > 1

    @app.get("/flush_cache")
    @app.post("/flush_cache")
    @app.post("/reset_prefix_cache")
    @app.post("/clear_hicache_storage_backend")
    async def flush_cache(request: Request) -> Response:
        """Forgets the cached prefixes of the caller's API key."""
        if has_several_tenants:
            request.scope["tenant"].forget_prefixes()
        else:
            await engine.flush_cache()
        return json_response({"success": True})

    @app.post("/abort_request")
    async def abort_request(body: AbortBody, request: Request) -> Response:
        request_id = None if body.abort_all else body.rid
        engine.abort(request.scope["tenant"], request_id)
        return json_response({"success": True})


def _describe_engine(front_end: FrontEnd) -> Json:
    """Returns the options, with the values that start-up has chosen for them, in SGLang's form."""
    options = {}
    for name, value in asdict(front_end.options).items():
        options[name] = os.fspath(value) if isinstance(value, os.PathLike) else value

    info = front_end.info
    return options | {
        "dp_size": info.dp_size,
        "page_size": info.page_size,
        "max_total_num_tokens": info.kv_cache_tokens,
        "max_running_requests": info.max_running_requests,
        "chunked_prefill_size": info.max_batch_tokens,
        "context_length": info.max_model_len,
        "speculative_algorithm": info.speculative_algorithm,
        "internal_states": [_describe_speculation(front_end)],
    }


def _describe_speculation(front_end: FrontEnd) -> Json:
    """Returns the accept length, and the two counts from which a client can work out that of its own run."""
    if not front_end.info.speculative_algorithm:
        return {}

    stats = front_end.client.stats()
    state: Json = {"spec_rounds": stats.num_spec_rounds, "spec_tokens": stats.num_spec_tokens}
    if stats.num_spec_rounds:
        state["avg_spec_accept_length"] = stats.num_spec_tokens / stats.num_spec_rounds
    return state
