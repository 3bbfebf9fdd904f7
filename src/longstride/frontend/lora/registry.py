"""The adapters that requests can name."""

import threading
import weakref
from typing import NamedTuple

from longstride.checkpoint.peft import PeftConfig
from longstride.engine.protocol import LoraAdapter, LoraInfo
from longstride.errors import ModelNotFoundError, RequestError
from longstride.frontend.lora.reader import read_adapter

_NO_ADAPTERS = "this engine takes no LoRA adapters; start it with --enable-lora"


class NamedAdapter(NamedTuple):
    name: str
    path: str
    adapter: LoraAdapter


class AdapterRegistry:
    """Holds adapters in host memory. Any thread may use it.

    A request holds its own adapter, so unloading or replacing a name changes no request that has begun.
    """

    def __init__(self, info: LoraInfo | None) -> None:
        self._info = info
        self._by_name: dict[str, NamedAdapter] = {}
        self._by_digest: weakref.WeakValueDictionary[bytes, LoraAdapter] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def read(self, config: PeftConfig) -> LoraAdapter:
        """Reads an adapter without naming it. Equal adapters share their memory."""
        if self._info is None:
            raise RequestError(_NO_ADAPTERS)
        adapter = read_adapter(config, self._info)
        with self._lock:
            return self._by_digest.setdefault(adapter.digest, adapter)

    def load(self, name: str, config: PeftConfig, *, may_replace: bool = False) -> None:
        """Reads an adapter and names it. If that fails, the name keeps what it had."""
        adapter = self.read(config)
        with self._lock:
            if name in self._by_name and not may_replace:
                raise RequestError(f"the adapter {name!r} is loaded already; unload it, or set load_inplace")
            self._by_name[name] = NamedAdapter(name, config.source.name, adapter)

    def unload(self, name: str) -> None:
        with self._lock:
            self.require(name)
            del self._by_name[name]

    def find(self, name: str) -> NamedAdapter | None:
        return self._by_name.get(name)

    def require(self, name: str) -> NamedAdapter:
        if self._info is None:
            raise RequestError(_NO_ADAPTERS)
        named = self.find(name)
        if named is None:
            raise ModelNotFoundError("no adapter of that name is loaded; /v1/models lists those that are")
        return named

    def list_all(self) -> list[NamedAdapter]:
        with self._lock:
            return list(self._by_name.values())
