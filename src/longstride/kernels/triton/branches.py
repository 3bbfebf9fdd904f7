"""Records branches of a step on side streams, which makes them parallel paths of its CUDA graph.

PyTorch's allocator knows only the order within a stream, and two rules make that enough. A branch holds its function,
and so its inputs, until it has been joined and dropped. And a side stream reuses memory only in a later branch, which
begins after all that the step has launched and joined by then.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import torch

from longstride.kernels.ops.branch import Branch, Result
from longstride.platform.gpus import GpuPlatform

MAX_FORKED_TOKENS = 64  # the kernels of a larger tier fill the GPU on their own
_NUM_SIDE_STREAMS = 4


class SideStreams:
    """Gives branches the streams in turn. More branches than streams may be open, and some then run in order."""

    def __init__(self, platform: GpuPlatform, device: torch.device) -> None:
        self._api = platform.api
        self._streams = cycle([platform.api.Stream(device) for _ in range(_NUM_SIDE_STREAMS)])
        self._ends: set[Any] = set()  # an event for each branch of the graph that is being recorded

    def fork(self, run: Callable[[], Result]) -> Branch[Result]:
        stream = next(self._streams)
        stream.wait_stream(self._api.current_stream())
        end = self._api.Event()
        try:
            with self._api.stream(stream):
                result = run()
        finally:
            end.record(stream)
            self._ends.add(end)
        return _StreamBranch(result, run, partial(self._wait_for, end))

    def join_all(self) -> None:
        """Lets a graph end, as it must before a host call, while branches are open. Joining them then does nothing."""
        while self._ends:
            self._ends.pop().wait()

    def _wait_for(self, end: Any) -> None:
        if end in self._ends:
            end.wait()


class _StreamBranch(Branch[Result]):
    def __init__(self, result: Result, run: Callable[[], Result], wait: Callable[[], None]) -> None:
        super().__init__(result)
        self._run = run
        self._wait = wait

    def join(self) -> Result:
        self._wait()
        return super().join()
