"""Records steps as graphs. One that needs the host also has calls of Python, which may cut it into several."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from longstride.platform.gpus import GpuPlatform


class Graphs:
    """All take their scratch from one pool. A step's graphs run in the order of recording, so they may hand it on."""

    def __init__(self, gpus: GpuPlatform, device: torch.device) -> None:
        self._gpus, self._device = gpus, device
        self._stream = gpus.api.Stream(device)
        self._alive: WeakSet[Any] = WeakSet()
        self._open: Any = None
        self._parts: list[Callable[[], None]] = []
        self._calls: list[Callable[[], None]] = []  # those that follow the open graph's launch

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        self._gpus.api.synchronize(self._device)
        self._gpus.api.empty_cache()
        with _uncollected(), self._gpus.api.stream(self._stream):
            try:
                self._begin()
                step()
            finally:
                parts, self._parts = self._parts, []
                self._end(parts)
        return parts[0] if len(parts) == 1 else partial(_in_turn, parts)

    @property
    def recording(self) -> bool:
        return self._open is not None

    def call(self, function: Callable[[], None], *, cut: bool) -> None:
        """Has each replay call it once the work so far is launched. Unless it may `cut`, so is the work after it."""
        self._calls.append(function)
        if cut:
            self._end(self._parts)
            self._begin()

    def _begin(self) -> None:
        sibling = next(iter(self._alive), None)  # a pool dies with its last graph
        self._open = self._gpus.begin_graph(sibling.pool() if sibling else None)

    def _end(self, parts: list[Callable[[], None]]) -> None:
        graph, calls, self._open, self._calls = self._open, self._calls, None, []
        if graph is not None:
            graph.capture_end()
            self._alive.add(graph)
            parts += [graph.replay, *calls]


@contextmanager
def _uncollected() -> Iterator[None]:
    """An earlier engine's graphs may be garbage by now, and destroying a graph spoils the one being recorded."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _in_turn(parts: list[Callable[[], None]]) -> None:
    for part in parts:
        part()
