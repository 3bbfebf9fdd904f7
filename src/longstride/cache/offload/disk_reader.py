"""Loads items from their files to the device on several threads, and gives up on a disk that does not answer."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from longstride.cache.offload.commands import Item
from longstride.cache.offload.copier import Copier, StepMarker
from longstride.cache.offload.files import CacheFiles
from longstride.cache.offload.staging import Staging
from longstride.platform.daemon_executor import DaemonExecutor

log = logging.getLogger("longstride")

NUM_READERS = 8  # whatever the number of cores: a disk needs reads in flight while other threads check and copy
HUNG_SECONDS = 20.0  # for the files of one batch


@dataclass(eq=False, slots=True)
class _Read:
    """One batch of a load.

    `result` has the keys that could not be read. It is pending while the files are read, and running only during the
    copy to the device. So once it is cancelled the items' places may be reused, even if the thread never returns.
    """

    items: list[Item]
    after: StepMarker
    result: Future[list[bytes]] = field(default_factory=Future)


class DiskReader:
    """Only the thread that launches steps calls its methods, and none of them waits for the disk."""

    def __init__(self, files: CacheFiles, copier: Copier, staging: Staging) -> None:
        self._files = files
        self._copier = copier
        self._staging = staging
        self._reads: list[_Read] = []  # all that have no result yet, and some that have
        self._start_times: dict[_Read, float] = {}  # of those whose files are being read; the threads write it
        self._hung_reads: list[_Read] = []

        self._threads = DaemonExecutor(NUM_READERS, "longstride-disk-read", HUNG_SECONDS)
        self._prepared = self._threads.submit(staging.prepare, NUM_READERS)

    @property
    def is_hung(self) -> bool:
        """Whether a read that was given up has still not returned."""
        return bool(self._hung_reads) and any(read in self._start_times for read in self._hung_reads)

    def load(self, items: Sequence[Item], after: StepMarker) -> Iterator[tuple[list[Item], Future[list[bytes]]]]:
        """Starts to load the items. Yields each batch of them with its result, which is cancelled if it is given up."""
        self._reads = [read for read in self._reads if not read.result.done()]
        snapshots_first = sorted(items, key=lambda item: not item.is_snapshot)  # one takes longer than a batch of pages
        for batch in self._staging.batches(snapshots_first):
            read = _Read(batch, after)
            self._reads.append(read)
            self._threads.submit(self._run, read)
            yield batch, read.result

    def give_up_if_hung(self) -> None:
        """Cancels all reads if one has taken too long, since the others may be queued behind it."""
        was_hung = self.is_hung
        deadline = time.monotonic() - HUNG_SECONDS
        self._hung_reads = [read for read, start in self._start_times.copy().items() if start < deadline]
        if not self._hung_reads:
            return

        if not was_hung:
            log.warning("a read from --prefix-cache-dir hangs; prompts are computed again until it returns")
        for read in self._reads:
            read.result.cancel()

    def cancel_all(self) -> None:
        """Returns once no read can write to the device any more."""
        for read in self._reads:
            read.result.cancel()
        futures.wait([read.result for read in self._reads if not read.result.done()])
        self._reads = []

    def close(self) -> None:
        self.cancel_all()
        futures.wait([self._prepared])
        self._threads.shutdown()

    # The rest runs on its threads.

    def _run(self, read: _Read) -> None:
        try:
            if not read.result.cancelled():
                self._load_batch(read)
        except Exception as error:
            with suppress(InvalidStateError):  # it was cancelled
                read.result.set_exception(error)

    def _load_batch(self, read: _Read) -> None:
        with self._staging.borrow(read.items) as copies:
            self._start_times[read] = time.monotonic()
            try:
                whole = [copy for copy in copies if self._files.read(copy.item.key, copy.buffers[0])]
            finally:
                del self._start_times[read]

            is_wanted = read.result.set_running_or_notify_cancel()
            if is_wanted:
                self._copier.copy_in(whole, read.after)
                whole_keys = {copy.item.key for copy in whole}
                read.result.set_result([item.key for item in read.items if item.key not in whole_keys])
