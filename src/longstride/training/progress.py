"""The run's clock, and its progress bar."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

log = logging.getLogger("longstride")

LINE_SECONDS = 30


class Clock:
    """The seconds that a run has taken, with those before it was resumed."""

    def __init__(self) -> None:
        self._began, self.earlier = time.monotonic(), 0.0

    def __call__(self) -> float:
        return self.earlier + time.monotonic() - self._began


class Chore:
    """Work that recurs at least `wait` seconds apart, and takes at most a tenth of the time."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.due = self.cost = 0.0

    @contextmanager
    def doing(self, wait: float) -> Iterator[None]:
        began = self._clock()
        yield
        self.cost = self._clock() - began
        self.due = self._clock() + max(wait, 9 * self.cost)


@contextmanager
def bar(title: str, shown: bool) -> Iterator[Callable[[float, str], None]]:
    """Yields what takes the share done and a note. Without a terminal it logs a line now and then, and the last."""
    console = Console(stderr=True)
    columns = (TextColumn(title), BarColumn(20), TaskProgressColumn(), TimeRemainingColumn(), "{task.description}")
    live = shown and console.is_terminal
    logged, line = time.monotonic(), ""

    def show(share: float, note: str) -> None:
        nonlocal logged, line
        progress.update(task, completed=min(share, 1), description=note)
        line = f"{title} {min(share, 1):.0%}: {note}" if shown and not live else ""
        if line and time.monotonic() > logged + LINE_SECONDS:
            log.info("%s", line)
            logged, line = time.monotonic(), ""

    progress = Progress(*columns, console=console, refresh_per_second=2)
    task = progress.add_task("", total=1)
    with progress if live else nullcontext():
        yield show
    if line:
        log.info("%s", line)
