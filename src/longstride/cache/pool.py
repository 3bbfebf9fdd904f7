"""Hands out pages or slots by number."""


class Pool:
    """The last returned is the first reused, so that a light load keeps touching the same memory."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))

    @property
    def available(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def free(self, numbers: list[int]) -> None:
        self._free += reversed(numbers)
