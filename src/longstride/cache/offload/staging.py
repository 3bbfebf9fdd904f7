"""The host buffers through which items pass between their files and the device."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from longstride.cache.offload.commands import Item
from longstride.cache.offload.copier import Copier, Copy, HostBuffer


class _BufferPool:
    """Buffers of one size, for any thread. They are kept, since committing new memory takes longer than a read."""

    def __init__(self, copier: Copier, num_bytes: int) -> None:
        self.free: deque[HostBuffer] = deque()
        self._copier = copier
        self._num_bytes = num_bytes

    def take(self) -> HostBuffer:
        try:
            return self.free.pop()
        except IndexError:
            return self._copier.new_buffer(self._num_bytes)

    def add_committed(self, count: int) -> None:
        for _ in range(count if self._num_bytes else 0):
            buffer = self._copier.new_buffer(self._num_bytes)
            buffer.commit()
            self.free.append(buffer)


class Staging:
    """Cuts items into batches, and lends each batch a buffer. Any thread may call it."""

    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self._batch_size = max(1, copier.staging_bytes // max(1, copier.page_bytes))
        self._page_buffers = _BufferPool(copier, self._batch_size * copier.page_bytes)
        self._snapshot_buffers = _BufferPool(copier, copier.snapshot_bytes)

    def prepare(self, num_threads: int) -> None:
        """Makes the buffers of one load, so that the first request does not wait for their memory."""
        self._snapshot_buffers.add_committed(1)
        self._page_buffers.add_committed(num_threads)

    def close(self) -> None:
        """Frees the buffers now, since a GPU cannot unpin them while a later engine captures its steps."""
        self._snapshot_buffers.free.clear()
        self._page_buffers.free.clear()

    def batches(self, items: Sequence[Item]) -> Iterator[list[Item]]:
        """Yields the items in order: each snapshot alone, and as many pages together as a buffer holds."""
        batch: list[Item] = []
        for item in items:
            if batch and (item.is_snapshot or batch[0].is_snapshot or len(batch) == self._batch_size):
                yield batch
                batch = []
            batch.append(item)
        if batch:
            yield batch

    @contextmanager
    def borrow(self, batch: Sequence[Item]) -> Iterator[list[Copy]]:
        """Gives each item of a batch its place in a buffer."""
        pool = self._snapshot_buffers if batch[0].is_snapshot else self._page_buffers
        buffer = pool.take()
        item_bytes = self._copier.item_bytes(batch[0])
        places = buffer.data.reshape(-1, item_bytes)
        try:
            yield [Copy(item, [places[index]]) for index, item in enumerate(batch)]
        finally:
            pool.free.append(buffer)
