"""A free list of numbered things: pages, slots or state snapshots."""


class Pool:
    """Allocates the numbers below `size`. The last freed is the first reused, so a light load touches little memory."""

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
