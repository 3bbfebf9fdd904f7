"""The processes that train together: those that torchrun started, or this one alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.parallel.launch import find_place
from longstride.platform.cores import usable_cores
from longstride.platform.gpus import find_gpu_platform
from longstride.platform.memory import host_memory

Value = TypeVar("Value")


class Team:
    """Each holds the whole target and drafter. Only the leader touches the run's folder or reads the clock."""

    def __init__(self, device: str) -> None:
        place = find_place(size := int(os.environ.get("WORLD_SIZE", 1)))
        self.rank, self.size = place.rank, size if place.launched else 1
        self.leads = self.rank == 0
        self.gpus = gpus = find_gpu_platform(device)
        self._neighbours = place.local_size if place.launched else 1
        self.cores = max(1, usable_cores() // self._neighbours)
        self._joined = self.size > 1
        self._group: Any = None
        self._gradients: Any = None  # their group; everything else goes by the host, and so never waits for a GPU
        cards = gpus.api.device_count() if gpus else self._neighbours
        self.trains = place.local_rank < cards
        self.sharers = -(-self._neighbours // cards)  # the most processes on one card
        if self._joined:
            if gpus:
                gpus.api.set_device(place.local_rank % cards)
            dist.init_process_group("gloo")

    def close(self) -> None:
        if self._joined:
            dist.destroy_process_group()

    def keep_trainers(self) -> bool:
        """Whether this process stays. Several may share a card to tokenise and answer, but only one trains on it."""
        ranks = [rank for rank, trains in enumerate(self.gather(self.trains)) if trains]
        if len(ranks) > 1:
            with _together():
                self._group = dist.new_group(ranks)
                self._gradients = dist.new_group(ranks, backend=self.gpus.collectives) if self.gpus else self._group
        self.rank, self.size = sum(rank < self.rank for rank in ranks), len(ranks)
        return self.trains

    def free_memory(self) -> int:
        if self.gpus:
            return self.gpus.memory(torch.device(self.gpus.kind, self.gpus.api.current_device())).free
        return host_memory().free // self._neighbours

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            with _together():
                dist.all_gather_object(values, value, self._group)
        return values

    def decide(self, work: Callable[[], Value]) -> Value:
        """Runs on the leader. All get its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [work()]
            except LongstrideError as error:
                outcome = [error]
        with _together():
            dist.broadcast_object_list(outcome, 0, self._group)
        result: Value = outcome[0]
        if isinstance(result, LongstrideError):
            raise result
        return result

    def add(self, tensor: Tensor) -> None:
        """Sums it over the team, in place."""
        if self.size > 1:
            with _together():
                dist.all_reduce(tensor, group=self._gradients)


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise LongstrideError(f"lost another process ({cause}); run the command again to resume") from None
