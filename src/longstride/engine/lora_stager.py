"""Copies adapters to the device, and tells each step which token uses which."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from longstride.engine.capacity import Capacity
from longstride.engine.input_broadcast import InputBroadcast, Operation
from longstride.engine.protocol import LoraAdapter, LoraMatrix, LoraModule
from longstride.kernels.layout import Row
from longstride.kernels.ops.lora import NO_LORA, RANK_MULTIPLE, LoraOps, LoraPair
from longstride.models.layers.lora_target import LoraTarget
from longstride.parallel.state import ShardRange

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def allocated_rank(max_rank: int) -> int:
    return math.ceil(max_rank / RANK_MULTIPLE) * RANK_MULTIPLE


class LoraStager:
    """Allocates the adapters' room in every target. Each rank gets a whole adapter, and keeps its own shard."""

    def __init__(
        self, ops: LoraOps, targets: Sequence[LoraTarget], broadcast: InputBroadcast, capacity: Capacity
    ) -> None:
        max_rank = allocated_rank(capacity.max_lora_rank)
        for target in targets:
            part_sizes = [shard.size for shard in target.out_shards.values()]
            target.lora = ops.new_lora(target.weight, part_sizes, capacity.max_loras, max_rank)

        self.indices = torch.full((capacity.max_batch_tokens,), NO_LORA, dtype=torch.int32, device=ops.device)
        self._broadcast = broadcast
        self._table = broadcast.register(self.indices)
        self._load_adapter = partial(_load_adapter, ops, targets)
        broadcast.register_with_attachment(Operation.LOAD_ADAPTER, LoraAdapter, self._load_adapter)

        self._slot_indices = [NO_LORA] * capacity.num_slots
        self._loaded_digests: dict[int, bytes] = {}  # by LoRA index
        self._staged_indices: list[int] = []

    def admit(self, slot: int, index: int, adapter: LoraAdapter | None) -> None:
        self._slot_indices[slot] = index
        if adapter and self._loaded_digests.get(index) != adapter.digest:
            self._broadcast.launch_with_attachment(Operation.LOAD_ADAPTER, index, adapter, self._load_adapter)
            self._loaded_digests[index] = adapter.digest

    def has_adapters(self, rows: Sequence[Row]) -> bool:
        return any(self._slot_indices[row.slot] != NO_LORA for row in rows)

    def stage(self, rows: Sequence[Row], max_tokens: int) -> None:
        """Uploads the LoRA indices of a step in a tier of that size."""
        indices = [self._slot_indices[row.slot] for row in rows for _ in range(row.length)]
        indices.extend(NO_LORA for _ in range(len(indices), max_tokens))
        if indices != self._staged_indices:
            self._broadcast.upload_row(self._table, 0, np.array(indices, np.int32))
            self._staged_indices = indices

    def reset(self) -> None:
        """Forgets what the device holds, since an exception may have cut a copy short."""
        self._loaded_digests = {}
        self._staged_indices = []


def _load_adapter(ops: LoraOps, targets: Sequence[LoraTarget], index: int, adapter: LoraAdapter) -> None:
    for target in targets:
        pairs: list[LoraPair | None] = []
        for name, out_shard in target.out_shards.items():
            module = adapter.modules.get(name)
            pairs.append(_shard_module(ops, module, out_shard, target.in_shard) if module else None)
        assert target.lora
        ops.pack_lora(target.lora, index, pairs)


def _shard_module(ops: LoraOps, module: LoraModule, out_shard: ShardRange, in_shard: ShardRange) -> LoraPair:
    """Where ranks split the inputs, each adds B times its share of A x, and the layer's all-reduce sums those."""
    a = _to_device(ops, module.a).view(module.rank, in_shard.total)
    b = _to_device(ops, module.b).view(out_shard.total, module.rank)
    return LoraPair(_select_rows(a.T, in_shard).T, _select_rows(b, out_shard), module.scale)


def _to_device(ops: LoraOps, matrix: LoraMatrix) -> Tensor:
    return torch.frombuffer(matrix.data, dtype=_DTYPES[matrix.dtype]).to(ops.device).to(ops.dtype)


def _select_rows(matrix: Tensor, shard: ShardRange) -> Tensor:
    slices = [matrix[rows.start : rows.stop : rows.step] for rows in shard.ranges]
    return slices[0] if len(slices) == 1 else torch.cat(slices)
