"""Starts, connects and stops the processes that serve one model.

The driver (rank 0) decides everything, and each TP worker repeats on its own device what the driver does on its. If
any rank fails, all stop: a worker's process exits, and the driver raises an error that names the rank at fault.
"""

import logging
import os
import shutil
import signal
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from longstride.errors import LongstrideError
from longstride.parallel import groups, links
from longstride.parallel.launch import RankPlacement
from longstride.parallel.rendezvous import join_torchrun_ranks
from longstride.parallel.state import ParallelState
from longstride.parallel.watchdog import AwakeClock, Failure, Progress, Watchdog
from longstride.platform.affinity import CpuBinding
from longstride.platform.cores import count_usable_cores
from longstride.platform.gpus import GPU_PLATFORMS, GpuPlatform
from longstride.platform.processes import STOP_SIGNALS
from longstride.platform.replica import this_replica

log = logging.getLogger("longstride")

# How long the driver has to leave a step that can no longer finish, before its process is ended.
GRACE_SECONDS = 10
# An unexpected error may only be the effect of another rank's death, so the watchdog gets this long to report that.
ROOT_CAUSE_WAIT_SECONDS = 3
_POLL_SECONDS = 0.1


class RankCoordinator:
    """Coordinates this process with the other ranks. With a single rank it starts nothing, and every method is trivial.

    `link` is the link to the driver, in a worker that the driver has spawned.
    """

    def __init__(
        self, parallel: ParallelState, placement: RankPlacement, timeout_seconds: int, link: links.Link | None = None
    ) -> None:
        self.parallel = parallel
        self.placement = placement
        self.failure: str | None = None  # why the ranks have stopped
        self.is_interrupted = False  # whether a collective may have ended without its data, even with no failure
        self.on_failure: Callable[[], object] = lambda: None  # called on the watchdog's thread
        self.is_loading = False  # set during long work that waits for no other rank, and so needs no deadline
        self.cleanup = ExitStack()  # runs on `close`

        self._timeout_seconds = timeout_seconds
        self._links = [link] if link else []
        self._groups: list[groups.Group] = []
        self._cpu_binding = CpuBinding()
        self._num_commands = 0
        self._is_working = False
        self._is_forked_copy = False
        self._has_failed = threading.Event()
        self._failure_lock = threading.Lock()

        self._watchdog = self._start_watchdog() if link else None
        if parallel.tp_size > 1:
            _instances.add(self)

    @property
    def is_driver(self) -> bool:
        return self.parallel.rank == 0

    # Start-up.

    def claim_device(self, platform: GpuPlatform | None) -> int:
        """Selects this rank's GPU or binds it to its cores. Returns the number of threads that it can keep busy."""
        dp_size = this_replica().dp_size
        if self.parallel.tp_size == 1 and dp_size == 1:
            return count_usable_cores()

        local_world_size = self.placement.local_world_size
        num_threads = max(1, count_usable_cores() // local_world_size)
        if platform is None:
            self._cpu_binding.claim(self.placement.local_rank, local_world_size)
            return min(num_threads, count_usable_cores())

        num_gpus = platform.api.device_count()
        num_ranks = local_world_size * dp_size
        if num_ranks > num_gpus:
            flags = "--dp-size or --tp-size" if dp_size > 1 else "--tp-size"
            raise LongstrideError(f"{num_ranks} ranks need as many GPUs, and this host has {num_gpus}; lower {flags}")
        platform.api.set_device(self.placement.gpu_index)
        return num_threads

    def connect(self, device: torch.device, worker_module: str, work: object) -> None:
        """Finds the other ranks, and gives `parallel` its communicators.

        Without torchrun, the driver spawns `worker_module` for each worker, and sends it its rank and `work` as JSON.
        """
        parallel = self.parallel
        if parallel.tp_size == 1:
            return

        store = None
        if self.placement.is_under_torchrun:
            store, self._links = join_torchrun_ranks(self.placement, parallel.tp_size, self._timeout_seconds)
        elif self.is_driver:
            self._spawn_workers(worker_module, work)
        if self._watchdog is None:
            self._watchdog = self._start_watchdog()

        is_one_host = self.placement.local_world_size == parallel.tp_size
        if device.type == "cpu" and is_one_host and hasattr(os, "memfd_create"):
            path = self.broadcast_object(self._create_shared_memory)
            connected = groups.open_shared_memory_groups(path, parallel.rank, parallel.tp_size, parallel.dcp_size)
        else:
            if store is None:
                store = self._create_local_store()
            connected = self._create_process_groups(store, device)

        self._groups = list(connected)
        for group in set(connected):
            self.cleanup.callback(group.close)
        parallel.tp_group = connected.tp
        parallel.dcp_group = connected.dcp

    def finish_startup(self) -> None:
        """Ends start-up. From now on only the driver acts on a stop signal, because it needs the workers to drain."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not self.is_driver and is_main_thread:
            for signum in STOP_SIGNALS:
                signal.signal(signum, signal.SIG_IGN)
        self.gather_object("ready")

    def _spawn_workers(self, module: str, work: object) -> None:
        self._cpu_binding.unbind()  # each worker picks its own cores from those that it inherits
        try:
            for rank in range(1, self.parallel.tp_size):
                link = links.spawn_worker(rank, module)
                self._links.append(link)
                link.commands.send_json({"rank": rank, "work": work})
        finally:
            self._cpu_binding.bind()

    def _create_shared_memory(self) -> str:
        """Returns a path by which the other processes of this host can open it."""
        fd = groups.create_shared_memory(self.parallel.tp_size)
        self.cleanup.callback(os.close, fd)
        return f"/proc/{os.getpid()}/fd/{fd}"

    def _create_local_store(self) -> dist.Store:
        """Creates a store that needs no port, for ranks on one host."""
        groups.default_to_loopback()
        folder = self.broadcast_object(self._create_temporary_folder)
        return dist.FileStore(os.path.join(folder, "store"), self.parallel.tp_size)

    def _create_temporary_folder(self) -> str:
        folder = tempfile.mkdtemp()  # a TemporaryDirectory would be deleted when a forked child exits
        self.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def _create_process_groups(self, store: dist.Store, device: torch.device) -> groups.Groups:
        """Creates them on another thread, because a collective library that hangs cannot be interrupted."""
        parallel = self.parallel
        platform = GPU_PLATFORMS.get(device.type)
        future: Future[groups.Groups] = Future()

        def create() -> None:
            try:
                if platform:
                    platform.api.set_device(self.placement.gpu_index)  # each thread has its own current device
                created = groups.create_distributed_groups(
                    store, device, parallel.rank, parallel.tp_size, parallel.dcp_size
                )
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(created)

        self._barrier()  # the timeout counts from when the last rank is here
        threading.Thread(target=create, name="longstride-connect", daemon=True).start()

        clock = AwakeClock(_POLL_SECONDS)
        wait([future], _POLL_SECONDS)
        while not future.done():
            self.check()
            if clock.now() > self._timeout_seconds:
                raise groups.connection_error(device, f"it made no connection in {self._timeout_seconds} s")
            wait([future], _POLL_SECONDS)

        error = future.exception()
        if error:
            self._has_failed.wait(ROOT_CAUSE_WAIT_SECONDS)
            self.check()
            one_line = " ".join(str(error).split())
            raise groups.connection_error(device, one_line) from error
        return future.result()

    # Messages.

    def gather_object(self, value: Any) -> list[Any]:
        """Returns every rank's value on the driver, and an empty list on a worker. Workers' values travel as JSON."""
        if not self.is_driver:
            self._links[0].commands.send_json(value)
            return []
        worker_values = [link.commands.receive_json() for link in self._links]
        return [value, *worker_values]

    def broadcast_object(self, compute: Callable[[], Any]) -> Any:
        """Calls `compute` on the driver only, and returns its result on every rank. It travels as JSON."""
        if not self.is_driver:
            return self._links[0].commands.receive_json()
        value = compute()
        for link in self._links:
            link.commands.send_json(value)
        return value

    def send_command(self, command: bytes) -> None:
        """Sends a command from the driver to every worker."""
        self._num_commands += 1
        for link in self._links:
            link.commands.send(command)

    def receive_command(self) -> bytearray:
        """Waits on a worker for the driver's next command."""
        command = self._links[0].commands.receive()
        self._num_commands += 1
        return command

    def _barrier(self) -> None:
        self.gather_object(None)
        self.broadcast_object(lambda: None)

    # Failures.

    def check(self) -> None:
        """Raises if the ranks have stopped."""
        if self._is_forked_copy:
            raise LongstrideError(self.failure)
        if self.failure:
            raise LongstrideError(f"{self.failure}; all ranks have stopped")

    @contextmanager
    def collective_work(self, is_step: bool = True) -> Iterator[None]:
        """Wraps work that needs the other ranks, and binds the thread to this rank's cores meanwhile.

        An error in it stops all ranks. If another rank failed first, that rank's failure is raised in its place. With
        `is_step`, the watchdog also expects the ranks to make progress.
        """
        self.check()
        self._begin_work(expects_progress=is_step and self.is_driver)
        self._cpu_binding.bind()
        try:
            yield
        except BaseException as error:
            self._end_work()
            self._handle_error(error)
            raise
        finally:
            self._cpu_binding.unbind()
        self._end_work()
        self.check()  # a GPU whose waits were interrupted has computed nonsense

    def _begin_work(self, *, expects_progress: bool) -> None:
        self._is_working = True
        if self._watchdog:
            self._watchdog.expects_progress = expects_progress

    def _end_work(self) -> None:
        self._is_working = False
        if self._watchdog:
            self._watchdog.expects_progress = False

    def _handle_error(self, error: BaseException) -> None:
        """Stops all ranks for an error on this one, or raises the failure of another rank that caused the error."""
        if not self._links:
            self.check()
            return

        rank = self.parallel.rank
        if isinstance(error, SystemExit):  # as on SIGTERM, which is no rank's fault
            self._stop_peers(failure_message=None)
            self.failure = self.failure or f"rank {rank} has exited"
            return

        is_own_error = isinstance(error, LongstrideError | KeyboardInterrupt)
        if not is_own_error:
            self._has_failed.wait(ROOT_CAUSE_WAIT_SECONDS)
        if self._has_failed.is_set():
            self.check()
            return

        description = str(error) if is_own_error else repr(error)
        failure = Failure(f"rank {rank} failed: {description}")
        if not self.is_driver:
            self._exit_worker(failure, error)
        self._record_failure(failure)

    def _start_watchdog(self) -> Watchdog:
        # Ctrl-Z or a debugger pauses only the driver. Workers that it spawned can wait for it without a timeout,
        # because their sockets close if it dies.
        is_spawned_worker = not self.is_driver and not self.placement.is_under_torchrun
        return Watchdog(
            self._links,
            self._timeout_seconds,
            self._get_progress,
            self._on_watchdog_end,
            allows_silence=is_spawned_worker,
        )

    def _get_progress(self) -> Progress:
        num_collectives = sum(group.count_collectives() for group in self._groups)
        return Progress(self._num_commands, num_collectives)

    def _on_watchdog_end(self, failure: Failure | None) -> None:
        if not self.is_driver:
            self._exit_worker(failure)
        self._record_failure(failure or Failure("another rank has exited"))
        self.on_failure()

        # A collective that waits for a lost rank cannot be left, except by ending the process.
        deadline = time.monotonic() + GRACE_SECONDS
        while self._is_working and not self.is_loading:
            if time.monotonic() > deadline:
                _exit_process(failure, should_log=True)
            time.sleep(_POLL_SECONDS / 2)

    def _record_failure(self, failure: Failure | None) -> None:
        """Stops the workers, on the driver. The first failure is the one that is kept."""
        with self._failure_lock:
            if failure and not self.failure:
                self.failure = failure.message
            self._has_failed.set()
            self._stop_peers(self.failure)

    def _exit_worker(self, failure: Failure | None, error: BaseException | None = None) -> NoReturn:
        if failure is None:
            _exit_process(None, should_log=False)

        if self._watchdog:
            self._watchdog.stop(failure.message)
        if error is not None and not isinstance(error, LongstrideError):
            log.error("%s", failure.message, exc_info=error)
        # A spawned worker shares the driver's terminal, so it leaves the report to the driver, unless that is gone.
        _exit_process(failure, should_log=self.placement.is_under_torchrun or failure.is_peer_lost)

    # Shutdown.

    def close(self) -> None:
        if self.parallel.tp_size == 1 or self._is_forked_copy:
            return

        self._stop_peers(failure_message=None)
        if self._watchdog:
            self._watchdog.join()
        for link in self._links:
            link.close()
        self._links = []
        self._watchdog = None

        # A GPU that is stuck could block the cleanup for ever.
        cleanup_thread = threading.Thread(target=self.cleanup.close, daemon=True)
        try:
            cleanup_thread.start()
            cleanup_thread.join(GRACE_SECONDS)
        except RuntimeError:  # no thread can start while the interpreter exits
            self.cleanup.close()

    def detach_after_fork(self) -> None:
        """Leaves the ranks to the parent, in a forked child. The child's sockets would hide the parent's death."""
        self._is_forked_copy = True
        self.failure = "this process is a fork of the one that started the ranks, and cannot use them"
        for link in self._links:
            link.close()

    def _stop_peers(self, failure_message: str | None) -> None:
        """Ends every wait for this rank, and kills the workers that it spawned. They hold nothing worth waiting for."""
        self.is_interrupted = True
        if self._watchdog:
            self._watchdog.stop(failure_message)
        for link in self._links:
            link.interrupt()
            if link.process:
                link.process.kill()
                link.process.wait()
        for group in self._groups:
            group.interrupt()


def _exit_process(failure: Failure | None, *, should_log: bool) -> NoReturn:
    if failure is None:
        os._exit(0)
    if should_log:
        log.error("error: %s; all ranks have stopped", failure.message)
    os._exit(1)


_instances: weakref.WeakSet[RankCoordinator] = weakref.WeakSet()


def _detach_all_after_fork() -> None:
    for ranks in _instances:
        ranks.detach_after_fork()


os.register_at_fork(after_in_child=_detach_all_after_fork)
