"""A card made of the interpreter, which runs each kernel as late as a real one may: only when the host waits for it."""

from collections import deque
from functools import partial
from unittest import mock

import torch

from longstride.kernels.triton.graphs import Graphs
from longstride.kernels.triton.offload.host_callback import Crossings, _wait
from longstride.kernels.triton.offload.host_experts import HostExperts
from longstride.platform.gpus import GPUS
from tests.backends import new_kernels


class LateCard:
    """Its graphs have the signatures of torch's own for that `kind`, and refuse what a driver would."""

    def __init__(self, monkeypatch, kind, dtype=torch.float32):
        self.queue, self.recording, self.graphs = deque(), None, 0
        api, zeros = getattr(torch, kind), torch.zeros
        graph_type = getattr(api, f"{kind.upper()}Graph")
        monkeypatch.setattr(api, f"{kind.upper()}Graph", partial(self._graph, graph_type))
        for name in ("Stream", "stream", "current_stream", "empty_cache"):
            monkeypatch.setattr(api, name, mock.MagicMock())
        monkeypatch.setattr(api, "synchronize", lambda _: self.finish())
        api.current_stream().synchronize.side_effect = self.finish
        api.current_stream().query.side_effect = self._query

        def pinned(*shape, pin_memory=False, **options):
            assert not (pin_memory and self.recording is not None), "pinned memory was taken while recording"
            return zeros(*shape, **options)

        monkeypatch.setattr(torch, "zeros", pinned)
        monkeypatch.setattr("longstride.kernels.triton.offload.host_callback._PATIENCE", 0)
        self.kernels = kernels = new_kernels("triton", dtype)
        self._run, kernels.gpu.launch = kernels.gpu.launch, self._launch
        kernels._graphs = Graphs(GPUS[kind], kernels.device)
        kernels._crossings = Crossings(kernels.gpu, kernels.device, GPUS[kind], kernels._graphs)
        kernels._host_experts = HostExperts(kernels.gpu, kernels._crossings)

    def finish(self, until=lambda: False):
        assert self.recording is None, "the host waited while recording"
        while self.queue and not until():
            assert not self._stuck(), "the host waited for a card that waits for the host"
            self.queue.popleft()()

    def _stuck(self):
        task = self.queue[0]
        return isinstance(task, partial) and task.args[0] is _wait and task.args[2].item() > 0

    def _query(self):
        """Here it runs as far as it can, and would overtake the host if nothing held it back."""
        self.finish(until=self._stuck)
        return not self.queue

    def watched_by(self, host):
        """While the host watches a flag, the card runs until it sets that and no further."""
        capture, flag = host.capture, self.kernels._crossings.flag

        def watching(step):
            run = capture(step)
            return lambda: (self.finish(until=flag.item), run())

        return mock.patch.object(host, "capture", watching)

    def later(self, task):
        (self.queue if self.recording is None else self.recording).append(task)

    def _launch(self, *arguments, **options):
        if not self.kernels.gpu._compiling:
            self.later(partial(self._run, *arguments, **options))

    def _graph(self, spec):
        graph, tasks = mock.create_autospec(spec, instance=True), []

        def begin(*_, **__):
            assert self.recording is None
            self.recording, self.graphs = tasks, self.graphs + 1

        def end():
            self.recording = None
            assert tasks, "a graph is empty"

        graph.capture_begin.side_effect, graph.capture_end.side_effect = begin, end
        graph.replay.side_effect = lambda: self.queue.extend(tasks)
        return graph
