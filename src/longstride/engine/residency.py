"""What an engine needs from start-up in order to change its weights, and to give up its memory for a while."""

from typing import Protocol

from longstride.engine.model_runner import ModelRunner
from longstride.engine.protocol import UpdateWeights
from longstride.engine.transfers import Transfers


class Residency(Protocol):
    """Manages what a rank keeps on its device. A method that raises `LongstrideError` may be called again."""

    def update_weights(self, command: UpdateWeights, runner: ModelRunner | None) -> None:
        """Overwrites the weights on every rank, or raises and changes nothing. No step may be in flight."""

    def check_can_sleep(self) -> None: ...

    def offload_weights(self) -> None:
        """Moves the weights from a GPU to host memory. No captured step may be left, since their addresses change."""

    def restore_weights(self) -> None: ...

    def start_runner(self) -> tuple[ModelRunner, Transfers | None]:
        """Allocates the caches and captures the steps again, as start-up did."""
