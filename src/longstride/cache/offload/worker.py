"""Runs rank 0's commands on one rank's host cache and disk cache."""

import logging
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from longstride.cache.offload import commands
from longstride.cache.offload.commands import Item
from longstride.cache.offload.copier import Copier
from longstride.cache.offload.disk_cache import DiskCache
from longstride.cache.offload.host_cache import HostCache

log = logging.getLogger("longstride")


class _Job(NamedTuple):
    """A part of a transfer, which one thread does."""

    items: Sequence[Item]
    future: Future[Any]  # its result is the keys that failed, or None


class TransferWorker:
    """Starts transfers and collects their results. A transfer that fails costs hits, and never stops the engine."""

    def __init__(self, copier: Copier, host: HostCache | None, disk: DiskCache | None) -> None:
        self.disk = disk
        self._copier = copier
        self._host = host
        self._host_thread = ThreadPoolExecutor(1, thread_name_prefix="longstride-host-cache")
        self._transfers: dict[int, list[_Job]] = {}  # by number; each one's jobs are in the order of their starts
        self._has_logged_failure = False

    def run(self, command: commands.Command) -> None:
        """Returns at once, except from a `Reset`. A transfer comes after the steps that have been launched."""
        match command:
            case commands.Save(number, items, replaced_keys):
                assert self._host
                if self.disk:
                    self.disk.evict_from_host(replaced_keys)
                future = self._host_thread.submit(self._host.save, items, self._copier.mark_steps())
                self._transfers[number] = [_Job(items, future)]
            case commands.Load():
                self._transfers[command.number] = self._start_load(command)
            case commands.Reset():
                self._reset()
            case _:
                self._run_on_disk(command)

    def take_finished(self) -> dict[int, list[bytes]]:
        """Returns the transfers that have ended since the last call, each with the keys that it failed to copy."""
        if self.disk:
            self.disk.reader.give_up_if_hung()

        finished = {}
        for number, jobs in list(self._transfers.items()):
            if all(job.future.done() for job in reversed(jobs)):
                finished[number] = [key for job in jobs for key in self._failed_keys(job)]
                del self._transfers[number]
        return finished

    def wait(self, number: int, seconds: float) -> bool:
        """Waits at most that long for a transfer. Returns False if this rank had already reported its end."""
        jobs = self._transfers.get(number, [])
        futures.wait([job.future for job in jobs], seconds)
        return bool(jobs)

    def close(self) -> None:
        self._host_thread.shutdown(cancel_futures=True)
        if self.disk:
            self.disk.close()  # first, since it reads the host cache
        if self._host:
            self._host.close()

    def _start_load(self, load: commands.Load) -> list[_Job]:
        marker = self._copier.mark_steps()
        jobs = []
        if load.from_host:
            assert self._host
            jobs.append(_Job(load.from_host, self._host_thread.submit(self._host.load, load.from_host, marker)))
        if load.from_disk:
            assert self.disk
            jobs += [_Job(batch, future) for batch, future in self.disk.reader.load(load.from_disk, marker)]
        return jobs

    def _run_on_disk(self, command: commands.Command) -> None:
        assert self.disk
        match command:
            case commands.Write(number, items):
                future = self.disk.write(items, self._copier.mark_steps(), self._host)
                self._transfers[number] = [_Job(items, future)]
            case commands.Evict(blocks_by_key):
                self.disk.evict_from_device(blocks_by_key)
            case commands.Delete(None):
                self.disk.flush()
            case commands.Delete(list() as keys):
                self.disk.delete(keys)

    def _reset(self) -> None:
        """It asks the threads, since an exception may have come between starting a job and recording it."""
        if self.disk:
            self.disk.reset()
        if self._host:
            self._host_thread.submit(lambda: None).result()
        self._transfers.clear()

    def _failed_keys(self, job: _Job) -> list[bytes]:
        if job.future.cancelled():
            return [item.key for item in job.items]
        error = job.future.exception()
        if error is None:
            return job.future.result() or []

        if not self._has_logged_failure:
            self._has_logged_failure = True
            log.warning("the prefix cache could not copy to or from the device, and will have fewer hits: %r", error)
        return [item.key for item in job.items]
