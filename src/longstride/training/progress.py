"""The run's clock, its periodic tasks and its progress bar."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

log = logging.getLogger("longstride")

LOG_LINE_SECONDS = 30

ShowProgress = Callable[[float, str], None]  # takes the fraction done, and a note


class RunClock:
    """Counts the seconds that a run has taken, including those before it was resumed."""

    def __init__(self) -> None:
        self.seconds_before_resume = 0.0
        self._started_at = time.monotonic()

    def now(self) -> float:
        return self.seconds_before_resume + time.monotonic() - self._started_at


class PeriodicTask:
    """Schedules recurring work, such as saving, so that it takes at most a tenth of the time."""

    def __init__(self, clock: RunClock) -> None:
        self.due_at = 0.0
        self.duration = 0.0  # of the last time
        self._clock = clock

    @contextmanager
    def running(self, min_interval: float) -> Iterator[None]:
        """Times the work, and makes it due again in at least `min_interval` seconds."""
        started_at = self._clock.now()
        yield
        self.duration = self._clock.now() - started_at
        self.due_at = self._clock.now() + max(min_interval, 9 * self.duration)


@contextmanager
def progress_bar(title: str, visible: bool) -> Iterator[ShowProgress]:
    """Shows progress as a bar. Without a terminal, it logs a line now and then, and the last one."""
    console = Console(stderr=True)
    if not visible:
        yield lambda fraction_done, note: None
    elif console.is_terminal:
        columns = (TextColumn(title), BarColumn(20), TaskProgressColumn(), TimeRemainingColumn(), "{task.description}")
        with Progress(*columns, console=console, refresh_per_second=2) as progress:
            task = progress.add_task("", total=1)
            yield lambda fraction_done, note: progress.update(task, completed=min(fraction_done, 1), description=note)
    else:
        progress_log = _ProgressLog(title)
        yield progress_log.show
        progress_log.flush()


class _ProgressLog:
    def __init__(self, title: str) -> None:
        self._title = title
        self._logged_at = time.monotonic()
        self._unlogged_line = ""

    def show(self, fraction_done: float, note: str) -> None:
        self._unlogged_line = f"{self._title} {min(fraction_done, 1):.0%}: {note}"
        if time.monotonic() > self._logged_at + LOG_LINE_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._unlogged_line:
            log.info("%s", self._unlogged_line)
            self._logged_at = time.monotonic()
            self._unlogged_line = ""
