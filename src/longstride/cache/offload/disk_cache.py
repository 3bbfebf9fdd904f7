"""The disk cache: moves items between the device and their files, with one thread that writes and several that read."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from longstride.cache.offload.commands import Item
from longstride.cache.offload.copier import Copier, Copy, HostBuffer, StepMarker
from longstride.cache.offload.files import CacheFiles

log = logging.getLogger("longstride")

STAGING_BYTES = 16 * 2**20  # each thread's buffer, through which pages pass in batches
REFRESH_SECONDS = 10  # how soon the files of another server are found
WARNING_SECONDS = 600  # between two warnings that files cannot be written
# Each item of a prefix counts as this much older than the one before it, so that a prefix is evicted from its end.
ITEM_AGE_NS = 1000


@dataclass(eq=False)
class _PendingWrite:
    """The items of a `Write`, and those that the device may have overwritten since."""

    items: Sequence[Item]
    after: StepMarker
    cancelled_keys: set[bytes] = field(default_factory=set)
    is_cancelled: bool = False
    is_done: bool = False

    def wants(self, item: Item) -> bool:
        return not self.is_cancelled and item.key not in self.cancelled_keys


class DiskCache:
    """One rank's disk cache. The thread that launches steps calls its methods, and only `reset` and `close` wait."""

    def __init__(self, files: CacheFiles, copier: Copier, num_readers: int, has_failed: Callable[[], bool]) -> None:
        """Nothing is written once `has_failed`: a step whose collective was cut short leaves wrong bits."""
        self.files = files
        self._copier = copier
        self._num_readers = num_readers
        self._has_failed = has_failed
        self._has_loaded = False
        self._batch_size = max(1, STAGING_BYTES // max(1, copier.page_bytes))
        self._thread_state = threading.local()
        self._writes: list[_PendingWrite] = []
        self._flush: Future[None] | None = None
        self._last_warning_time = -float("inf")

        self._writer = ThreadPoolExecutor(1, thread_name_prefix="longstride-disk-write")
        self._readers = self._start_readers()

        closed = threading.Event()
        self._stop_refreshing = weakref.finalize(self, closed.set)
        arguments = (self._writer, files, closed)
        threading.Thread(target=_keep_refreshing, args=arguments, name="longstride-disk-refresh", daemon=True).start()

    def __contains__(self, key: bytes) -> bool:
        is_flushing = self._flush is not None and not self._flush.done()
        return key in self.files and not is_flushing

    def write(self, items: Sequence[Item], after: StepMarker) -> Future[None]:
        write = _PendingWrite(items, after)
        self._writes = [other for other in self._writes if not other.is_done]
        self._writes.append(write)
        return self._writer.submit(self._write, write)

    def cancel(self, keys: Sequence[bytes]) -> None:
        for write in self._writes:
            if not write.is_done:
                write.cancelled_keys.update(keys)

    def reset(self) -> None:
        """Cancels all writes, and waits until no load is left."""
        self._cancel_all()
        if self._has_loaded:
            self._readers.shutdown(cancel_futures=True)
            self._readers = self._start_readers()

    def load(self, items: Sequence[Item], after: StepMarker) -> Iterator[tuple[list[Item], Future[list[bytes]]]]:
        """Starts to load the items. Yields each batch of them, with the keys that it will have failed to read."""
        self._has_loaded = True
        snapshots_first = sorted(items, key=lambda item: not item.is_snapshot)  # one takes longer than a batch of pages
        for batch in self._batches(snapshots_first):
            yield batch, self._readers.submit(self._load_batch, batch, after)

    def delete(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self.files.forget(key)
        self._writer.submit(self._delete, keys)

    def flush(self) -> None:
        self._cancel_all()
        self._flush = self._writer.submit(self.files.delete_all)

    def close(self) -> None:
        self._stop_refreshing()
        self._cancel_all()
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown()

    def _cancel_all(self) -> None:
        for write in self._writes:
            write.is_cancelled = True

    def _start_readers(self) -> ThreadPoolExecutor:
        readers = ThreadPoolExecutor(self._num_readers, thread_name_prefix="longstride-disk-read")
        for _ in range(self._num_readers):
            readers.submit(self._staging_buffer)  # so that the first request does not wait for pinning
        return readers

    # The rest runs on the readers and the writer.

    def _load_batch(self, items: list[Item], after: StepMarker) -> list[bytes]:
        whole = []
        failed_keys = []
        for copy in self._stage(items):
            if self.files.read(copy.item.key, copy.buffers[0]):
                whole.append(copy)
            else:
                failed_keys.append(copy.item.key)
        self._copier.copy_in(whole, after)
        return failed_keys

    def _write(self, write: _PendingWrite) -> None:
        try:
            self._write_missing(write)
        except OSError as error:
            if time.monotonic() - self._last_warning_time > WARNING_SECONDS:
                self._last_warning_time = time.monotonic()
                log.warning("the prefix cache cannot write to --prefix-cache-dir, and will have fewer hits: %s", error)
        finally:
            write.is_done = True

    def _write_missing(self, write: _PendingWrite) -> None:
        if write.is_cancelled:
            return
        now = time.time_ns()
        last_used = {item.key: now - index * ITEM_AGE_NS for index, item in enumerate(write.items)}

        missing = []
        for item in write.items:
            is_stored = self.files.touch(item.key, last_used[item.key])
            if not is_stored:
                missing.append(item)
        if missing:
            self.files.create_folder()

        for batch in self._batches(missing):
            copies = self._stage([item for item in batch if write.wants(item)])
            if not copies:
                continue
            self._copier.copy_out(copies, write.after)
            if self._has_failed():
                return
            for item, [data] in copies:
                if write.wants(item):  # then nothing that overwrites it had been launched when the copy ended
                    self.files.write(item.key, data, last_used[item.key])

    def _delete(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self.files.delete(key)

    def _batches(self, items: Sequence[Item]) -> Iterator[list[Item]]:
        """Yields the items in order: each snapshot alone, and as many pages together as a staging buffer holds."""
        batch: list[Item] = []
        for item in items:
            if batch and (item.is_snapshot or batch[0].is_snapshot or len(batch) == self._batch_size):
                yield batch
                batch = []
            batch.append(item)
        if batch:
            yield batch

    def _stage(self, batch: Sequence[Item]) -> list[Copy]:
        """Gives each item of a batch a place in this thread's buffer, or a large snapshot a buffer of its own."""
        unused = self._staging_buffer().data
        copies = []
        for item in batch:
            num_bytes = self._copier.item_bytes(item)
            if num_bytes > len(unused):
                unused = HostBuffer(num_bytes).data
            copies.append(Copy(item, [unused[:num_bytes]]))
            unused = unused[num_bytes:]
        return copies

    def _staging_buffer(self) -> HostBuffer:
        state = self._thread_state
        if not hasattr(state, "buffer"):
            state.buffer = self._copier.new_buffer(max(STAGING_BYTES, self._copier.page_bytes))
        buffer: HostBuffer = state.buffer
        return buffer


def _keep_refreshing(writer: ThreadPoolExecutor, files: CacheFiles, closed: threading.Event) -> None:
    while not closed.wait(REFRESH_SECONDS):
        try:
            writer.submit(files.refresh).result()
        except RuntimeError:  # the writer has been shut down
            return
