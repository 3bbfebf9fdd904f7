"""DeepSeek-V4's MoE layer, which routes by sqrt(softplus(score)) or, in the first layers, by token id."""

import math
from dataclasses import replace

from longstride.checkpoint.config import ModelConfig
from longstride.kernels.ops.moe import Scoring
from longstride.models.deepseek.names import MOE_NAMES
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.moe import MoE, load_moe_weights


def build_deepseek_moe(builder: ModelBuilder, prefix: str, *, hash_routing: bool = False) -> MoE:
    """Builds the MoE of one decoder layer. With `hash_routing`, a stored table names each token id's experts."""
    config = builder.config
    loader = builder.loader
    name = f"{prefix}.ffn"
    num_experts = config.get_size("n_routed_experts")
    intermediate_size = config.get_size("moe_intermediate_size")
    weights = load_moe_weights(
        builder, name, intermediate_size, shared_intermediate_size=intermediate_size, names=MOE_NAMES
    )

    assert weights.shared_expert
    shared_gate_up, _ = weights.shared_expert
    swiglu_limit = _read_swiglu_limit(config)
    shared_gate_up.swiglu_limit = swiglu_limit
    weights.gate_up.swiglu_limit = swiglu_limit
    weights.down.output_scale = config.get_float("routed_scaling_factor", 1.5)

    hash_table = None
    correction_bias = None
    if hash_routing:
        loader.checkpoint.skip(f"{name}.gate.bias")  # releases with vision have one, for image tokens
        table_shape = (config.get_size("vocab_size"), weights.router.top_k)
        hash_table = loader.index_table(f"{name}.gate.tid2eid", table_shape, num_experts)
    else:
        correction_bias = loader.float_tensor(f"{name}.gate.bias", num_experts)

    router = replace(
        weights.router, scoring=Scoring.SQRT_SOFTPLUS, correction_bias=correction_bias, hash_table=hash_table
    )
    return MoE(builder, prefix, replace(weights, router=router), norm_name="ffn_norm")


def _read_swiglu_limit(config: ModelConfig) -> float:
    if config.values.get("swiglu_limit") == 0:  # which means no limit
        return math.inf
    return config.get_float("swiglu_limit", 10)
