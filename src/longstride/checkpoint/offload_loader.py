"""Loads a model with the routed experts of some layers in host memory, for `--cpu-moe-layers`."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.loader import Loader
from longstride.checkpoint.weights.packer import WeightPacker, WeightPlan
from longstride.kernels.offload import HostWeight
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import Weight
from longstride.parallel.state import ParallelState

if TYPE_CHECKING:  # the native extension is imported only if it is used
    from longstride.kernels.cpu import CpuKernels

_LAYER_PREFIX = re.compile(r".*?\.\d+\.")  # as in "model.layers.7."


class OffloadLoader(Loader):
    """Packs the routed experts of `offloaded_layers` with `host_kernels`, and everything else with `kernels`.

    `offloaded_layers` counts only layers with routed experts. A drafter's loader, which comes from `for_checkpoint`,
    keeps everything on the device.
    """

    def __init__(
        self,
        kernels: Kernels,
        checkpoint: Checkpoint,
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        parallel: ParallelState | None = None,
        is_dry_run: bool = False,
        host_kernels: "CpuKernels | None" = None,
        offloaded_layers: Collection[int] = (),
    ) -> None:
        super().__init__(kernels, checkpoint, quantization, kv_cache_dtype, parallel, is_dry_run=is_dry_run)
        self._host_kernels = host_kernels
        self._offloaded_layers = offloaded_layers
        self._expert_bytes: dict[str, int] = {}  # by the name of the layer

    @property
    def expert_bytes_by_layer(self) -> list[int]:
        """The bytes of each MoE layer's routed experts, which `nbytes` includes."""
        return list(self._expert_bytes.values())

    @property
    def host_bytes(self) -> int:
        """The bytes of the experts that have been loaded into host memory, which `nbytes` includes."""
        by_layer = enumerate(self._expert_bytes.values())
        return sum(num_bytes for index, num_bytes in by_layer if index in self._offloaded_layers)

    def _load_experts(self, plan: WeightPlan) -> Weight:
        layer_name = _layer_name(plan.readers[0].names[0])
        self._expert_bytes.setdefault(layer_name, 0)
        moe_layer_index = list(self._expert_bytes).index(layer_name)

        bytes_before = self.nbytes
        if self._host_kernels and moe_layer_index in self._offloaded_layers:
            weight = self._load_on_host(plan, self._host_kernels, moe_layer_index)
        else:
            weight = self._load(plan)
        self._expert_bytes[layer_name] += self.nbytes - bytes_before
        return weight

    def _load_on_host(self, plan: WeightPlan, host_kernels: "CpuKernels", layer_id: int) -> Weight:
        packer = WeightPacker(host_kernels, is_dry_run=self._is_dry_run)
        weight = self._load(plan, packer)
        return HostWeight(**vars(weight), kernels=host_kernels, layer_id=layer_id)


def _layer_name(weight_name: str) -> str:
    match = _LAYER_PREFIX.match(weight_name)
    assert match, f"the experts {weight_name} are in no numbered layer"
    return match[0]
