"""The loop of the engine's process: run the commands that have come, take a step, report it."""

import time

from longstride.engine.protocol import EngineClient, EngineOutput, LoraAdapter
from longstride.engine_process import messages
from longstride.engine_process.adapter_transfer import restore_adapter
from longstride.engine_process.channel import Channel
from longstride.engine_process.image_transfer import restore_pixels

# Commands get this long between two steps, and the rest wait for the next gap. A GPU runs the next step meanwhile.
COMMAND_SECONDS = 0.002
# A socket holds about 200 KB. If a step followed each such piece, a screenshot would take thirty steps to come.
LARGE_COMMAND_SECONDS = 0.005
# Steps pause while this much waits for the front end. That is minutes of outputs, so only a stopped one gets there.
MAX_UNSENT_BYTES = 64 * 2**20
# Idle prefill begins after this long without work, so that it does not delay a request that follows at once.
IDLE_DELAY_SECONDS = 0.05

_HEALTH_CHECK_SECONDS = 0.25  # how soon an idle engine notices that it has lost a rank


class BusyLoop:
    """Drives an engine in this process for the front end at the other end of a channel."""

    def __init__(self, engine: EngineClient, channel: Channel[messages.Command]) -> None:
        self._engine = engine
        self._channel = channel
        self._adapters: dict[bytes, LoraAdapter] = {}  # by digest
        self._pixels: dict[messages.PixelsKey, bytes] = {}
        self._last_ping = 0
        self._has_unreported_commands = False
        self._is_closed = False

    def run(self) -> None:
        """Returns after `Close`. Raises `ChannelClosedError` without a front end, and what the engine raises."""
        wait_seconds = 0.0
        while True:
            self._run_commands(wait_seconds)
            if self._is_closed:
                return
            self._engine.check_health()
            wait_seconds = self._take_turn()

    def _take_turn(self) -> float:
        """Takes a step if one is due. Returns how long to wait for a command before the next turn."""
        engine = self._engine
        if self._channel.num_unsent_bytes > MAX_UNSENT_BYTES:
            return IDLE_DELAY_SECONDS

        if engine.busy:
            self._report(engine.outputs())
            return 0 if engine.busy else IDLE_DELAY_SECONDS

        if self._has_unreported_commands:
            self._report([])
            return IDLE_DELAY_SECONDS

        if engine.run_idle_step():
            self._report([])
            return 0
        return _HEALTH_CHECK_SECONDS

    def _run_commands(self, wait_seconds: float) -> None:
        command = self._channel.receive(wait_seconds, finish_seconds=LARGE_COMMAND_SECONDS)
        deadline = time.monotonic() + COMMAND_SECONDS
        while command is not None:
            self._run_command(command)
            self._has_unreported_commands = True
            if self._is_closed or time.monotonic() >= deadline:
                return
            command = self._channel.receive()

    def _run_command(self, command: messages.Command) -> None:
        match command:
            case messages.Add(request):
                request = restore_adapter(request, self._adapters)
                self._engine.add(restore_pixels(request, self._pixels))
            case messages.KeepAdapter(adapter):
                self._adapters[adapter.digest] = adapter
            case messages.DropAdapter(digest):
                del self._adapters[digest]
            case messages.KeepPixels(key, pixels):
                self._pixels[key] = pixels
            case messages.DropPixels(key):
                del self._pixels[key]
            case messages.Abort(request_id):
                self._engine.abort(request_id)
            case messages.AbortAll():
                self._engine.abort_all()
            case messages.FlushCache():
                self._engine.flush_cache()
            case messages.RunControl(control):
                self._engine.control(control)
            case messages.Ping(number):
                self._last_ping = number
            case messages.Close():
                self._is_closed = True

    def _report(self, outputs: list[EngineOutput]) -> None:
        self._channel.send(messages.Report(outputs, self._engine.stats(), self._last_ping))
        self._has_unreported_commands = False
