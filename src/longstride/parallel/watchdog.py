"""Notices a rank that has died or hangs. The driver watches every TP worker, and each worker watches the driver.

Each rank sends heartbeats that say how far it has come. A rank has died if its socket closes, and is unresponsive if
its heartbeats stop. If the heartbeats go on but nothing advances during a step, the rank that is behind is stuck.
"""

import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from longstride.parallel.links import Link

HEARTBEATS_PER_TIMEOUT = 10
IMPORT_SECONDS = 60  # extra time before the first heartbeat, in which a new process imports torch
_EXIT_WAIT_SECONDS = 2


class Progress(NamedTuple):
    """How far a rank has come. The rank with the lowest value is the furthest behind."""

    num_commands: int
    num_collectives: int


class Failure(NamedTuple):
    message: str
    is_peer_lost: bool = False  # whether the other end is dead or silent, and so cannot report the failure itself


class AwakeClock:
    """Counts the seconds in which this process was running, for a caller that reads it at least once an interval.

    A longer gap was a pause, as by SIGSTOP or a frozen container, for which no other rank is to blame.
    """

    def __init__(self, interval_seconds: float) -> None:
        self._max_gap = 2 * interval_seconds
        self._last_reading = time.monotonic()
        self._seconds = 0.0

    def now(self) -> float:
        reading = time.monotonic()
        self._seconds += min(reading - self._last_reading, self._max_gap)
        self._last_reading = reading
        return self._seconds


class Watchdog:
    """Exchanges heartbeats over some links, on a thread of its own.

    That thread calls `on_end` at most once: with what went wrong, or with None if the other end stopped in good order.
    With `allows_silence`, it waits for as long as the other end is alive.
    """

    def __init__(
        self,
        links: list[Link],
        timeout_seconds: float,
        get_progress: Callable[[], Progress],
        on_end: Callable[[Failure | None], None],
        *,
        allows_silence: bool = False,
    ) -> None:
        self.expects_progress = False  # set on the driver while it waits for a step
        self._links = links
        self._timeout = timeout_seconds
        self._get_progress = get_progress
        self._on_end = on_end
        self._allows_silence = allows_silence
        self._send_lock = threading.Lock()
        self._is_stopped = False

        # Only the watchdog's thread uses these. All times are read from `_clock`.
        self._interval = timeout_seconds / HEARTBEATS_PER_TIMEOUT
        self._clock = AwakeClock(self._interval)
        self._next_heartbeat_time = 0.0
        self._last_progress_time = 0.0
        self._last_heard_times = {link.peer_rank: float(IMPORT_SECONDS) for link in links}
        self._progress_by_rank: dict[int, Progress] = {}

        self._thread = threading.Thread(target=self._run, name="longstride-watchdog", daemon=True)
        self._thread.start()

    def stop(self, failure_message: str | None) -> None:
        """Tells the other ends why this rank stops, and watches no longer."""
        self._is_stopped = True
        self._send({"end": failure_message})

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _send(self, message: dict[str, object]) -> None:
        with self._send_lock:
            for link in self._links:
                with suppress(OSError):
                    link.heartbeats.send_json(message)

    def _run(self) -> None:
        with selectors.DefaultSelector() as selector:
            for link in self._links:
                selector.register(link.heartbeats, selectors.EVENT_READ, data=link)
            failure = self._watch(selector)
        if not self._is_stopped:
            self._on_end(failure)

    def _watch(self, selector: selectors.BaseSelector) -> Failure | None:
        """Returns once the ranks must stop."""
        while not self._is_stopped:
            wait_seconds = max(0, self._next_heartbeat_time - self._clock.now())
            for key, _ in selector.select(wait_seconds):
                link: Link = key.data
                try:
                    message = link.heartbeats.receive_json()
                except (EOFError, OSError):
                    return Failure(f"rank {link.peer_rank} {_describe_exit(link.process)}", is_peer_lost=True)
                if "end" in message:
                    return Failure(message["end"]) if message["end"] else None

                self._last_heard_times[link.peer_rank] = self._clock.now()
                self._record_progress(link.peer_rank, Progress(*message["progress"]))

            now = self._clock.now()
            if now >= self._next_heartbeat_time:
                self._send_heartbeat(now)
            if not self.expects_progress:
                self._last_progress_time = now

            failure = self._find_silent_rank(now) or self._find_stuck_rank(now)
            if failure:
                return failure
        return None

    def _send_heartbeat(self, now: float) -> None:
        progress = self._get_progress()
        self._send({"progress": progress})
        self._next_heartbeat_time = now + self._interval
        self._record_progress(0, progress)  # only the driver ever expects progress, so only its record is read

    def _record_progress(self, rank: int, progress: Progress) -> None:
        if progress != self._progress_by_rank.get(rank):
            self._progress_by_rank[rank] = progress
            self._last_progress_time = self._clock.now()

    def _find_silent_rank(self, now: float) -> Failure | None:
        if self._allows_silence:
            return None
        for rank, last_heard_time in self._last_heard_times.items():
            if now - last_heard_time > self._timeout:
                return Failure(f"rank {rank} has not answered for {self._timeout} s", is_peer_lost=True)
        return None

    def _find_stuck_rank(self, now: float) -> Failure | None:
        if now - self._last_progress_time <= self._timeout:
            return None
        progress = self._progress_by_rank
        slowest_rank = min(progress, key=progress.__getitem__)
        is_behind = progress[slowest_rank] < max(progress.values())
        culprit = f"rank {slowest_rank}" if is_behind else "a step"
        return Failure(f"{culprit} has made no progress for {self._timeout} s")


def _describe_exit(process: subprocess.Popen[bytes] | None) -> str:
    """Says how the process at the other end of a closed link has ended, if this rank started it."""
    if process is not None:
        with suppress(subprocess.TimeoutExpired, ValueError):  # a real-time signal has no name
            status = process.wait(_EXIT_WAIT_SECONDS)
            if status < 0:
                return f"was ended by {signal.Signals(-status).name}"
            if status > 0:
                return f"exited with status {status}"
    return "has died or lost its connection"
