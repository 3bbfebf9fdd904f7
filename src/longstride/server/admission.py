"""Admission control: limits how many outputs the server works on at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from longstride.errors import RequestError
from longstride.server.errors import QueueFullError


class Admission:
    """Counts each output from its request's first byte until its response's last, whether it waits or runs."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.num_admitted = 0

    def check_fits(self, num_outputs: int) -> None:
        """Refuses a request that even an empty server could not hold. Any thread may call it."""
        if num_outputs > self.capacity:
            raise RequestError(
                f"the request asks for {num_outputs} outputs, and the server holds {self.capacity}; "
                "split it or raise --max-queued-requests"
            )

    @contextmanager
    def admit(self, num_outputs: int) -> Iterator[None]:
        """Counts the outputs during the block, or raises `QueueFullError`. Only the event loop calls it."""
        if self.num_admitted + num_outputs > self.capacity:
            raise QueueFullError("the queue is full; try again shortly or raise --max-queued-requests")

        self.num_admitted += num_outputs
        try:
            yield
        finally:
            self.num_admitted -= num_outputs
