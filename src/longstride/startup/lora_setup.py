"""Sizes the room that an engine keeps for LoRA adapters."""

from typing import NamedTuple

import torch

from longstride.config.lora import DEFAULT_MAX_LORA_RANK, DEFAULT_MAX_LORAS
from longstride.config.options import EngineOptions
from longstride.engine.capacity import Capacity
from longstride.engine.lora_stager import allocated_rank
from longstride.engine.protocol import LoraInfo, ModuleShape
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.lora import LoraOps
from longstride.models.decoder import Decoder


class LoraPlan(NamedTuple):
    """All zeros for an engine that takes no adapters."""

    max_loras: int = 0
    max_rank: int = 0
    nbytes: int = 0  # of the adapters, and of the float32 sums of a step's widest GEMM


def plan_lora(options: EngineOptions, kernels: Kernels, model: Decoder) -> LoraPlan:
    """`model` may be a dry run."""
    if not options.serves_adapters:
        return LoraPlan()
    kernels.require(LoraOps)
    max_loras = options.max_loras or DEFAULT_MAX_LORAS
    max_rank = options.max_lora_rank or DEFAULT_MAX_LORA_RANK

    elements_per_rank = 0
    max_out_features = 0
    for target in model.builder.lora_targets:
        weight = target.weight
        elements_per_rank += len(target.out_shards) * weight.in_features + weight.out_features
        max_out_features = max(max_out_features, weight.out_features)

    adapter_bytes = elements_per_rank * allocated_rank(max_rank) * kernels.dtype.itemsize
    max_tokens = options.chunked_prefill_size or kernels.default_max_batch_tokens
    sums_bytes = min(max_tokens, model.max_model_len) * max_out_features * torch.float32.itemsize
    return LoraPlan(max_loras, max_rank, max_loras * adapter_bytes + sums_bytes)


def describe_lora_support(model: Decoder, capacity: Capacity) -> LoraInfo | None:
    if not capacity.max_loras:
        return None
    modules = {}
    for target in model.builder.lora_targets:
        for name, out_shard in target.out_shards.items():
            modules[name] = ModuleShape(out_shard.total, target.in_shard.total)
    return LoraInfo(max_loras=capacity.max_loras, max_rank=capacity.max_lora_rank, modules=modules)
