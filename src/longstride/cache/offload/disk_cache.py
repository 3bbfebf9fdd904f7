"""The disk cache: writes items to their files on one thread, and has a `DiskReader` load them."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass

from msgspec import structs

from longstride.cache.offload.commands import Item
from longstride.cache.offload.copier import Copier, Copy, StepMarker
from longstride.cache.offload.disk_reader import HUNG_SECONDS, DiskReader
from longstride.cache.offload.files import CacheFiles
from longstride.cache.offload.host_cache import HostCache
from longstride.cache.offload.staging import Staging
from longstride.platform.daemon_executor import DaemonExecutor

log = logging.getLogger("longstride")

REFRESH_SECONDS = 10  # how soon the files of another server are found
WARNING_SECONDS = 600  # between two warnings that files cannot be written
# Each item of a prefix counts as this much older than the one before it, so that a prefix is evicted from its end.
ITEM_AGE_NS = 1000


@dataclass(eq=False, kw_only=True)
class _PendingWrite:
    """A `Write` that has not ended.

    `sources` says where each item is now: in the host cache if it has blocks, and else on the device. The thread that
    launches steps replaces or removes an entry before anything overwrites that place. So the writer needs no lock: its
    copy is whole if the entry is the same afterwards.
    """

    sources: dict[bytes, Item]
    after: StepMarker
    host: HostCache | None
    is_done: bool = False

    def find(self, keys: Iterable[bytes]) -> list[Item]:
        """Returns where these items are now, without those that are lost or cancelled."""
        items = map(self.sources.get, keys)
        return [item for item in items if item is not None]


class DiskCache:
    """One rank's disk cache. The thread that launches steps calls its methods, and only `reset` and `close` wait."""

    def __init__(self, files: CacheFiles, copier: Copier, is_interrupted: Callable[[], bool]) -> None:
        """Nothing is written once `is_interrupted`: a step whose collective was cut short leaves wrong bits."""
        self.files = files
        self._copier = copier
        self._is_interrupted = is_interrupted
        self._staging = Staging(copier)
        self._writes: list[_PendingWrite] = []
        self._flush: Future[None] | None = None
        self._last_warning_time = -float("inf")

        self._writer = DaemonExecutor(1, "longstride-disk-write", HUNG_SECONDS)
        self.reader = DiskReader(files, copier, self._staging)

        closed = threading.Event()
        self._stop_refreshing = weakref.finalize(self, closed.set)
        arguments = (self._writer, files, closed)
        threading.Thread(target=_keep_refreshing, args=arguments, name="longstride-disk-refresh", daemon=True).start()

    def __contains__(self, key: bytes) -> bool:
        is_flushing = self._flush is not None and not self._flush.done()
        return key in self.files and not is_flushing and not self.reader.is_hung

    def write(self, items: Sequence[Item], after: StepMarker, host: HostCache | None) -> Future[None]:
        """Queues items that are on the device. Any that are evicted before their turn are read from `host`."""
        write = _PendingWrite(sources={item.key: item for item in items}, after=after, host=host)
        self._writes = [other for other in self._writes if not other.is_done]
        self._writes.append(write)
        return self._writer.submit(self._write, write, items)

    def evict_from_device(self, blocks_by_key: Mapping[bytes, Sequence[int]]) -> None:
        """Has the writes read these items from their blocks of the host cache, or leave out those with none."""
        for sources, key in self._find_sources(blocks_by_key):
            blocks = blocks_by_key[key]
            if blocks:
                sources[key] = structs.replace(sources[key], blocks=blocks)
            else:
                del sources[key]

    def evict_from_host(self, keys: Iterable[bytes]) -> None:
        """Has the writes leave out these items, unless they read them from the device."""
        for sources, key in self._find_sources(keys):
            if sources[key].blocks:
                del sources[key]

    def reset(self) -> None:
        """Cancels all writes and loads."""
        self._cancel_all()
        self.reader.cancel_all()

    def delete(self, keys: Sequence[bytes]) -> None:
        for sources, key in self._find_sources(keys):
            del sources[key]
        for key in keys:
            self.files.forget(key)
        self._writer.submit(self._delete, keys)

    def flush(self) -> None:
        self._cancel_all()
        self._flush = self._writer.submit(self.files.delete_all)

    def close(self) -> None:
        self._stop_refreshing()
        self._cancel_all()
        self.reader.close()
        futures.wait([self._writer.submit(lambda: None)], HUNG_SECONDS)  # for the deletions that are queued
        self._writer.shutdown()
        self._staging.close()

    def _cancel_all(self) -> None:
        for write in self._writes:
            write.sources.clear()

    def _find_sources(self, keys: Iterable[bytes]) -> Iterator[tuple[dict[bytes, Item], bytes]]:
        """Yields the sources of each unfinished write, with each of these keys that it has."""
        key_set = set(keys)
        for write in self._writes:
            if not write.is_done:
                for key in write.sources.keys() & key_set:
                    yield write.sources, key

    # The rest runs on the writer.

    def _write(self, write: _PendingWrite, items: Sequence[Item]) -> None:
        try:
            self._write_missing(write, items)
        except OSError as error:
            if time.monotonic() - self._last_warning_time > WARNING_SECONDS:
                self._last_warning_time = time.monotonic()
                log.warning("the prefix cache cannot write to --prefix-cache-dir, and will have fewer hits: %s", error)
        finally:
            write.is_done = True

    def _write_missing(self, write: _PendingWrite, items: Sequence[Item]) -> None:
        now = time.time_ns()
        last_used = {item.key: now - index * ITEM_AGE_NS for index, item in enumerate(items)}

        missing = []
        for item in write.find(last_used):
            is_stored = self.files.touch(item.key, last_used[item.key])
            if not is_stored:
                missing.append(item)
        if missing:
            self.files.create_folder()

        for batch in self._staging.batches(missing):
            for item, [data] in self._copy_out(write, batch):
                if item.key in write.sources:
                    self.files.write(item.key, data, last_used[item.key])

    def _copy_out(self, write: _PendingWrite, batch: Sequence[Item]) -> Iterator[Copy]:
        """Yields whole copies, each valid until the next. An item that moves while it is copied is copied again."""
        items = write.find(item.key for item in batch)
        while items:
            with self._staging.borrow(items) as copies:
                self._fill(write, copies)
                if self._is_interrupted():
                    return
                moved_keys = {item.key for item in items if write.sources.get(item.key) is not item}
                yield from (copy for copy in copies if copy.item.key not in moved_keys)
            items = write.find(moved_keys)

    def _fill(self, write: _PendingWrite, copies: Sequence[Copy]) -> None:
        from_device = [copy for copy in copies if not copy.item.blocks]
        if from_device:
            self._copier.copy_out(from_device, write.after)
        for item, [buffer] in copies:
            if item.blocks:
                assert write.host
                write.host.read(item, buffer)

    def _delete(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self.files.delete(key)


def _keep_refreshing(writer: DaemonExecutor, files: CacheFiles, closed: threading.Event) -> None:
    while not closed.wait(REFRESH_SECONDS):
        try:
            writer.submit(files.refresh).result()
        except RuntimeError:  # the writer has been shut down
            return
