"""Refuses a config with a setting that changes the maths, unless the model's family has read that setting."""

from longstride.checkpoint.config import ModelConfig

# Settings that transformers, vLLM or SGLang act on in some family, and that leave no trace in the tensors.
# Each has the values at which it changes nothing.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # The stack
    "per_layer_config": ({},),
    "hidden_activation": ("silu", "swish"),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "final_logit_softcapping": (0,),
    # Attention and Gated DeltaNet
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "use_sliding_window": (False,),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": ({},),
    "attention_multiplier": (),
    "query_pre_attn_scalar": (),
    "attn_logit_softcapping": (0,),
    "clip_qkv": (),
    "attn_output_gate": (False,),
    "output_gate_type": ("silu", "swish"),
    "linear_allow_neg_eigval": (False,),
    # Positions
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "no_rope_layers": ([],),
    "llama_4_scaling": ({},),
    "llama_4_scaling_beta": (0,),
    "position_embedding_type": ("rope",),
    "alibi": (False,),
    # MLP and MoE
    "swiglu_limit": (0,),
    "scoring_func": ("softmax",),
    "routed_scaling_factor": (1,),
    "n_group": (1,),
    "topk_group": (1,),
}

_FULL_ATTENTION_NAMES = ("full_attention", "attention")


def refuse_unsupported(config: ModelConfig) -> None:
    """Checks the settings that the family did not read. Call it after the family has built its model from `config`."""
    _check_neutral_values(config)
    if "layer_types" not in config.used_keys:
        _check_layer_types(config)
    if "sliding_window" not in config.used_keys:
        _check_sliding_window(config)


def _check_neutral_values(config: ModelConfig) -> None:
    rope_section = config.values.get("rope_scaling") or config.values.get("rope_parameters") or {}
    unread_keys = [key for key in NEUTRAL_VALUES if key not in config.used_keys]
    for section in (config, ModelConfig(rope_section, config.file)):
        for key in unread_keys:
            section.expect(key, *NEUTRAL_VALUES[key])


def _check_layer_types(config: ModelConfig) -> None:
    layer_types = config.get("layer_types", [])
    if not isinstance(layer_types, list) or any(name not in _FULL_ATTENTION_NAMES for name in layer_types):
        raise config.error_for("layer_types", "full_attention in every layer")


def _check_sliding_window(config: ModelConfig) -> None:
    """A window changes nothing if it is switched off, or as long as the longest context."""
    if not config.get_bool("use_sliding_window", True):
        return
    max_length = config.get_size("max_position_embeddings")
    if config.values.get("sliding_window") and config.get_size("sliding_window") < max_length:
        raise config.error_for("sliding_window", "none")
