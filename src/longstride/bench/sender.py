"""Sends many requests to a server, with a limit on how many are in flight, and shows their progress."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from longstride.bench.client import Json, OpenAIClient, RequestResult
from longstride.errors import LongstrideError


def send_requests(
    client: OpenAIClient,
    bodies: Sequence[Json],
    *,
    max_concurrency: int | None,
    on_done: Callable[[], None],
    send_times: Sequence[float] | None = None,
) -> list[RequestResult]:
    """Returns each body's result. A request waits for its send time, in seconds from now, and for a free place.

    Each request in flight has a thread. They are daemons, since an executor's threads would keep Ctrl-C waiting.
    """
    free_places = threading.Semaphore(max_concurrency or len(bodies))

    def send(body: Json, future: Future[RequestResult]) -> None:
        try:
            future.set_result(client.complete(body))
        except Exception as error:
            future.set_exception(error)
        free_places.release()
        on_done()

    futures = []
    start_time = time.perf_counter()
    for index, body in enumerate(bodies):
        if send_times:
            elapsed = time.perf_counter() - start_time
            time.sleep(max(0, send_times[index] - elapsed))
        free_places.acquire()

        future = Future[RequestResult]()
        futures.append(future)
        try:
            threading.Thread(target=send, args=(body, future), daemon=True).start()
        except RuntimeError:
            raise LongstrideError("too many requests are in flight for this machine; lower --max-concurrency") from None
    return [future.result() for future in futures]


def new_progress_bar() -> Progress:
    """Returns a progress bar for standard error. It is seldom redrawn, since the server may be on the same cores."""
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        refresh_per_second=2,
        transient=True,
        disable=not console.is_terminal,
    )
