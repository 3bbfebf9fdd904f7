"""The client of an engine in its own process."""

import logging
import pickle
import signal
import threading
from collections.abc import Callable, Set

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.protocol import Control, EngineInfo, EngineOutput, EngineRequest, Stats
from longstride.engine_process import messages
from longstride.engine_process.adapter_transfer import AdapterSender
from longstride.engine_process.channel import Channel, ChannelClosedError
from longstride.engine_process.image_transfer import ImageSender, strip_pixels
from longstride.engine_process.process import EngineProcess
from longstride.errors import LongstrideError

log = logging.getLogger("longstride")

OUTPUT_WAIT_SECONDS = 0.1
_EXIT_STATUS_WAIT_SECONDS = 5  # a process's socket closes before its GPU memory is freed and it has a status
_CLOSE_WAIT_SECONDS = 30  # for the engine to end its step, save its step costs and stop its TP workers


class EngineProcessClient:
    """Implements `EngineClient`. The engine steps by itself, and no method but `outputs` and `close` waits for it.

    An event loop watches `fileno` and calls `poll_outputs`.
    """

    def __init__(
        self, process: EngineProcess, source: ModelSource, options: EngineOptions, *, wait: bool = True
    ) -> None:
        """Has the engine load the model. Without `wait`, the caller's next call is `wait_until_ready`."""
        self.process = process
        self.last_answered_ping = 0

        self._channel: Channel[messages.Event] = Channel(process.socket, messages.Event)
        self._adapter_sender = AdapterSender()
        self._image_sender = ImageSender(options.image_cache_bytes)
        self._open_ids: set[int] = set()
        self._unread_outputs: list[EngineOutput] = []
        self._num_pings = 0
        self._error: Exception | None = None
        self._is_closed = False

        arguments = messages.StartArguments(source.name, options, source.commits, log.getEffectiveLevel())
        self._channel.send(messages.Start(pickle.dumps(arguments)))
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        """Waits until the engine has loaded the model. If it cannot, this raises the engine's own exception."""
        try:
            ready = self._receive_ready()
        except BaseException:
            self.kill()
            raise
        self._info = ready.info
        self._stats = ready.stats

    @property
    def info(self) -> EngineInfo:
        return self._info

    @property
    def busy(self) -> bool:
        return bool(self._open_ids)

    @property
    def open_ids(self) -> Set[int]:
        """The requests that are not aborted, and whose last output has not been returned."""
        return self._open_ids

    def fileno(self) -> int:
        """Returns a descriptor that is readable when `poll_outputs` has something to return or to raise."""
        return self._channel.fileno()

    def add(self, request: EngineRequest) -> None:
        commands = [
            *self._image_sender.keep(request),
            *self._adapter_sender.commands_for(strip_pixels(request)),
            *self._image_sender.evict(),
        ]
        for command in commands:
            self._channel.send(command)
        self._open_ids.add(request.request_id)

    def abort(self, request_id: int) -> None:
        if request_id in self._open_ids:
            self._open_ids.remove(request_id)
            self._channel.send(messages.Abort(request_id))

    def abort_all(self) -> None:
        if self._open_ids:
            self._open_ids.clear()
            self._channel.send(messages.AbortAll())

    def flush_cache(self) -> None:
        self._channel.send(messages.FlushCache())

    def control(self, command: Control) -> None:
        self._channel.send(messages.RunControl(command))

    def ping(self) -> int:
        """Returns a number that `last_answered_ping` reaches once the engine has run all the commands so far."""
        self._num_pings += 1
        self._channel.send(messages.Ping(self._num_pings))
        return self._num_pings

    def outputs(self) -> list[EngineOutput]:
        return self.poll_outputs(OUTPUT_WAIT_SECONDS)

    def poll_outputs(self, timeout: float = 0) -> list[EngineOutput]:
        """Returns the outputs of all the steps since the last call. A failure is raised after the last of them."""
        self._receive_events(timeout)
        outputs = self._unread_outputs
        self._unread_outputs = []
        if self._error and not outputs:
            raise self._error

        for output in outputs:
            if output.finish_reason:
                self._open_ids.discard(output.request_id)
        return outputs

    def run_idle_step(self) -> bool:
        """Returns False, since the engine takes its idle steps by itself."""
        return False

    def stats(self) -> Stats:
        """Returns the stats that came with the latest outputs."""
        return self._stats

    def check_health(self) -> None:
        self._receive_events(timeout=0)
        if self._error:
            raise self._error

    def on_failure(self, callback: Callable[[], object]) -> None:
        def call_after_exit() -> None:
            self.process.wait()
            if not self._is_closed:
                callback()

        threading.Thread(target=call_after_exit, name="longstride-engine-watcher", daemon=True).start()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        try:
            self._channel.send(messages.Close())
            self.process.wait(_CLOSE_WAIT_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        """Leaves the channel open until the process is gone, or the engine would report that its front end died."""
        self.process.kill()
        self._channel.close()

    def _receive_ready(self) -> messages.Ready:
        try:
            event = self._channel.receive(timeout=None)
        except ChannelClosedError:
            raise LongstrideError(f"{self._describe_exit()} while it loaded the model") from None
        if isinstance(event, messages.Failed):
            raise event.to_exception()
        assert isinstance(event, messages.Ready)
        return event

    def _receive_events(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for a first event, and takes all the others that have come."""
        while self._error is None:
            try:
                event = self._channel.receive(timeout)
            except ChannelClosedError:
                self._error = LongstrideError(self._describe_exit())
                return
            if event is None:
                return

            timeout = 0
            if isinstance(event, messages.Report):
                self._unread_outputs += event.outputs
                self._stats = event.stats
                self.last_answered_ping = event.last_ping
            else:
                assert isinstance(event, messages.Failed)
                self._error = event.to_exception()

    def _describe_exit(self) -> str:
        status = self.process.wait(_EXIT_STATUS_WAIT_SECONDS)
        if status is None:
            return "the engine's process closed its connection"
        if status < 0:
            return f"the engine's process was ended by {signal.Signals(-status).name}"
        return f"the engine's process exited with status {status}"
