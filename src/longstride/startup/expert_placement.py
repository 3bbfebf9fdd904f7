"""Decides which MoE layers run their routed experts on the host."""

from typing import TYPE_CHECKING, NamedTuple

from longstride.config.options import EngineOptions
from longstride.kernels.offload import SupportsHostExperts, choose_host_layers
from longstride.kernels.ops.core import Kernels
from longstride.kernels.select import create_cpu_kernels
from longstride.startup.capacity_plan import Notice

if TYPE_CHECKING:  # the C++ extension is optional on a GPU
    from longstride.kernels.cpu import CpuKernels


class ExpertPlacement(NamedTuple):
    """The MoE layers whose routed experts run on the host, and the kernels that run them."""

    layers: list[int]
    kernels: "CpuKernels | None"

    def describe_backends(self, kernels: Kernels) -> str:
        """Names the model's back end, and that of any experts on the host."""
        if self.kernels is None:
            return kernels.name
        num_layers = len(self.layers)
        noun = "layer" if num_layers == 1 else "layers"
        return f"{kernels.name} with the experts of {num_layers} {noun} on {self.kernels.name}"


def place_experts(
    options: EngineOptions, kernels: Kernels, num_moe_layers: int, num_threads: int, notice: Notice
) -> ExpertPlacement:
    """Follows --cpu-moe-layers as far as the model and the back end allow."""
    asked = options.cpu_moe_layers
    if not asked:
        return ExpertPlacement([], None)
    if num_moe_layers == 0 or not isinstance(kernels, SupportsHostExperts):
        reason = "the whole model is on the CPU" if num_moe_layers else "the model has no experts"
        notice("--cpu-moe-layers is ignored: %s", reason)
        return ExpertPlacement([], None)
    if asked > num_moe_layers:
        notice("--cpu-moe-layers lowered to %d, which is every layer that has experts", num_moe_layers)

    layers = choose_host_layers(num_moe_layers, asked)
    host = create_cpu_kernels(kernels.dtype, num_threads, options.cpu_isa, ", which --cpu-moe-layers needs,")
    return ExpertPlacement(layers, host)
