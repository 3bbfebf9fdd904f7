"""The routes that load and unload LoRA adapters while the server runs, under vLLM's paths and SGLang's."""

import logging
from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field
from starlette.exceptions import HTTPException

from longstride.checkpoint.peft import CONFIG_FILE, WEIGHTS_FILE, PeftConfig
from longstride.checkpoint.sources.local import LocalFolder
from longstride.errors import LongstrideError, RequestError
from longstride.server.common.allowed_folder import ClientPath, confine
from longstride.server.common.encoding import json_response
from longstride.server.common.request_model import RequestModel
from longstride.server.common.served_model import ServedModel

log = logging.getLogger("longstride")

_MAX_NAME_CHARACTERS = 256
_WRONG_PATH = f"lora_path must be a folder inside --allowed-lora-path, with {CONFIG_FILE} and {WEIGHTS_FILE}"


class UnloadAdapterBody(RequestModel):
    """Names an adapter."""

    lora_name: str = Field(min_length=1, max_length=_MAX_NAME_CHARACTERS)


class LoadAdapterBody(UnloadAdapterBody):
    """Gives a name to the adapter in a folder, which is absolute or relative to --allowed-lora-path."""

    lora_path: ClientPath
    load_inplace: bool | None = None  # whether it may replace an adapter of that name


def add_routes(app: FastAPI, model: ServedModel, allowed_path: str | None) -> None:
    """The routes are plain functions, so files are read and hashed off the event loop."""
    adapters = model.adapters

    def require_allowed_folder() -> Path:
        if not allowed_path:
            raise HTTPException(403, "this server's adapters are fixed; start it with --allowed-lora-path")
        return Path(allowed_path).expanduser().resolve()

    def load(body: LoadAdapterBody, *, may_replace: bool) -> None:
        folder = confine(body.lora_path, require_allowed_folder(), _list_adapter_files, _WRONG_PATH)
        if body.lora_name in model.base_names:
            raise RequestError("lora_name is a name of the base model; choose another")
        try:
            adapters.load(body.lora_name, PeftConfig(LocalFolder(str(folder))), may_replace=may_replace)
        except LongstrideError as error:
            raise RequestError(str(error)) from None
        log.info("Loaded the adapter %r from %r", body.lora_name, str(folder))

    def unload(body: UnloadAdapterBody) -> None:
        require_allowed_folder()
        adapters.unload(body.lora_name)
        log.info("Unloaded the adapter %r", body.lora_name)

    def sglang_response() -> Response:
        paths = {named.name: named.path for named in adapters.list_all()}
        return json_response({"success": True, "error_message": "", "loaded_adapters": paths})

    @app.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
    def load_as_vllm(body: LoadAdapterBody) -> Response:
        """Loads an adapter. It replaces one of the same name only with `load_inplace`."""
        load(body, may_replace=bool(body.load_inplace))
        return PlainTextResponse(f"Success: loaded the adapter {body.lora_name!r}")

    @app.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
    def unload_as_vllm(body: UnloadAdapterBody) -> Response:
        """Unloads an adapter. Its open requests go on."""
        unload(body)
        return PlainTextResponse(f"Success: unloaded the adapter {body.lora_name!r}")

    @app.post("/load_lora_adapter")
    def load_as_sglang(body: LoadAdapterBody) -> Response:
        """Loads an adapter. It replaces one of the same name, as RL trainers expect, unless `load_inplace` is false."""
        load(body, may_replace=body.load_inplace is not False)
        return sglang_response()

    @app.post("/unload_lora_adapter")
    def unload_as_sglang(body: UnloadAdapterBody) -> Response:
        """Unloads an adapter. Its open requests go on."""
        unload(body)
        return sglang_response()


def _list_adapter_files(folder: Path) -> list[Path]:
    return [folder / CONFIG_FILE, folder / WEIGHTS_FILE]
