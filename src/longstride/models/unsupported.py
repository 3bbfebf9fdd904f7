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


def refuse_unsupported(config: ModelConfig) -> None:
    """Comes after the family has built its model from `config`."""
    rope = config.values.get("rope_scaling") or config.values.get("rope_parameters") or {}
    unread = [key for key in NEUTRAL_VALUES if key not in config.used]
    for settings in (config, ModelConfig(rope, config.file)):
        for key in unread:
            settings.expect(key, *NEUTRAL_VALUES[key])
    if "layer_types" not in config.used:
        kinds = config.get("layer_types", [])
        if not isinstance(kinds, list) or any(kind not in ("full_attention", "attention") for kind in kinds):
            raise config.refuse("layer_types", "full_attention in every layer")
    if "sliding_window" not in config.used and config.flag("use_sliding_window", True):
        longest = config.size("max_position_embeddings")
        if config.values.get("sliding_window") and config.size("sliding_window") < longest:
            raise config.refuse("sliding_window", "none")
