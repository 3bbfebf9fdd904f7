"""Sends a LoRA adapter to the engine's process once, and not with each of its requests."""

import weakref
from collections.abc import Iterator

from msgspec import structs

from longstride.engine.protocol import EngineRequest, LoraAdapter
from longstride.engine_process import messages


class AdapterSender:
    """Has the engine's process keep an adapter for as long as this process does."""

    def __init__(self) -> None:
        self._sent: dict[bytes, weakref.ref[LoraAdapter]] = {}  # by digest

    def commands_for(self, request: EngineRequest) -> Iterator[messages.Command]:
        """Yields the commands that add a request. In the last, its adapter is a digest with no modules."""
        freed = [digest for digest, reference in self._sent.items() if reference() is None]
        for digest in freed:
            del self._sent[digest]
            yield messages.DropAdapter(digest)

        adapter = request.lora
        if adapter:
            if adapter.digest not in self._sent:
                self._sent[adapter.digest] = weakref.ref(adapter)
                yield messages.KeepAdapter(adapter)
            request = structs.replace(request, lora=LoraAdapter(digest=adapter.digest, modules={}))
        yield messages.Add(request)


def restore_adapter(request: EngineRequest, kept: dict[bytes, LoraAdapter]) -> EngineRequest:
    """Gives a request from `AdapterSender` its whole adapter again."""
    if request.lora is None:
        return request
    return structs.replace(request, lora=kept[request.lora.digest])
