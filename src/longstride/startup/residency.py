"""Updates a rank's weights while its engine runs, and moves them off its GPU while that sleeps."""

import gc
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage

from longstride.engine.input_broadcast import Operation
from longstride.engine.model_runner import ModelRunner
from longstride.engine.protocol import UpdateWeights
from longstride.engine.transfers import Transfers
from longstride.errors import LongstrideError, format_bytes
from longstride.platform.bulk_copy import bulk_copy
from longstride.platform.memory import host_memory
from longstride.startup.weight_updater import WeightUpdater

StartRunner = Callable[[], tuple[ModelRunner, Transfers | None]]


class HostBackup:
    """Holds the contents of tensors whose own memory is freed. The tensors and their views stay the same objects."""

    def __init__(self) -> None:
        self._saved: list[tuple[UntypedStorage, Tensor]] = []

    def __bool__(self) -> bool:
        return bool(self._saved)

    def save(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.nbytes():  # it is empty if another view of it came first
                backup = torch.empty(storage.nbytes(), dtype=torch.uint8)
                bulk_copy(backup, _as_bytes(storage))
                self._saved.append((storage, backup))
                storage.resize_(0)

    def restore(self) -> None:
        while self._saved:
            storage, backup = self._saved[-1]
            storage.resize_(backup.nbytes)
            bulk_copy(_as_bytes(storage), backup)
            self._saved.pop()


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class RankResidency:
    """Implements `Residency`."""

    def __init__(self, updater: WeightUpdater, start_runner: StartRunner, *, has_host_experts: bool) -> None:
        self._updater = updater
        self._start_runner = start_runner
        self._has_host_experts = has_host_experts
        self._kernels = updater.model.builder.loader.kernels
        self._has_workers = updater.ranks.parallel.tp_size > 1
        self._backup = HostBackup()

    def serve_updates(self, runner: ModelRunner) -> None:
        """Has a TP worker follow rank 0's updates."""
        updater = self._updater

        def update(_unused: int, command: UpdateWeights) -> None:
            updater.update(command)

        runner.broadcast.register_with_attachment(Operation.UPDATE_WEIGHTS, UpdateWeights, update)

    def update_weights(self, command: UpdateWeights, runner: ModelRunner | None) -> None:
        if self._has_workers and command.path is None:
            raise LongstrideError("the other ranks cannot read this process's tensors; save them, and give the folder")
        if self._backup:
            raise LongstrideError("the weights are asleep in host memory; wake them up first")

        with self._updater.ranks.collective_work(is_step=False):
            if runner:
                runner.broadcast.launch_with_attachment(Operation.UPDATE_WEIGHTS, 0, command, lambda *_: None)
            error = self._updater.update(command)
        if error:
            raise LongstrideError(error)

    def check_can_sleep(self) -> None:
        if self._has_workers or self._has_host_experts:
            raise LongstrideError("an engine with several ranks or with --cpu-moe-layers cannot sleep")
        num_bytes = sum(tensor.nbytes for tensor in self._gpu_tensors())
        if not self._backup and num_bytes > host_memory().free:
            raise LongstrideError(f"the weights need {format_bytes(num_bytes)} of host memory to sleep in; free some")

    def offload_weights(self) -> None:
        gc.collect()  # a cycle must not keep the caches or the graphs
        with self._updater.limit_threads():
            self._backup.save(self._gpu_tensors())
        self._kernels.release_memory()

    def restore_weights(self) -> None:
        try:
            with self._updater.limit_threads():
                self._backup.restore()
        except torch.OutOfMemoryError:
            raise _no_room_error("weights") from None

    def start_runner(self) -> tuple[ModelRunner, Transfers | None]:
        try:
            return self._start_runner()
        except (torch.OutOfMemoryError, MemoryError):
            raise _no_room_error("caches") from None

    def _gpu_tensors(self) -> list[Tensor]:
        return [tensor for tensor in self._updater.parameters.tensors() if not tensor.is_cpu]


def _no_room_error(what: str) -> LongstrideError:
    return LongstrideError(f"there is no room for the {what}; free the memory that was lent, and wake up again")
