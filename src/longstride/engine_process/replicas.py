"""Data parallelism: the client of several engines that each hold the whole model, in processes of their own."""

import logging
import selectors
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from msgspec import structs

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.protocol import (
    Control,
    EngineError,
    EngineInfo,
    EngineOutput,
    EngineRequest,
    ErrorCode,
    Sleep,
    Stats,
    UpdateWeights,
)
from longstride.engine_process.client import OUTPUT_WAIT_SECONDS, EngineProcessClient
from longstride.engine_process.prefix_router import PrefixRouter
from longstride.engine_process.process import EngineProcess
from longstride.engine_process.replica_totals import merge_info, merge_stats, without_gauges
from longstride.errors import LongstrideError

log = logging.getLogger("longstride")

REPLICA_LOST = EngineError(ErrorCode.REPLICA_LOST, "the replica that ran the request has failed; send it again")


class ReplicaClient:
    """Implements `EngineClient`, and is driven as an `EngineProcessClient` is.

    A request goes to one replica, and any other command to all. A replica that fails ends its own requests with errors,
    and gets no more. The client itself fails with the last of them.
    """

    def __init__(self, processes: Sequence[EngineProcess], source: ModelSource, options: EngineOptions) -> None:
        """Waits until all have loaded the model. It raises the error of the first that cannot."""
        self._replicas = [EngineProcessClient(process, source, options, wait=False) for process in processes]
        try:
            _wait_until_ready(self._replicas)
            self._info = merge_info([replica.info for replica in self._replicas])
        except BaseException:
            for replica in self._replicas:
                replica.kill()
            raise

        dp_size = len(processes)
        self._router = PrefixRouter(
            dp_size,
            kv_cache_tokens=self._info.kv_cache_tokens // dp_size,
            max_running_requests=self._info.max_running_requests // dp_size,
        )
        self._live = dict(enumerate(self._replicas))  # by DP rank; it is replaced, not changed, since `stats` reads it
        self._unread_outputs: list[EngineOutput] = []
        self._control_ping: int | None = None  # it follows a `Control` whose answers are yet to be compared
        self._error: Exception | None = None

        self._selector = selectors.DefaultSelector()
        for replica in self._replicas:
            self._selector.register(replica, selectors.EVENT_READ)

    @property
    def info(self) -> EngineInfo:
        return self._info

    @property
    def busy(self) -> bool:
        return bool(self._unread_outputs) or any(replica.busy for replica in self._live.values())

    @property
    def last_answered_ping(self) -> int:
        """Every replica gets every ping, so they all count alike."""
        return min((replica.last_answered_ping for replica in self._live.values()), default=0)

    def fileno(self) -> int:
        """Returns a descriptor that is readable when any live replica's is."""
        return self._selector.fileno()

    def add(self, request: EngineRequest) -> None:
        if self._error:
            raise self._error
        num_open = {dp_rank: len(replica.open_ids) for dp_rank, replica in self._live.items()}
        self._live[self._router.route(request, num_open)].add(request)

    def abort(self, request_id: int) -> None:
        for replica in self._live.values():
            replica.abort(request_id)

    def abort_all(self) -> None:
        for replica in self._live.values():
            replica.abort_all()

    def flush_cache(self) -> None:
        self._router.clear()
        for replica in self._live.values():
            replica.flush_cache()

    def control(self, command: Control) -> None:
        if isinstance(command, UpdateWeights | Sleep):
            self._router.clear()
        for replica in self._live.values():
            replica.control(command)
        self._control_ping = self.ping()

    def ping(self) -> int:
        numbers = [replica.ping() for replica in self._live.values()]
        return max(numbers, default=1)

    def outputs(self) -> list[EngineOutput]:
        return self.poll_outputs(OUTPUT_WAIT_SECONDS)

    def poll_outputs(self, timeout: float = 0) -> list[EngineOutput]:
        """Returns all the replicas' outputs since the last call."""
        self._receive_outputs()
        if timeout and not self._unread_outputs:
            self._selector.select(timeout)
            self._receive_outputs()

        outputs = self._unread_outputs
        self._unread_outputs = []
        return outputs

    def run_idle_step(self) -> bool:
        """Returns False, since the engines take their idle steps by themselves."""
        return False

    def stats(self) -> Stats:
        live = {dp_rank: replica.stats() for dp_rank, replica in self._live.items()}
        lost = [without_gauges(replica.stats()) for rank, replica in enumerate(self._replicas) if rank not in live]
        return structs.replace(merge_stats([*live.values(), *lost]), by_replica=live)

    def check_health(self) -> None:
        self._receive_outputs()

    def on_failure(self, callback: Callable[[], object]) -> None:
        num_failures = count(1)

        def call_after_last() -> None:
            if next(num_failures) == len(self._replicas):
                callback()

        for replica in self._replicas:
            replica.on_failure(call_after_last)

    def close(self) -> None:
        """Closes the replicas side by side, since each may take seconds to finish its writes to the disk cache."""
        self._selector.close()
        with ThreadPoolExecutor(len(self._replicas)) as pool:
            list(pool.map(EngineProcessClient.close, self._replicas))

    def _receive_outputs(self) -> None:
        for dp_rank, replica in self._live.items():
            try:
                self._unread_outputs += replica.poll_outputs()
            except Exception as error:
                self._remove(dp_rank, error)
        if self._error:
            raise self._error
        if self._control_ping and self.last_answered_ping >= self._control_ping:
            self._control_ping = None
            self._remove_those_left_behind()

    def _remove_those_left_behind(self) -> None:
        """A replica that has refused what another has done would serve other weights, or sleep on for ever."""
        refusals = {dp_rank: replica.stats().control_error for dp_rank, replica in self._live.items()}
        if all(refusals.values()):
            return
        for dp_rank, refusal in refusals.items():
            if refusal:
                self._remove(dp_rank, LongstrideError(f"it refused a command that others have run: {refusal}"))

    def _remove(self, dp_rank: int, error: Exception) -> None:
        replica = self._live[dp_rank]
        self._live = {rank: other for rank, other in self._live.items() if rank != dp_rank}
        self._selector.unregister(replica)
        if not self._live:
            self._error = error
            return

        log.error("Replica %d has failed; serving with the other %d", dp_rank, len(self._live), exc_info=error)
        for request_id in replica.open_ids:
            self._unread_outputs.append(EngineOutput(request_id, [], finish_reason="error", error=REPLICA_LOST))
        threading.Thread(target=replica.close, name="longstride-replica-closer", daemon=True).start()


def _wait_until_ready(replicas: Sequence[EngineProcessClient]) -> None:
    """Takes them in the order in which they answer, so that an error does not wait for another's load."""
    with selectors.DefaultSelector() as loading:
        for dp_rank, replica in enumerate(replicas):
            loading.register(replica, selectors.EVENT_READ, data=dp_rank)

        while loading.get_map():
            for key, _ in loading.select():
                loading.unregister(key.fileobj)
                try:
                    replicas[key.data].wait_until_ready()
                except LongstrideError as error:
                    raise LongstrideError(f"replica {key.data}: {error}") from error
