"""Routed experts that stay in host memory while the rest of their model is on a GPU."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from longstride.kernels.weights import Weight

if TYPE_CHECKING:
    from longstride.kernels.cpu import CpuKernels


@dataclass(kw_only=True)
class HostWeight(Weight):
    """The `up` or `down` of a `MoEWeights`, packed by the CPU back end that is to run it."""

    kernels: "CpuKernels"


def host_layers(layers: int, asked: int) -> list[int]:
    """Which layers go to the host. They are spread evenly, since the host prepares for one while the card works."""
    asked = min(asked, layers)
    return [index * layers // asked for index in range(asked)]


class Offloading:
    """Marks a back end whose `fused_moe` takes a mixture of `HostWeight`s."""
