"""The options that split a model over several ranks."""

from dataclasses import dataclass
from typing import Literal

from longstride.config.fields import PositiveInt, option
from longstride.errors import LongstrideError

_MAX_SUGGESTED_DCP_SIZE = 1024  # an absurd --tp-size must not make its error slow


@dataclass(frozen=True, kw_only=True)
class ParallelOptions:
    """Sizes tensor parallelism (TP), decode context parallelism (DCP) and expert parallelism (EP)."""

    tp_size: PositiveInt = option(
        1,
        "The tensor-parallel size: how many ranks split the heads and channels.",
        aliases=("tensor_parallel_size", "tensor_parallel", "tp"),
    )
    dcp_size: PositiveInt = option(
        1,
        "The decode-context-parallel size: how many of those ranks also split the KV cache by position.",
        aliases=("decode_context_parallel_size",),
    )
    dcp_comm_backend: Literal["a2a", "ag_rs"] = option(
        "a2a",
        "How DCP ranks merge their attention: by all-to-all, or by all-gather and reduce-scatter.",
    )
    ep_size: PositiveInt = option(
        1,
        "The expert-parallel size: into how many groups the ranks fall, each with routed experts of its own.",
        aliases=("expert_parallel_size", "ep"),
    )
    disable_custom_all_reduce: bool = option(
        False,
        "Send even small steps' collectives through NCCL, and none through the GPUs' peer memory.",
    )
    watchdog_timeout: PositiveInt = option(
        120,
        "The seconds after which a silent or stuck rank stops all ranks.",
    )

    def _check_dcp_size(self) -> None:
        if self.tp_size % self.dcp_size == 0:
            return

        largest = min(self.tp_size, _MAX_SUGGESTED_DCP_SIZE)
        divisors = [str(size) for size in range(1, largest + 1) if self.tp_size % size == 0]
        raise LongstrideError(
            f"--dcp-size {self.dcp_size} does not divide --tp-size {self.tp_size}; "
            f"use --dcp-size {' or '.join(divisors)}, or a --tp-size that is a multiple of {self.dcp_size}"
        )
