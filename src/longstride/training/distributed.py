"""Data parallelism over the processes that torchrun started, or over this one alone."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.parallel.launch import find_rank_placement
from longstride.platform.cores import count_usable_cores
from longstride.platform.gpus import find_gpu_platform
from longstride.platform.memory import host_memory

Value = TypeVar("Value")


class World:
    """The processes of a run. Each holds the whole target and drafter.

    Only the leader, rank 0, touches the run's folder or decides anything by the clock.
    """

    def __init__(self, device: str) -> None:
        world_size = int(os.environ.get("WORLD_SIZE", 1))
        place = find_rank_placement(world_size)
        self.rank = place.rank
        self.size = world_size if place.is_under_torchrun else 1
        self.is_leader = self.rank == 0
        self._local_size = place.local_world_size if place.is_under_torchrun else 1
        self.num_cores = max(1, count_usable_cores() // self._local_size)

        # Several processes may share a GPU to tokenize and generate, but only one of them trains on it.
        self.gpus = find_gpu_platform(device)
        num_devices = self.gpus.api.device_count() if self.gpus else self._local_size
        self.is_trainer = place.local_rank < num_devices
        self.max_processes_per_device = math.ceil(self._local_size / num_devices)

        # Only gradients travel between devices. Everything else goes by the host, and so never waits for a GPU.
        self._host_group: Any = None
        self._gradient_group: Any = None
        self._is_distributed = self.size > 1
        if self._is_distributed:
            if self.gpus:
                self.gpus.api.set_device(place.local_rank % num_devices)
            dist.init_process_group("gloo")

    def close(self) -> None:
        if self._is_distributed:
            dist.destroy_process_group()

    def shrink_to_trainers(self) -> None:
        """Leaves only the trainers in the world. Every process calls this, and the others use the world no more."""
        trainer_ranks = [rank for rank, is_trainer in enumerate(self.all_gather(self.is_trainer)) if is_trainer]
        if len(trainer_ranks) > 1:
            with _explain_lost_process():
                self._host_group = dist.new_group(trainer_ranks)
                self._gradient_group = self._host_group
                if self.gpus:
                    self._gradient_group = dist.new_group(trainer_ranks, backend=self.gpus.dist_backend)
        self.rank = sum(rank < self.rank for rank in trainer_ranks)
        self.size = len(trainer_ranks)

    def free_memory(self) -> int:
        """Returns the free bytes of this process's GPU, or its share of the host's."""
        if self.gpus:
            device = torch.device(self.gpus.device_type, self.gpus.api.current_device())
            return self.gpus.memory(device).free
        return host_memory().free // self._local_size

    def all_gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            with _explain_lost_process():
                dist.all_gather_object(values, value, self._host_group)
        return values

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums the tensor over all processes, in place."""
        if self.size > 1:
            with _explain_lost_process():
                dist.all_reduce(tensor, group=self._gradient_group)

    def run_on_leader(self, function: Callable[[], Value]) -> Value:
        """Calls `function` on the leader. Every process gets its result, or raises its error."""
        if self.size == 1:
            return function()

        outcome: list[Any] = [None]
        if self.is_leader:
            try:
                outcome = [function()]
            except LongstrideError as error:
                outcome = [error]
        with _explain_lost_process():
            dist.broadcast_object_list(outcome, 0, self._host_group)

        result: Value = outcome[0]
        if isinstance(result, LongstrideError):
            raise result
        return result


@contextmanager
def _explain_lost_process() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        first_line = str(error).partition("\n")[0]
        raise LongstrideError(f"lost another process ({first_line}); run the command again to resume") from None
