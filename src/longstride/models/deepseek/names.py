"""DeepSeek's own tensor names, which the model code uses, and how transformers' names map onto them."""

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.models.decoder import DecoderNames
from longstride.models.layers.mlp import MlpSpec
from longstride.models.layers.moe import MoENames

DECODER_NAMES = DecoderNames(embedding="embed", head="head", norm="norm", layers="layers")
MOE_NAMES = MoENames(
    expert=MlpSpec(gate="w1", up="w3", down="w2"),
    shared_expert="shared_experts",
    shared_expert_gate=None,
)

_VISION_TENSORS = ("vision.", "aligner.", "image_", ".bias_vl")

# These replacements are applied in order.
_FROM_TRANSFORMERS = {
    "embed_tokens.": "embed.",
    "lm_head.": "head.",
    "hc_head.hc_": "hc_head_",
    ".attn_hc.": ".hc_attn_",
    ".ffn_hc.": ".hc_ffn_",
    ".input_layernorm.": ".attn_norm.",
    ".post_attention_layernorm.": ".ffn_norm.",
    ".self_attn.": ".attn.",
    ".mlp.": ".ffn.",
    ".sinks": ".attn_sink",
    ".compressor.indexer.scorer.": ".indexer.",
    ".compressor.indexer.q_b_proj.": ".indexer.wq_b.",
    ".compressor.indexer.": ".indexer.compressor.",
    ".compressor.kv_norm.": ".compressor.norm.",
    ".compressor.gate_proj.": ".compressor.wgate.",
    ".attn.norm.": ".attn.kv_norm.",
    ".position_bias": ".ape",
    ".q_a_norm.": ".q_norm.",
    ".q_a_proj.": ".wq_a.",
    ".q_b_proj.": ".wq_b.",
    ".kv_proj.": ".wkv.",
    ".o_a_proj.": ".wo_a.",
    ".o_b_proj.": ".wo_b.",
    ".e_score_correction_bias": ".bias",
    ".gate_proj.": ".w1.",
    ".up_proj.": ".w3.",
    ".down_proj.": ".w2.",
}


def use_deepseek_names(checkpoint: Checkpoint) -> None:
    """Renames a checkpoint that transformers saved, and lets its vision tensors go unused."""
    checkpoint.rename(_to_deepseek_name)
    checkpoint.skip(*_VISION_TENSORS)


def _to_deepseek_name(name: str) -> str:
    name = name.removeprefix("model.")
    for old, new in _FROM_TRANSFORMERS.items():
        name = name.replace(old, new)
    return name
