"""The routes through which operators and their tools watch and control the server."""

import asyncio
import os
import time
from dataclasses import asdict

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException

from longstride.config.sampling_params import SamplingParams
from longstride.frontend.front_end import FrontEnd
from longstride.server.common.encoding import Json, json_response
from longstride.server.engine_thread import EngineThread
from longstride.server.json_object import Strict
from longstride.server.metrics import new_registry
from longstride.server.settings import ServerSettings
from longstride.server.stats_logger import StatsLogger


class AbortBody(Strict):
    rid: str = ""
    abort_all: bool = False


def add_routes(
    app: FastAPI, pipeline: FrontEnd, engine: EngineThread, pulse: StatsLogger, settings: ServerSettings
) -> None:
    _add_descriptions(app, pipeline, settings.model_names)
    registry = new_registry(pipeline.client, engine.meter, pulse, settings.model_names[0])
    has_several_tenants = len(set(settings.api_keys)) > 1

    @app.get("/health")
    async def health() -> Response:
        engine.check()
        return json_response({"status": "ok"})

    @app.get("/health_generate")
    async def health_generate(request: Request) -> Response:
        """Waits for the engine to end a step: one of other requests' if there are any, so that it never queues."""
        engine.check()
        if engine.meter.open_answers:
            await engine.between_steps(lambda: None)
        else:
            probe = pipeline.prepare([0], SamplingParams(max_tokens=1))
            with engine.running([probe], time.monotonic(), request.scope["tenant"]) as mailbox:
                async for _ in mailbox:
                    pass
        return await health()

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        text = await asyncio.to_thread(generate_latest, registry)  # not on Starlette's pool, which requests may fill
        return Response(text, media_type="text/plain; version=0.0.4")

    @app.get("/flush_cache")
    @app.post("/flush_cache")
    @app.post("/reset_prefix_cache")
    async def flush_cache(request: Request) -> Response:
        """Forgets the cached prefixes of the caller's API key."""
        if has_several_tenants:
            request.scope["tenant"].forget_prefixes()
        else:
            await engine.between_steps(pipeline.client.flush_cache)
        return json_response({"success": True})

    @app.post("/abort_request")
    async def abort_request(body: AbortBody, request: Request) -> Response:
        engine.abort(request.scope["tenant"], None if body.abort_all else body.rid)
        return json_response({"success": True})


def _add_descriptions(app: FastAPI, pipeline: FrontEnd, model_names: tuple[str, ...]) -> None:
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "longstride",
        "max_model_len": pipeline.info.max_model_len,
    }
    cards = {name: {"id": name} | card for name in model_names}
    path = pipeline.source.name
    names = {
        "model_path": path,
        "tokenizer_path": os.fspath(pipeline.options.tokenizer_path or path),
        "served_model_name": model_names[0],
    }

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(cards.values())})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in cards:
            raise HTTPException(404, f"this server has only {', '.join(cards)}")
        return json_response(cards[name])

    @app.get("/model_info")
    @app.get("/get_model_info")
    async def model_info() -> Response:
        return json_response(names | {"is_generation": True, "has_image_understanding": False})

    @app.get("/server_info")
    @app.get("/get_server_info")
    async def server_info() -> Response:
        return json_response(_settings(pipeline) | names | {"version": app.version})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": app.version})


def _settings(pipeline: FrontEnd) -> Json:
    """SGLang's form, and the two counts from which a client can work out the accept length of its own run."""
    info, stats, state = pipeline.info, pipeline.client.stats(), dict[str, float]()
    if info.speculative_algorithm:
        rounds, tokens = stats.num_spec_rounds, stats.num_spec_tokens
        state = {"spec_rounds": rounds, "spec_tokens": tokens}
        if rounds:
            state["avg_spec_accept_length"] = tokens / rounds
    options = {name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in asdict(pipeline.options).items()}
    return options | {
        "max_total_num_tokens": info.kv_cache_tokens,
        "max_running_requests": info.max_running_requests,
        "chunked_prefill_size": info.max_batch_tokens,
        "context_length": info.max_model_len,
        "speculative_algorithm": info.speculative_algorithm,
        "internal_states": [state],
    }
