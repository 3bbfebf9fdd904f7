"""DeepSeek's routing: by the root of a softplus, or in the first layers by token id."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from longstride.models.deepseek.names import MATRICES
from longstride.models.layers import ModelBuilder
from longstride.models.moe import MoE, load_moe_weights


def new_experts(build: ModelBuilder, layer: str, hashed: bool = False) -> MoE:
    config, name = build.config, f"{layer}.ffn"
    count, width = config.size("n_routed_experts"), config.size("moe_intermediate_size")
    mixture = load_moe_weights(build, name, width, shared_width=width, matrices=MATRICES, shared=("shared_experts",))
    assert mixture.shared
    limit = math.inf if config.values.get("swiglu_limit") == 0 else config.number("swiglu_limit", 10)
    mixture.up.swiglu_limit = mixture.shared[0].swiglu_limit = limit
    mixture.down.output_scale = config.number("routed_scaling_factor", 1.5)
    if hashed:
        build.loader.checkpoint.skip(f"{name}.gate.bias")  # releases with vision have one, for images
        mixture = replace(mixture, hash_table=_table(build, f"{name}.gate.tid2eid", count, mixture.top_k))
    else:
        mixture = replace(mixture, correction_bias=build.loader.float_tensor(f"{name}.gate.bias", count))
    return MoE(build, layer, replace(mixture, softplus=True), "ffn_norm")


def _table(build: ModelBuilder, name: str, experts: int, top: int) -> Tensor:
    loader = build.loader
    table = loader.indices(name, build.config.size("vocab_size"), top)
    if loader.checkpoint.random:
        table = torch.arange(table.numel()).view_as(table) % experts
    if table.min() < 0 or table.max() >= experts:
        raise loader.checkpoint.tensors.refuse(name, f"names an expert outside 0 to {experts - 1}")
    loader.nbytes += 4 * table.numel()
    return table.to(loader.kernels.device, torch.int32)
