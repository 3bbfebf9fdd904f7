"""Nemotron-H and Nemotron 3. Each layer is one of Mamba-2, attention without RoPE, an MLP or an MoE."""

from dataclasses import replace

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.ops.moe import MoEWeights, Scoring
from longstride.kernels.ops.recurrent import CONV_KERNEL_SIZE
from longstride.kernels.weights import Activation
from longstride.models.decoder import Decoder, DecoderLayer, DecoderNames, MtpSpec
from longstride.models.layers.attention import Attention
from longstride.models.layers.base import Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.latent_moe import LatentMoE
from longstride.models.layers.mamba2 import Mamba2, Mamba2Config
from longstride.models.layers.mlp import MLP, MlpSpec, load_mlp
from longstride.models.layers.moe import MoE, MoENames, load_routed_experts, load_router, read_num_experts
from longstride.models.layers.rope import no_rope

_SQUARED_RELU = MlpSpec(gate=None, activation=Activation.RELU2)
_MOE_NAMES = MoENames(fused_gate_up="experts.up_proj", expert=_SQUARED_RELU)

# A config has either a pattern with a symbol for each layer, or a list of these names.
_SYMBOLS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_MTP_PATTERN = "*E"


def build(config: ModelConfig, loader: Loader) -> Decoder:
    config.expect("mlp_hidden_act", "relu2")
    config.expect("block_configs", [])  # sizes that differ from layer to layer
    builder = ModelBuilder(config, loader, default_eps=config.get_float("layer_norm_epsilon", 1e-5))
    pattern = _read_pattern(config, "hybrid_override_pattern", "layers_block_type")
    config.values["num_hidden_layers"] = len(pattern)  # newer configs leave it out
    factories = {"M": _build_mamba, "*": _build_attention, "-": _build_mlp, "E": _build_moe}

    def build_layer(layer_index: int, prefix: str) -> DecoderLayer:
        build_sublayer = factories[pattern[layer_index]]
        return DecoderLayer([build_sublayer(builder, prefix)])

    root = "model" if loader.checkpoint.has("model.norm_f.weight") else "backbone"  # transformers may rename it
    names = DecoderNames(embedding=f"{root}.embeddings", norm=f"{root}.norm_f", layers=f"{root}.layers")
    mtp = MtpSpec(
        _build_mtp,
        embedding_norm="mtp.layers.0.enorm",
        hidden_norm="mtp.layers.0.hnorm",
        fc="mtp.layers.0.eh_proj",
        norm="mtp.layers.1.final_layernorm",
    )
    return Decoder(builder, no_rope(), build_layer, names, mtp)


def _read_pattern(config: ModelConfig, pattern_key: str, list_key: str, default: str | None = None) -> str:
    names = config.get(list_key)
    if names is not None:
        if not isinstance(names, list) or not names or any(str(name) not in _SYMBOLS for name in names):
            raise config.error_for(list_key, "a list of mamba, attention, mlp and moe")
        return "".join(_SYMBOLS[name] for name in names)

    pattern = config.get(pattern_key, default)
    if not isinstance(pattern, str) or not pattern or not set(pattern) <= set(_SYMBOLS.values()):
        raise config.error_for(pattern_key, "M, *, - or E for each layer")
    return pattern


def _build_mamba(builder: ModelBuilder, prefix: str) -> Layer:
    config = builder.config
    config.expect("conv_kernel", CONV_KERNEL_SIZE)
    config.expect("mamba_hidden_act", "silu", "swish")
    num_groups = config.get_size("n_groups", 8)
    mamba = Mamba2Config(
        num_heads=config.get_size("mamba_num_heads", multiple_of=num_groups),
        head_dim=builder.read_head_dim("mamba_head_dim"),
        num_groups=num_groups,
        state_size=builder.read_head_dim("ssm_state_size"),
        conv_bias=config.get_bool("use_conv_bias", True),
        proj_bias=config.get_bool("use_bias"),
    )
    return Mamba2(builder, f"{prefix}.mixer", f"{prefix}.norm", mamba)


def _build_attention(builder: ModelBuilder, prefix: str) -> Attention:
    builder.config.expect("attention_bias", False)
    return Attention(builder, prefix, builder.read_head_dim("head_dim", 128), name="mixer", norm_name="norm")


def _build_mlp(builder: ModelBuilder, prefix: str) -> Layer:
    return MLP(builder, prefix, _SQUARED_RELU, name="mixer", norm_name="norm")


def _build_moe(builder: ModelBuilder, prefix: str) -> Layer:
    config = builder.config
    config.expect("n_shared_experts", 1)
    name = f"{prefix}.mixer"
    latent_size = config.get_size("moe_latent_size") if config.get("moe_latent_size") else None

    router = load_router(builder, f"{name}.gate", renormalize=config.get_bool("norm_topk_prob", True))
    correction_bias = builder.loader.float_tensor(f"{name}.gate.e_score_correction_bias", read_num_experts(config))
    router = replace(router, scoring=Scoring.SIGMOID, correction_bias=correction_bias)

    up, down = load_routed_experts(builder, name, config.get_size("moe_intermediate_size"), _MOE_NAMES, latent_size)
    down.output_scale = config.get_float("routed_scaling_factor", 1)
    shared_size = config.get_size("moe_shared_expert_intermediate_size")
    shared_expert = load_mlp(builder, f"{name}.shared_experts", shared_size, _SQUARED_RELU)

    if latent_size:
        return LatentMoE(builder, prefix, MoEWeights(router, up, down), shared_expert)
    return MoE(builder, prefix, MoEWeights(router, up, down, shared_expert), norm_name="norm")


def _build_mtp(builder: ModelBuilder) -> tuple[Attention, Layer]:
    config = builder.config
    config.expect("num_nextn_predict_layers", 1)
    if _read_pattern(config, "mtp_hybrid_override_pattern", "mtp_layers_block_type", _MTP_PATTERN) != _MTP_PATTERN:
        key = "mtp_layers_block_type" if "mtp_layers_block_type" in config.values else "mtp_hybrid_override_pattern"
        raise config.error_for(key, "attention and then MoE")
    return _build_attention(builder, "mtp.layers.0"), _build_moe(builder, "mtp.layers.1")
