"""Granite 4: Granite-MoE with Mamba-2 in most layers, a shared expert, and often no RoPE or no routed experts."""

from dataclasses import replace

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.ops.recurrent import CONV_KERNEL_SIZE
from longstride.models.decoder import Decoder, DecoderLayer
from longstride.models.granite_moe import build_attention, build_decoder, load_experts, scale_residual
from longstride.models.layers.base import Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.mamba2 import Mamba2, Mamba2Config
from longstride.models.layers.mlp import MLP, MlpSpec, load_mlp
from longstride.models.layers.moe import MoE
from longstride.models.layers.rope import no_rope, read_rope

_MAMBA_TYPES = ("mamba", "linear_attention")
_ATTENTION_TYPES = ("attention", "full_attention")
_SHARED_MLP = MlpSpec(merged_gate_up="input_linear", down="output_linear")


def build(config: ModelConfig, loader: Loader) -> Decoder:
    config.expect("normalization_function", "rmsnorm")
    config.expect("position_embedding_type", "nope", "rope")
    builder = ModelBuilder(config, loader)
    default_types = [_MAMBA_TYPES[0]] * config.get_size("num_hidden_layers")
    layer_types = config.get_layer_types(default_types, *_MAMBA_TYPES, *_ATTENTION_TYPES)

    def build_layer(layer_index: int, prefix: str) -> DecoderLayer:
        build_mixer = _build_mamba if layer_types[layer_index] in _MAMBA_TYPES else build_attention
        return DecoderLayer([build_mixer(builder, prefix), _build_feed_forward(builder, prefix)])

    has_rope = config.get("position_embedding_type") == "rope"
    rope = read_rope(config, builder.read_llama_head_dim()) if has_rope else no_rope()
    return build_decoder(builder, rope, build_layer)


def _build_mamba(builder: ModelBuilder, prefix: str) -> Layer:
    config = builder.config
    config.expect("mamba_d_conv", CONV_KERNEL_SIZE)
    num_groups = config.get_size("mamba_n_groups", 1)
    num_heads = config.get_size("mamba_n_heads", multiple_of=num_groups)
    if config.get("mamba_d_head", "auto") == "auto":
        config.values["mamba_d_head"] = config.get_size("mamba_expand", 2) * builder.hidden_size // num_heads

    mamba = Mamba2Config(
        num_heads=num_heads,
        head_dim=builder.read_head_dim("mamba_d_head"),
        num_groups=num_groups,
        state_size=builder.read_head_dim("mamba_d_state"),
        conv_bias=config.get_bool("mamba_conv_bias", True),
        proj_bias=config.get_bool("mamba_proj_bias"),
    )
    layer = Mamba2(builder, f"{prefix}.mamba", f"{prefix}.input_layernorm", mamba)
    scale_residual(builder, layer.out_proj.weight)
    return layer


def _build_feed_forward(builder: ModelBuilder, prefix: str) -> Layer:
    shared_size = builder.config.get_size("shared_intermediate_size")
    if builder.config.get("num_local_experts") == 0:
        mlp = MLP(builder, prefix, _SHARED_MLP, name="shared_mlp", intermediate_size=shared_size)
        scale_residual(builder, mlp.down_proj.weight)
        return mlp

    gate_up, down = load_mlp(builder, f"{prefix}.shared_mlp", shared_size, _SHARED_MLP)
    scale_residual(builder, down)
    return MoE(builder, prefix, replace(load_experts(builder, prefix), shared_expert=(gate_up, down)))
