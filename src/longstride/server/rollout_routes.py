"""The routes through which an RL trainer controls the server, under SGLang's paths (for slime) and prime-rl's."""

import logging
from collections.abc import Awaitable, Iterator
from pathlib import Path
from typing import Annotated, Literal

from fastapi import FastAPI, Query, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from longstride.checkpoint.formats.safetensors.shard_index import read_shard_names
from longstride.checkpoint.sources.local import LocalFolder
from longstride.config.options import EngineOptions
from longstride.engine.protocol import UpdateWeights
from longstride.frontend.engine_control import EngineControl, PauseMode
from longstride.server.common.allowed_folder import ClientPath, confine
from longstride.server.common.encoding import json_response
from longstride.server.common.request_model import JsonList, RequestModel

log = logging.getLogger("longstride")

_MAX_VERSION_CHARACTERS = 256
_WRONG_PATH = "the weights must be in a folder inside --allowed-weights-path, with no link or shard outside it"
_SGLANG_PAUSE_MODES: dict[str, PauseMode] = {"abort": "abort", "retract": "keep", "in_place": "keep"}


class PauseBody(RequestModel):
    """Says what becomes of open requests, in SGLang's words."""

    mode: Literal["abort", "retract", "in_place"] = "abort"


class MemoryBody(RequestModel):
    """Names the parts of the memory to take back. Default: all."""

    tags: JsonList[str] | None = None


class UpdateFromDiskBody(RequestModel):
    """SGLang's form of an update. The folder is absolute, or relative to --allowed-weights-path."""

    model_path: ClientPath
    weight_version: str | None = Field(None, max_length=_MAX_VERSION_CHARACTERS)
    abort_all_requests: bool = False
    load_format: Literal["auto", "safetensors"] | None = None
    flush_cache: bool = True  # the cache is always flushed


class UpdateBody(RequestModel):
    """prime-rl's form of an update."""

    weight_dir: ClientPath


def add_routes(app: FastAPI, control: EngineControl, options: EngineOptions) -> None:
    """Adds only the routes that the options open."""
    if options.serves_trainers:
        _add_pause_routes(app, control)
    if options.allowed_weights_path:
        _add_update_routes(app, control, Path(options.allowed_weights_path).expanduser().resolve())
    if options.enable_sleep_mode:
        _add_sleep_routes(app, control)


async def _respond_after(operation: Awaitable[None], message: str) -> Response:
    await operation
    log.info("%s", message)
    return json_response({"success": True, "status": "ok", "message": message})


def _add_pause_routes(app: FastAPI, control: EngineControl) -> None:
    @app.post("/pause")
    async def pause(mode: PauseMode = "abort") -> Response:
        """Stops generating. New requests wait."""
        return await _respond_after(control.pause(mode), "Paused")

    @app.post("/pause_generation")
    async def pause_generation(body: PauseBody) -> Response:
        """Stops generating. New requests wait."""
        return await pause(_SGLANG_PAUSE_MODES[body.mode])

    @app.post("/resume")
    @app.post("/continue_generation")
    async def resume() -> Response:
        return await _respond_after(control.resume(), "Resumed")

    @app.get("/is_paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": control.is_paused})


def _add_update_routes(app: FastAPI, control: EngineControl, allowed_folder: Path) -> None:
    async def update(path: str, version: str | None, mode: PauseMode) -> Response:
        folder = await run_in_threadpool(confine, path, allowed_folder, _list_checkpoint_files, _WRONG_PATH)
        operation = control.update_weights(UpdateWeights(path=str(folder)), version, mode)
        return await _respond_after(operation, f"Updated the weights from {str(folder)!r}")

    @app.post("/update_weights_from_disk")
    async def update_weights_from_disk(body: UpdateFromDiskBody) -> Response:
        """Replaces the weights once the open requests have ended. If it fails, the old ones go on serving."""
        return await update(body.model_path, body.weight_version, "abort" if body.abort_all_requests else "wait")

    @app.post("/update_weights")
    async def update_weights(body: UpdateBody) -> Response:
        """Replaces the weights once the open requests have ended. If it fails, the old ones go on serving."""
        return await update(body.weight_dir, None, "wait")

    @app.get("/get_weight_version")
    async def get_weight_version() -> Response:
        return json_response({"weight_version": control.weight_version})


def _add_sleep_routes(app: FastAPI, control: EngineControl) -> None:
    @app.post("/sleep")
    @app.post("/release_memory_occupation")
    async def sleep() -> Response:
        """Frees the caches, and moves the weights to host memory, once the open requests have ended."""
        return await _respond_after(control.sleep(), "Went to sleep")

    @app.post("/wake_up")
    async def wake_up(tags: Annotated[list[str] | None, Query()] = None) -> Response:
        return await _respond_after(control.wake_up(tags), "Woke up")

    @app.post("/resume_memory_occupation")
    async def resume_memory_occupation(body: MemoryBody) -> Response:
        return await wake_up(body.tags)

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": control.is_sleeping})


def _list_checkpoint_files(folder: Path) -> Iterator[Path]:
    """An index may give any path as a shard's name. A shard that is missing is left to the update, which names it."""
    yield from folder.iterdir()
    yield from folder.glob("*/*.gguf")
    for name in read_shard_names(LocalFolder(str(folder))):
        shard = folder / name
        if shard.parent != folder:
            yield shard
