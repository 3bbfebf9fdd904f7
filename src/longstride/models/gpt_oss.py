"""gpt-oss: attention with sinks, in every other layer over a short window, and experts with biases and a clamp."""

import torch
from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.weights import SWIGLU_OAI_ALPHA, Activation, Weight
from longstride.models.decoder import Decoder, pair_layers
from longstride.models.layers.attention import Attention, read_layer_types, read_mask
from longstride.models.layers.base import Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.moe import MoE, load_routed_experts, load_router, read_num_experts
from longstride.models.layers.rope import read_rope
from longstride.parallel.state import ShardRange


def build(config: ModelConfig, loader: Loader) -> Decoder:
    config.expect("swiglu_alpha", SWIGLU_OAI_ALPHA)
    for key in ("rope_theta", "rope_scaling"):  # transformers' defaults for them differ from other families'
        if "rope_parameters" not in config.values and key not in config.values:
            raise config.error_for(key, "the model's RoPE settings")

    builder = ModelBuilder(config, loader, default_eps=1e-5)
    head_dim = builder.read_head_dim("head_dim", 64)
    rope = read_rope(config, head_dim)
    layer_types = read_layer_types(config, lambda index: index % 2 == 0)
    has_bias = config.get_bool("attention_bias", True)
    loader.checkpoint.mark_transposed(".experts.gate_up_proj", ".experts.down_proj")

    def build_attention(layer_index: int, prefix: str) -> Layer:
        mask = read_mask(config, layer_types[layer_index], rope)
        return Attention(builder, prefix, head_dim, mask=mask, qkv_bias=has_bias, o_bias=has_bias, has_sinks=True)

    def build_moe(layer_index: int, prefix: str) -> Layer:
        gate_up, down = _load_experts(builder, f"{prefix}.mlp")
        gate_up.activation = Activation.SWIGLU_OAI
        gate_up.swiglu_limit = config.get_float("swiglu_limit", 7)
        router = load_router(builder, f"{prefix}.mlp.router", bias=True)
        return MoE(builder, prefix, MoEWeights(router, gate_up, down))

    return Decoder(builder, rope, pair_layers(builder, build_attention, build_moe))


def _load_experts(builder: ModelBuilder, prefix: str) -> tuple[Weight, Weight]:
    """Loads this rank's shard of the experts. Published files interleave the gate and up rows, and GGUF parts them."""
    loader = builder.loader
    name = f"{prefix}.experts"
    experts = builder.parallel.split_experts(read_num_experts(builder.config))
    intermediate_size = builder.config.get_size("intermediate_size")
    channels = builder.parallel.split_expert_channels(intermediate_size)
    [own] = channels.ranges

    def load_bias(projection: str, width: int) -> Tensor:
        return loader.float_tensor(f"{name}.{projection}_bias", experts, width)

    if loader.checkpoint.has(f"{name}.0.gate_proj.weight"):
        gate_up, down = load_routed_experts(builder, prefix, intermediate_size)
        gate_bias = load_bias("gate_proj", intermediate_size)
        up_bias = load_bias("up_proj", intermediate_size)
    else:
        gate_rows = range(2 * own.start, 2 * own.stop, 2)
        up_rows = range(2 * own.start + 1, 2 * own.stop, 2)
        rows = ShardRange(2 * intermediate_size, (gate_rows, up_rows))
        gate_up = loader.experts([f"{name}.gate_up_proj"], experts, rows, builder.hidden_size, gated=True)
        down = loader.experts([f"{name}.down_proj"], experts, builder.hidden_size, channels)
        gate_bias, up_bias = load_bias("gate_up_proj", 2 * intermediate_size).view(experts.size, -1, 2).unbind(2)

    # The experts may be in host memory. Only the rank with the first channels adds the bias of the summed outputs.
    own_biases = [bias[:, own.start : own.stop] for bias in (gate_bias, up_bias)]
    gate_up.bias = torch.cat(own_biases, dim=1).flatten().to(gate_up.data.device)
    down_bias = load_bias("down_proj", builder.hidden_size)
    if own.start == 0:
        down.bias = down_bias.flatten().to(down.data.device)
    return gate_up, down
