"""Has every rank make the same transfers, each of its own shard, and tells rank 0 when all have ended one."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from longstride.cache.offload import commands
from longstride.cache.offload.host_cache import HostLayout
from longstride.cache.offload.worker import TransferWorker
from longstride.engine.input_broadcast import InputBroadcast
from longstride.parallel.ranks import RankCoordinator

OTHER_RANKS_WAIT_SECONDS = 0.0005  # between polls, once only other ranks are still copying

_DECODER: msgspec.msgpack.Decoder[commands.Command] = msgspec.msgpack.Decoder(commands.Command)


@dataclass(frozen=True, kw_only=True)
class OffloadPlan:
    """What start-up has decided for the host cache and the disk cache."""

    host: HostLayout | None
    has_free_memory: Callable[[], bool]  # whether the host cache may grow now
    min_pages: int  # that a load must spare the prefill, and that a prefix must have for its snapshot to be kept
    has_page_bytes: bool  # False if every layer has a window or a state, so that a snapshot is all of a prefix


class Transfers:
    """Every rank has one. Rank 0 calls `send`, `poll` and `wait`, and a TP worker `run_message`."""

    def __init__(
        self, plan: OffloadPlan, worker: TransferWorker, broadcast: InputBroadcast, ranks: RankCoordinator
    ) -> None:
        self.plan = plan
        self.worker = worker
        self._broadcast = broadcast
        self._ranks = ranks
        self._num_ranks = ranks.parallel.tp_size
        # By number, for the transfers that only some ranks have ended.
        self._num_finished_ranks: Counter[int] = Counter()
        self._failed_keys: defaultdict[int, set[bytes]] = defaultdict(set)

    def send(self, command: commands.Command) -> None:
        self._send_to_workers(command)
        self.worker.run(command)
        if isinstance(command, commands.Reset):
            self._num_finished_ranks.clear()
            self._failed_keys.clear()

    def poll(self) -> dict[int, set[bytes]]:
        """Returns the transfers that have now ended on all ranks, each with the keys that failed on any."""
        self._send_to_workers(commands.Poll())
        finished = {}
        for report in self._gather_reports():
            for number, failed_keys in report:
                self._failed_keys[number].update(map(bytes.fromhex, failed_keys))
                self._num_finished_ranks[number] += 1
                if self._num_finished_ranks[number] == self._num_ranks:
                    del self._num_finished_ranks[number]
                    finished[number] = self._failed_keys.pop(number)
        return finished

    def wait(self, number: int, seconds: float) -> None:
        """Returns when it is worth polling for a transfer again, and after that long at the latest."""
        has_waited = self.worker.wait(number, seconds)
        if not has_waited:
            time.sleep(OTHER_RANKS_WAIT_SECONDS)

    def run_message(self, message: bytes) -> None:
        command = _DECODER.decode(message)
        if isinstance(command, commands.Poll):
            self._gather_reports()
        else:
            self.worker.run(command)

    def _send_to_workers(self, command: commands.Command) -> None:
        if self._num_ranks > 1:
            self._broadcast.send_message(msgspec.msgpack.encode(command))

    def _gather_reports(self) -> list[list[tuple[int, list[str]]]]:
        finished = self.worker.take_finished()
        report = [(number, [key.hex() for key in keys]) for number, keys in finished.items()]
        return self._ranks.gather_object(report)
