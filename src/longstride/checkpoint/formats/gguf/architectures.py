"""The GGUF architectures that can be served, and how each maps to a model class of transformers."""

from dataclasses import dataclass, field

from longstride.checkpoint.formats.gguf import qwen4
from longstride.checkpoint.formats.gguf.header import Header
from longstride.errors import LongstrideError


@dataclass(frozen=True)
class Architecture:
    model_class: str
    model_type: str
    size_keys: dict[str, str]  # the GGUF key for each of config.json's integers that only some families have
    multiplier_keys: dict[str, str] = field(default_factory=dict)  # the same for Granite's floats
    moe_module: str = "mlp"
    router_module: str = "gate"
    has_permuted_qk: bool = False  # whether the converter interleaved the two halves of each head for RoPE
    is_hybrid: bool = False  # whether it has Gated DeltaNet layers, as Qwen3.5 does
    has_tiled_value_heads: bool = False  # whether the converter also reordered those layers' value heads
    has_mamba2: bool = False  # whether `mamba2` reads its settings, which also say whether it has experts
    is_drafter: bool = False
    # By GGUF's name, the tensors or modules of a layer that this family names in its own way.
    layer_names: dict[str, str] = field(default_factory=dict)
    top_level_names: dict[str, str] = field(default_factory=dict)  # the same outside the layers
    mtp_names: dict[str, str] = field(default_factory=dict)  # the same in the MTP block, as whole names
    mtp_moe_layer: str | None = None  # the layer that holds the MTP block's MoE, if that is one of its own

    @property
    def is_moe(self) -> bool:
        return "expert_count" in self.size_keys.values()


_DENSE = {"intermediate_size": "feed_forward_length"}
_TOP_K = {"num_experts_per_tok": "expert_used_count"}
_MOE = _TOP_K | {"num_experts": "expert_count", "moe_intermediate_size": "expert_feed_forward_length"}
_SHARED_EXPERT = {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
_GDN = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_GPT_OSS_SIZES = {
    "num_local_experts": "expert_count",
    "intermediate_size": "expert_feed_forward_length",
    "sliding_window": "attention.sliding_window",
}
_GPT_OSS_NAMES = {
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_exps.bias": "mlp.experts.gate_proj_bias",
    "ffn_up_exps.bias": "mlp.experts.up_proj_bias",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}
_GEMMA4_NAMES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_QWEN3_NEXT_NAMES = {"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"}
_GRANITE_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_MAMBA2_NAMES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_GRANITE_MLP_NAMES = {"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "output_linear"}
_NEMOTRON_MIXER_NAMES = _MAMBA2_NAMES | {
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_output": "o_proj",
    "ffn_up": "up_proj",
    "ffn_down": "down_proj",
    "ffn_up_shexp": "shared_experts.up_proj",
    "ffn_down_shexp": "shared_experts.down_proj",
    "ffn_latent_down": "fc1_latent_proj",
    "ffn_latent_up": "fc2_latent_proj",
    "exp_probs_b.bias": "gate.e_score_correction_bias",
}

_GRANITE_HYBRID = Architecture(
    "GraniteMoeHybridForCausalLM",
    "granitemoehybrid",
    _DENSE,
    multiplier_keys=_GRANITE_MULTIPLIERS,
    moe_module="block_sparse_moe",
    router_module="router",
    has_permuted_qk=True,
    has_mamba2=True,
    layer_names={
        **{key: f"mamba.{name}" for key, name in _MAMBA2_NAMES.items()},
        **{key: f"shared_mlp.{name}" for key, name in _GRANITE_MLP_NAMES.items()},
        **{f"{key}_shexp": f"shared_mlp.{name}" for key, name in _GRANITE_MLP_NAMES.items()},
    },
)
_NEMOTRON_H = Architecture(
    "NemotronHForCausalLM",
    "nemotron_h",
    size_keys={},
    moe_module="mixer",
    has_permuted_qk=True,
    has_mamba2=True,
    layer_names={"attn_norm": "norm"} | {key: f"mixer.{name}" for key, name in _NEMOTRON_MIXER_NAMES.items()},
    top_level_names={"token_embd": "model.embeddings", "output_norm": "model.norm_f"},
    mtp_names={
        "nextn.eh_proj": "mtp.layers.0.eh_proj",
        "nextn.enorm": "mtp.layers.0.enorm",
        "nextn.hnorm": "mtp.layers.0.hnorm",
        "post_attention_norm": "mtp.layers.1.norm",
        "nextn.shared_head_norm": "mtp.layers.1.final_layernorm",
    },
    mtp_moe_layer="mtp.layers.1",
)

ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", "llama", _DENSE, has_permuted_qk=True),
    "mistral3": Architecture("Ministral3ForCausalLM", "ministral3", _DENSE, has_permuted_qk=True),
    "gpt-oss": Architecture(
        "GptOssForCausalLM", "gpt_oss", _TOP_K | _GPT_OSS_SIZES, router_module="router", layer_names=_GPT_OSS_NAMES
    ),
    "gemma4": Architecture(
        "Gemma4ForCausalLM",
        "gemma4_text",
        _DENSE,
        moe_module="",
        router_module="router.proj",
        layer_names=_GEMMA4_NAMES,
    ),
    "qwen2": Architecture("Qwen2ForCausalLM", "qwen2", _DENSE),
    "qwen3": Architecture("Qwen3ForCausalLM", "qwen3", _DENSE),
    "qwen3moe": Architecture("Qwen3MoeForCausalLM", "qwen3_moe", _MOE),
    "qwen3next": Architecture(
        "Qwen3NextForCausalLM",
        "qwen3_next",
        _GDN | _MOE | _SHARED_EXPERT,
        is_hybrid=True,
        layer_names=_QWEN3_NEXT_NAMES,
    ),
    "qwen35": Architecture(
        "Qwen3_5ForCausalLM", "qwen3_5_text", _GDN | _DENSE, is_hybrid=True, has_tiled_value_heads=True
    ),
    "qwen35moe": Architecture(
        "Qwen3_5MoeForCausalLM",
        "qwen3_5_moe_text",
        _GDN | _MOE | _SHARED_EXPERT,
        is_hybrid=True,
        has_tiled_value_heads=True,
    ),
    "qwen4exp": Architecture(
        "Qwen4ExpForCausalLM",
        "qwen4_exp_text",
        _GDN | _MOE | _SHARED_EXPERT | qwen4.SIZE_KEYS,
        is_hybrid=True,
        has_tiled_value_heads=True,
        layer_names=qwen4.LAYER_NAMES,
        top_level_names=qwen4.TOP_LEVEL_NAMES,
        mtp_names=qwen4.MTP_NAMES,
    ),
    "dflash": Architecture("DFlashDraftModel", "qwen3", _DENSE, is_drafter=True),
    "granitemoe": Architecture(
        "GraniteMoeForCausalLM",
        "granitemoe",
        _DENSE | _TOP_K | {"num_local_experts": "expert_count"},
        multiplier_keys=_GRANITE_MULTIPLIERS,
        moe_module="block_sparse_moe",
        router_module="router",
        has_permuted_qk=True,
    ),
    "granite": _GRANITE_HYBRID,  # with attention in every layer
    "granitehybrid": _GRANITE_HYBRID,
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
}


def architecture_name(header: Header) -> str:
    return str(header.metadata.get("general.architecture"))


def find_architecture(header: Header, file: str) -> Architecture:
    name = architecture_name(header)
    if name not in ARCHITECTURES:
        raise LongstrideError(
            f"{file} has the architecture {name}, which is not supported; use one of {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[name]
