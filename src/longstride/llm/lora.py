"""How a call to `LLM` names its adapters."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from longstride.checkpoint.peft import CONFIG_FILE, WEIGHTS_FILE, PeftConfig
from longstride.config.lora import DEFAULT_MAX_LORAS
from longstride.config.options import EngineOptions
from longstride.engine.protocol import LoraAdapter
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.lora.registry import AdapterRegistry
from longstride.startup.adapter_files import open_adapter


@dataclass(frozen=True)
class LoRARequest:
    """Names an adapter as in vLLM. Only `lora_path`, a PEFT folder or a hub name, decides which adapter it is.

    With no path, `lora_name` is one of the names in `lora_modules`.
    """

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] = ""


LoraRequests = LoRARequest | Sequence[LoRARequest | None] | None


class _FileVersion(NamedTuple):
    inode: int
    size: int
    changed_ns: int


class AdapterCache:
    """Keeps the latest adapters that were named by path, and reads one again when its files change."""

    def __init__(self, registry: AdapterRegistry, options: EngineOptions) -> None:
        def read(path: str, _versions: tuple[_FileVersion, ...]) -> LoraAdapter:
            return registry.read(open_adapter(path, options))

        self._registry = registry
        self._options = options
        self._read = lru_cache(2 * (options.max_loras or DEFAULT_MAX_LORAS))(read)

    def for_each_prompt(self, requests: LoraRequests, num_prompts: int) -> list[LoraAdapter | None]:
        """Reads the `lora_request` of a call."""
        if not isinstance(requests, Sequence):
            requests = [requests for _ in range(num_prompts)]
        are_requests = all(each is None or isinstance(each, LoRARequest) for each in requests)
        if not are_requests or len(requests) != num_prompts:
            raise RequestError(f"lora_request must be one LoRARequest, or a list of {num_prompts}: one for each prompt")

        adapters = {request: self._find(request) for request in set(requests) if request}
        return [adapters[request] if request else None for request in requests]

    def _find(self, request: LoRARequest) -> LoraAdapter:
        if not request.lora_path:
            named = self._registry.find(request.lora_name)
            if named is None:
                raise RequestError(f"lora_modules has no adapter {request.lora_name!r}; give a lora_path")
            return named.adapter

        path = os.fspath(request.lora_path)
        try:
            return self._read(path, _file_versions(open_adapter(path, self._options)))
        except LongstrideError as error:
            raise RequestError(str(error)) from None


def _file_versions(config: PeftConfig) -> tuple[_FileVersion, ...]:
    stats = [config.source.require(file).stat() for file in (CONFIG_FILE, WEIGHTS_FILE)]
    return tuple(_FileVersion(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)
