"""The processes that serve one model. Rank 0 decides everything, and the others repeat what it does on its device."""

import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from longstride.errors import LongstrideError
from longstride.parallel import groups, links
from longstride.parallel.launch import Place
from longstride.parallel.state import ParallelState
from longstride.parallel.watchdog import AwakeClock, Watchdog
from longstride.platform.affinity import own_cpus
from longstride.platform.cores import usable_cores
from longstride.platform.gpus import GPUS, GpuPlatform

log = logging.getLogger("longstride")

GRACE_SECONDS = 10  # for rank 0 to leave a step that can no longer end, before its process is ended
ECHO_SECONDS = 3  # for news of another rank's end, which an error here may only echo
_POLL_SECONDS = 0.1


class Ranks:
    """With one rank it starts nothing, and every method is trivial."""

    def __init__(self, shard: ParallelState, place: Place, timeout: int, link: links.Link | None = None) -> None:
        self.parallel, self.place = shard, place
        self.failure: str | None = None
        self.on_failure: Callable[[], object] = lambda: None  # called on another thread
        self._timeout, self._orders, self._working = timeout, 0, False
        self._links, self._groups = [link] if link else [], list[groups.Group]()
        self.loading = False  # whether it is at long work that waits for no other rank
        self._cpus: set[int] | None = None  # its own, to which a thread is bound while it is `working`
        self._allowed: set[int] | None = None  # those that the thread has otherwise
        self.cleanup = ExitStack()
        self._failed, self._failing = threading.Event(), threading.Lock()
        self._watchdog = self._watch() if link else None
        self._forked = False  # whether this is a copy in a forked child
        if shard.tp_size > 1:
            _instances.add(self)

    def claim_device(self, gpus: GpuPlatform | None) -> int:
        """Takes this rank's card or cores, and returns the threads that it can keep busy."""
        index, count = self.place.local_rank, self.place.local_size
        if self.parallel.tp_size == 1:
            return usable_cores()
        if gpus and count > (cards := gpus.api.device_count()):
            raise LongstrideError(f"{count} ranks need as many GPUs, and this host has {cards}; lower --tp-size")
        threads = max(1, usable_cores() // count)
        if gpus:
            gpus.api.set_device(index)
        elif hasattr(os, "sched_setaffinity"):
            self._allowed = os.sched_getaffinity(0)
            self._cpus = own_cpus(self._allowed, index, count)
            _bind(self._cpus)
        return min(threads, usable_cores())

    def connect(self, device: torch.device, module: str, work: object) -> None:
        """Finds the other ranks. Without torchrun, rank 0 starts `module` for each and sends it `work`."""
        shard, place = self.parallel, self.place
        if shard.tp_size == 1:
            return
        one_host, store = place.local_size == shard.tp_size, None
        if place.launched:
            store = self._meet(one_host or os.environ["MASTER_ADDR"] in ("localhost", "127.0.0.1"))
        elif shard.rank == 0:
            self._spawn(module, work)
        self._watchdog = self._watchdog or self._watch()

        layout = (shard.rank, shard.tp_size, shard.dcp_size)
        if device.type == "cpu" and one_host and hasattr(os, "memfd_create"):
            self._groups = groups.shared_groups(self.broadcast(self._new_mailboxes), *layout)
        else:
            if store is None:
                for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "CCL_KVS_IFACE", "FI_TCP_IFACE"):
                    os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
                folder = self.broadcast(self._new_folder)
                store = dist.FileStore(os.path.join(folder, "store"), shard.tp_size)
            self._groups = self._join_groups(store, device)
            for group in set(self._groups):
                self.cleanup.callback(group.close)
        shard.tp_group, shard.dcp_group = self._groups

    def ready(self) -> None:
        """Ends start-up. From here on only rank 0 acts on a stop signal, since it needs the others to drain."""
        if self.parallel.rank and threading.current_thread() is threading.main_thread():
            for number in links.STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
        self.gather("ready")

    def gather(self, value: Any) -> list[Any]:
        """On rank 0, every rank's value, as JSON carries it."""
        if self.parallel.rank:
            self._links[0].orders.tell(value)
            return []
        return [value, *(link.orders.hear() for link in self._links)]

    def broadcast(self, choose: Callable[[], Any]) -> Any:
        """Rank 0's choice, on every rank."""
        if self.parallel.rank:
            return self._links[0].orders.hear()
        value = choose()
        for link in self._links:
            link.orders.tell(value)
        return value

    def send_command(self, order: bytes) -> None:
        self._orders += 1
        for link in self._links:
            link.orders.send(order)

    def receive_command(self) -> bytearray:
        order = self._links[0].orders.receive()
        self._orders += 1
        return order

    def check(self) -> None:
        if self.failure:
            raise LongstrideError(self.failure if self._forked else f"{self.failure}; all ranks have stopped")

    @contextmanager
    def working(self, stepping: bool = True) -> Iterator[None]:
        """Work that needs the other ranks. An error in it stops them all, and becomes that of the rank at fault."""
        self.check()
        self._set_working(True, stepping)
        if self._cpus:
            self._allowed = os.sched_getaffinity(0)
            _bind(self._cpus)
        try:
            yield
        except BaseException as error:
            self._set_working(False, False)
            if self._links and isinstance(error, SystemExit):  # as on SIGTERM, which is no fault of any rank
                self._stop(None)
                self.failure = self.failure or f"rank {self.parallel.rank} has exited"
                raise
            own = isinstance(error, LongstrideError | KeyboardInterrupt)
            if self._links and not self._failed.wait(0 if own else ECHO_SECONDS):
                self._end(f"rank {self.parallel.rank} failed: {error if own else repr(error)}", error)
                raise
            self.check()
            raise
        finally:
            _bind(self._allowed)
        self._set_working(False, False)

    def close(self) -> None:
        if self.parallel.tp_size == 1 or self._forked:
            return
        self._stop(None)
        if self._watchdog:
            self._watchdog.join()
        for link in self._links:
            link.orders.close()
            link.pulse.close()
        self._links, self._watchdog = [], None
        closing = threading.Thread(target=self.cleanup.close, daemon=True)  # a card that is stuck could block it
        try:
            closing.start()
            closing.join(GRACE_SECONDS)
        except RuntimeError:  # no thread can start while the interpreter exits
            self.cleanup.close()

    def disown(self) -> None:
        """Leaves the ranks to the parent, in a forked child. Its sockets would hide the parent's death from them."""
        self._forked = True
        self.failure = "this process is a fork of the one that started the ranks, and cannot use them"
        for link in self._links:
            link.orders.close()
            link.pulse.close()

    def _set_working(self, working: bool, stepping: bool) -> None:
        self._working = working
        if self._watchdog:
            self._watchdog.stepping = stepping and self.parallel.rank == 0

    def _spawn(self, module: str, work: object) -> None:
        _bind(self._allowed)  # each child takes its own share of these
        try:
            for rank in range(1, self.parallel.tp_size):
                self._links.append(links.spawn(rank, module))
                self._links[-1].orders.tell({"rank": rank, "work": work})
        finally:
            _bind(self._cpus)

    def _meet(self, loopback: bool) -> dist.Store:
        rank, seconds = self.parallel.rank, max(self._timeout, 600)  # a host may still be downloading the model
        try:
            store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
            store = dist.PrefixStore(f"longstride/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
            if rank:
                self._links = [links.connect(store, rank, loopback, seconds)]
            else:
                self._links = links.accept(store, self.parallel.tp_size, loopback, seconds)
        except (OSError, RuntimeError, ValueError) as error:
            raise LongstrideError(
                f"rank {rank} cannot reach the others ({error}); check torchrun's addresses"
            ) from None
        return store

    def _join_groups(self, store: dist.Store, device: torch.device) -> list[groups.Group]:
        """Makes the process groups on another thread, since a collective library that hangs cannot be interrupted."""
        gpus = GPUS.get(device.type)
        shard = self.parallel
        joined: Future[list[groups.Group]] = Future()

        def join() -> None:
            try:
                if gpus:
                    gpus.api.set_device(self.place.local_rank)  # each thread has its own current device
                joined.set_result(groups.distributed_groups(store, device, shard.rank, shard.tp_size, shard.dcp_size))
            except Exception as error:
                joined.set_exception(error)

        self.gather("joining")  # the time counts from when the last rank is here
        self.broadcast(lambda: "join")
        threading.Thread(target=join, name="longstride-join", daemon=True).start()
        library = gpus.collectives if gpus else "gloo"
        clock = AwakeClock(_POLL_SECONDS)
        while not wait([joined], _POLL_SECONDS).done:
            self.check()
            if clock.now() > self._timeout:
                raise groups.cannot_connect(library, f"it made no connection in {self._timeout} s")
        if error := joined.exception():
            self._failed.wait(ECHO_SECONDS)
            self.check()
            raise groups.cannot_connect(library, " ".join(str(error).split())) from error
        return joined.result()

    def _new_folder(self) -> str:
        """A TemporaryDirectory would be deleted when a forked child exits."""
        folder = tempfile.mkdtemp()
        self.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def _new_mailboxes(self) -> str:
        self.cleanup.callback(os.close, descriptor := groups.new_mailboxes(self.parallel.tp_size))
        return f"/proc/{os.getpid()}/fd/{descriptor}"

    def _watch(self) -> Watchdog:
        def progress() -> list[int]:
            return [self._orders, sum(group.progress() for group in self._groups)]

        # Ctrl-Z or a debugger stops rank 0 alone. Its children lose their sockets if it dies, so they can wait.
        is_child = self.parallel.rank > 0 and not self.place.launched
        return Watchdog(self._links, self._timeout, progress, self._end, allows_silence=is_child)

    def _end(self, failure: str | None, error: BaseException | None = None) -> None:
        if self.parallel.rank:
            if failure and self._watchdog:
                self._watchdog.stop(failure)
            if not isinstance(error, LongstrideError | None):
                log.error("%s", failure, exc_info=error)
            _exit(failure, quietly=not self.place.launched and not (failure or "").startswith("rank 0 has"))
        with self._failing:
            self.failure = self.failure or failure
            self._failed.set()
            self._stop(self.failure)
        if error is None:
            self.on_failure()
            deadline = time.monotonic() + GRACE_SECONDS
            while self._working and not self.loading:
                if time.monotonic() > deadline:  # a collective that waits for a lost rank cannot be left
                    _exit(failure, quietly=False)
                time.sleep(0.05)

    def _stop(self, failure: str | None) -> None:
        """The other ranks hold nothing that is worth waiting for."""
        if self._watchdog:
            self._watchdog.stop(failure)
        for link in self._links:
            link.orders.interrupt()
            link.pulse.interrupt()
            if link.process:
                link.process.kill()
                link.process.wait()
        for group in self._groups:
            group.interrupt()


_instances: weakref.WeakSet[Ranks] = weakref.WeakSet()


def _disown_all() -> None:
    for ranks in _instances:
        ranks.disown()


os.register_at_fork(after_in_child=_disown_all)


def _bind(cpus: set[int] | None) -> None:
    if cpus:
        os.sched_setaffinity(0, cpus)


def _exit(failure: str | None, quietly: bool) -> NoReturn:
    if failure and not quietly:
        log.error("error: %s; all ranks have stopped", failure)
    os._exit(1 if failure else 0)
