"""Expert offloading: routed experts that stay in host memory while the rest of their model is on a GPU."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from longstride.kernels.weights import Weight

if TYPE_CHECKING:  # the GPU back end must load where the C++ extension is not built
    from longstride.kernels.cpu import CpuKernels


@dataclass(kw_only=True)
class HostWeight(Weight):
    """A routed experts' weight in host memory, with the CPU back end that packed it and will run it."""

    kernels: "CpuKernels"
    layer_id: int  # which of the model's MoE layers it belongs to; the ids rise in the order in which layers run


class SupportsHostExperts:
    """Marks a back end whose `fused_moe` accepts experts that are `HostWeight`s."""

    def refresh_host_routers(self) -> None:
        """Renews any copies that the host has of those layers' routing tables, after the weights have changed."""


def choose_host_layers(num_layers: int, num_requested: int) -> list[int]:
    """Chooses the layers to offload. They are spread evenly, since the host prepares for one while the GPU works."""
    num_offloaded = min(num_requested, num_layers)
    return [index * num_layers // num_offloaded for index in range(num_offloaded)]
