"""Notices a rank that has died or hangs. Rank 0 watches all the others, and each of those watches rank 0."""

import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from longstride.parallel.links import Link

PULSES = 10  # in one timeout
IMPORT_SECONDS = 60  # more, before the first
Progress = list[int]


class AwakeClock:
    """Counts the seconds in which this process ran, for a reader that looks at least once an `interval`.

    A longer gap was a pause, as by SIGSTOP or a frozen container, for which no other rank is to blame.
    """

    def __init__(self, interval: float) -> None:
        self._longest_gap = 2 * interval
        self._last = time.monotonic()
        self._seconds = 0.0

    def now(self) -> float:
        current = time.monotonic()
        self._seconds += min(current - self._last, self._longest_gap)
        self._last = current
        return self._seconds


class Watchdog:
    """Calls `on_end` once, on a thread of its own: with what went wrong, or with None if rank 0 said to stop.

    One that `allows_silence` waits for as long as the other end lives.
    """

    def __init__(
        self,
        links: list[Link],
        timeout: int,
        progress: Callable[[], Progress],
        on_end: Callable[[str | None], None],
        allows_silence: bool = False,
    ) -> None:
        self._allows_silence = allows_silence
        self.stepping = False  # whether rank 0 waits for a step, so that some rank must be making progress
        self._links, self._timeout, self._progress, self._on_end = links, timeout, progress, on_end
        self._sending = threading.Lock()
        self._stopped = False
        self._thread = threading.Thread(target=self._watch, name="longstride-watchdog", daemon=True)
        self._thread.start()

    def stop(self, failure: str | None) -> None:
        """Tells the other ends why this one ends, and watches no more."""
        self._stopped = True
        self._tell({"end": failure})

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _tell(self, message: object) -> None:
        with self._sending:
            for link in self._links:
                with suppress(OSError):
                    link.pulse.tell(message)

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector:
            for link in self._links:
                selector.register(link.pulse, selectors.EVENT_READ, link)
            failure = self._wait_for_end(selector)
        if not self._stopped:
            self._on_end(failure)

    def _wait_for_end(self, selector: selectors.BaseSelector) -> str | None:
        clock = AwakeClock(self._timeout / PULSES)
        moved = due = clock.now()
        heard = {link.rank: moved + IMPORT_SECONDS for link in self._links}
        reached: dict[int, Progress] = {}
        while not self._stopped:
            before = dict(reached)
            for key, _ in selector.select(max(0, due - clock.now())):
                link = key.data
                try:
                    message = link.pulse.hear()
                except (EOFError, OSError):
                    return f"rank {link.rank} {_fate(link.process)}"
                if isinstance(message, dict):
                    return message["end"]  # type: ignore[no-any-return]
                heard[link.rank], reached[link.rank] = clock.now(), message
            if (now := clock.now()) >= due:
                self._tell(own := self._progress())
                due, reached[0] = now + self._timeout / PULSES, own
            if reached != before or not self.stepping:
                moved = now
            for rank, last in heard.items():
                if now - last > self._timeout and not self._allows_silence:
                    return f"rank {rank} has not answered for {self._timeout} s"
            if now - moved > self._timeout:
                last_rank = min(reached, key=reached.__getitem__)
                behind = reached[last_rank] < max(reached.values())
                return f"{f'rank {last_rank}' if behind else 'a step'} has made no progress for {self._timeout} s"
        return None


def _fate(process: subprocess.Popen[bytes] | None) -> str:
    with suppress(subprocess.TimeoutExpired, ValueError):
        if process and (status := process.wait(2)):
            return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    return "has died or lost its connection"
