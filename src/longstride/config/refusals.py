"""Collects every refusal of a launch line, so that the user mends them in one go."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from longstride.errors import LongstrideError


class OptionsError(LongstrideError):
    """One or more refused options, each with a one-line message."""

    def __init__(self, *messages: str) -> None:
        super().__init__(*messages)
        self.messages: Sequence[str] = messages

    def __str__(self) -> str:
        return "\n".join(self.messages)


class Refusals:
    """The refusals so far."""

    def __init__(self) -> None:
        self._messages: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._messages)

    def add(self, message: str) -> None:
        if message not in self._messages:
            self._messages.append(message)

    @contextmanager
    def collect(self, prefix: str = "") -> Iterator[None]:
        """Notes the error that ends the block, and goes on after it."""
        try:
            yield
        except OptionsError as error:
            for message in error.messages:
                self.add(prefix + message)
        except LongstrideError as error:
            self.add(prefix + str(error))

    def raise_if_any(self) -> None:
        if self._messages:
            raise OptionsError(*self._messages)
