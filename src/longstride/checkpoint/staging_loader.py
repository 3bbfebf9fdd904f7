"""Loads a second copy of a model's weights, beside those that are in use."""

import torch

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.offload_loader import OffloadLoader
from longstride.checkpoint.weights.packer import WeightPacker, WeightPlan
from longstride.kernels.weights import Weight
from longstride.platform.bulk_copy import bulk_to


class StagingLoader(OffloadLoader):
    """Loads as another loader did. Matrices beyond `device_bytes` are packed on the device, and kept on the host."""

    def __init__(self, original: OffloadLoader, checkpoint: Checkpoint, device_bytes: int) -> None:
        super().__init__(
            original.kernels,
            checkpoint,
            original.requested_quantization,
            original._kv_cache_dtype,
            original.parallel,
            host_kernels=original._host_kernels,
            offloaded_layers=original._offloaded_layers,
        )
        self._device_bytes = device_bytes

    def _load(self, plan: WeightPlan, packer: WeightPacker | None = None) -> Weight:
        weight = super()._load(plan, packer)
        if self.nbytes - self.host_bytes > self._device_bytes:
            weight.data = bulk_to(weight.data, torch.device("cpu"))
            weight.scales = None if weight.scales is None else weight.scales.cpu()
            weight.zeros = None if weight.zeros is None else weight.zeros.cpu()
        return weight
