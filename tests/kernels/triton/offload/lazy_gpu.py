"""A simulated GPU that runs each kernel in the interpreter as late as a real one may: when the host waits for it."""

from collections import deque
from functools import partial
from unittest import mock

import torch

from longstride.kernels.triton.graphs import GraphRecorder
from longstride.kernels.triton.offload import host_callback
from longstride.kernels.triton.offload.host_callback import HostCallbacks, wait_for_host_kernel
from longstride.kernels.triton.offload.host_experts import HostExperts
from longstride.platform.gpus import GPU_PLATFORMS
from tests.backends import new_kernels


class LazyGpu:
    """Its graphs have the signatures of torch's own for that `kind` of GPU, and refuse what a driver would."""

    def __init__(self, monkeypatch, kind):
        self._stream = deque()  # tasks that have been launched and have not run
        self._recorded = None  # the tasks of the open graph
        self._patch_torch(monkeypatch, kind)
        monkeypatch.setattr(host_callback, "_SECONDS_BEFORE_QUERY", 0)

        platform = GPU_PLATFORMS[kind]
        kernels = new_kernels("triton")
        kernels.graphs = GraphRecorder(platform, kernels.device)
        kernels.host_callbacks = HostCallbacks(kernels.gpu, kernels.device, platform, kernels.graphs)
        kernels.host_experts = HostExperts(kernels.gpu, kernels.host_callbacks)
        self._interpret = kernels.gpu.launch
        kernels.gpu.launch = self._launch
        self.kernels = kernels

    def enqueue(self, task):
        """Runs `task` in stream order."""
        tasks = self._stream if self._recorded is None else self._recorded
        tasks.append(task)

    def synchronize(self):
        self._run_until(lambda: False)

    def polled_by(self, cpu_kernels):
        """Patches the host's recorded work: while that polls the flag, the GPU runs until it sets it and no further."""
        capture = cpu_kernels.capture
        flag = self.kernels.host_callbacks.flag

        def capture_polling(step):
            replay = capture(step)

            def poll():
                self._run_until(flag.item)
                replay()

            return poll

        return mock.patch.object(cpu_kernels, "capture", capture_polling)

    def _patch_torch(self, monkeypatch, kind):
        api = getattr(torch, kind)
        graph_name = f"{kind.upper()}Graph"
        monkeypatch.setattr(api, graph_name, partial(self._new_graph, getattr(api, graph_name)))
        for name in ("Stream", "stream", "current_stream", "empty_cache"):
            monkeypatch.setattr(api, name, mock.MagicMock())
        monkeypatch.setattr(api, "synchronize", lambda device: self.synchronize())
        api.current_stream().synchronize.side_effect = self.synchronize
        api.current_stream().query.side_effect = self._query

        zeros = torch.zeros

        def unpinned_zeros(*shape, pin_memory=False, **options):
            assert not pin_memory or self._recorded is None, "pinned memory was allocated while recording"
            return zeros(*shape, **options)

        monkeypatch.setattr(torch, "zeros", unpinned_zeros)

    def _run_until(self, should_stop):
        assert self._recorded is None, "the host waited while recording"
        while self._stream and not should_stop():
            assert not self._is_waiting_for_host(), "the host waited for a GPU that waits for the host"
            task = self._stream.popleft()
            task()

    def _is_waiting_for_host(self):
        task = self._stream[0]
        is_wait_kernel = isinstance(task, partial) and task.args[0] is wait_for_host_kernel
        return is_wait_kernel and task.keywords["signal_ptr"].item() > 0

    def _query(self):
        """Runs as far as it can, so that it would overtake the host if nothing held it back."""
        self._run_until(self._is_waiting_for_host)
        return not self._stream

    def _launch(self, *args, **kwargs):
        if not self.kernels.gpu.is_compile_only:
            self.enqueue(partial(self._interpret, *args, **kwargs))

    def _new_graph(self, graph_class):
        tasks = []

        def capture_begin(*args, **kwargs):
            assert self._recorded is None
            self._recorded = tasks

        def capture_end():
            self._recorded = None
            assert tasks, "a graph is empty"

        graph = mock.create_autospec(graph_class, instance=True)
        graph.capture_begin.side_effect = capture_begin
        graph.capture_end.side_effect = capture_end
        graph.replay.side_effect = lambda: self._stream.extend(tasks)
        return graph
