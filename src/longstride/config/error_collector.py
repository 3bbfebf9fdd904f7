"""Collects every error in a command line, so that the user can fix them all at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from longstride.errors import LongstrideError


class OptionsError(LongstrideError):
    """Reports one or more wrong options, with a one-line message for each."""

    def __init__(self, *messages: str) -> None:
        super().__init__(*messages)
        self.messages: Sequence[str] = messages

    def __str__(self) -> str:
        return "\n".join(self.messages)


class ErrorCollector:
    """Keeps error messages in order, without repeats."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, *messages: str) -> None:
        for message in messages:
            if message not in self.messages:
                self.messages.append(message)

    @contextmanager
    def collect(self, prefix: str = "") -> Iterator[None]:
        """Records a `LongstrideError` that ends the block, and continues after the block."""
        try:
            yield
        except OptionsError as error:
            for message in error.messages:
                self.add(prefix + message)
        except LongstrideError as error:
            self.add(prefix + str(error))

    def raise_if_any(self) -> None:
        if self.messages:
            raise OptionsError(*self.messages)
