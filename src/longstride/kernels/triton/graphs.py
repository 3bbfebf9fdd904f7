"""Records steps as CUDA graphs (`torch.cuda.CUDAGraph`) or XPU graphs. `ModelRunner` captures one for each tier.

A step that needs the host in its middle replays as a sequence of graphs and Python calls, much like vLLM's piecewise
CUDA graphs.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from longstride.kernels.triton.branches import SideStreams
from longstride.platform.gpus import GpuPlatform

Action = Callable[[], None]


@dataclass
class _OpenGraph:
    """The graph that is being recorded."""

    graph: Any
    host_calls: list[Action] = field(default_factory=list)  # what a replay calls once it has launched the graph


class GraphRecorder:
    """Records graphs that all take their scratch memory from one pool.

    A step's graphs replay in the order in which they were recorded, so one may hand scratch memory on to the next.
    """

    def __init__(self, platform: GpuPlatform, device: torch.device) -> None:
        self.platform = platform
        self._device = device
        self._stream = platform.api.Stream(device)
        self.side_streams = SideStreams(platform, device)
        self._living_graphs: WeakSet[Any] = WeakSet()
        self._open: _OpenGraph | None = None
        self._actions: list[Action] = []  # the replay of the step that is being recorded, so far

    @property
    def is_recording(self) -> bool:
        return self._open is not None

    def record(self, step: Action) -> Action:
        """Records what `step` launches, and returns a function that replays it."""
        api = self.platform.api
        api.synchronize(self._device)
        api.empty_cache()

        actions = self._actions
        try:
            with _gc_disabled(), api.stream(self._stream):
                try:
                    self._begin_graph()
                    step()
                finally:
                    self._end_graph()
        finally:
            self._actions = []
        return actions[0] if len(actions) == 1 else partial(_run_in_order, actions)

    def add_host_call(self, function: Action, *, split_graph: bool) -> None:
        """Makes each replay call `function` once the kernels recorded so far have been launched.

        With `split_graph`, later kernels go into a new graph, which is launched after the call. Without it they stay
        in the open graph, and so are launched before the call too.
        """
        assert self._open is not None
        self._open.host_calls.append(function)
        if split_graph:
            self._end_graph()
            self._begin_graph()

    def _begin_graph(self) -> None:
        sibling = next(iter(self._living_graphs), None)  # a pool dies with its last graph
        pool = sibling.pool() if sibling else None
        self._open = _OpenGraph(self.platform.begin_graph(pool))

    def _end_graph(self) -> None:
        ended = self._open
        self._open = None
        if ended is None:  # beginning or ending a graph has failed
            return
        self.side_streams.join_all()
        ended.graph.capture_end()
        self._living_graphs.add(ended.graph)
        self._actions.append(ended.graph.replay)
        self._actions.extend(ended.host_calls)


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Holds the garbage collector off. It could destroy an earlier engine's graph, which spoils a recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _run_in_order(actions: list[Action]) -> None:
    for action in actions:
        action()
