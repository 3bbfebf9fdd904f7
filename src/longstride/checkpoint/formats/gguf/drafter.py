"""Rebuilds the config.json of a DFlash, DFlash2 or DSpark drafter, which all have the architecture `dflash` in GGUF."""

from typing import Any

from longstride.checkpoint.formats.gguf.header import Header
from longstride.checkpoint.settings import Settings, without_nulls
from longstride.checkpoint.tensors import Shape

# These are passed on as they are, and the drafter checks them.
_COPIED_KEYS = {
    "block_size": "block_size",
    "sample_from_anchor": "sample_from_anchor",
    "is_causal": "attention.causal",
    "conv_kernel_size": "conv_kernel_size",
    "conv_group_size": "conv_group_size",
    "selector_rank": "selector_rank",
    "selector_top_k": "selector_top_k",
    "output_multiplier": "logit_scale",
    "input_embedding_scale": "embedding_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_value_scale": "attention.value_scale",
}
_MAX_TARGET_LAYERS = 2**12


def read_drafter_settings(header: Header, metadata: Settings) -> dict[str, Any]:
    """Returns the keys that a drafter has beside those of its Qwen3 layers."""
    shapes = {entry.name: entry.shape for entry in header.tensors}
    settings = {key: metadata.get(gguf_key) for key, gguf_key in _COPIED_KEYS.items()}
    settings["mask_token_id"] = header.metadata.get("tokenizer.ggml.mask_token_id")

    # GGUF names the layer whose input is read, and config.json the one whose output is.
    target_layers = metadata.get_indices("target_layers", below=_MAX_TARGET_LAYERS)
    if not target_layers:
        raise metadata.error_for("target_layers", "the target's layers that it reads")
    settings["target_layer_ids"] = [layer - 1 for layer in target_layers]

    if "d2t" in shapes:
        settings["draft_vocab_size"] = shapes["d2t"][0]
    if "selector_hidden.weight" in shapes:
        settings["architectures"] = ["DFlash2DraftModel"]
    elif "markov_w1.weight" in shapes or "sample_from_anchor" in metadata.values:
        settings["architectures"] = ["Qwen3DSparkModel"]
        settings |= _read_dspark_heads(shapes, metadata.get_size("embedding_length"))
    return without_nulls(settings | _read_sliding_window(metadata))


def _read_dspark_heads(shapes: dict[str, Shape], hidden_size: int) -> dict[str, Any]:
    """The converter takes only the plain Markov head, so the tensors' shapes tell everything."""
    heads: dict[str, Any] = {}
    if "markov_w1.weight" in shapes:
        heads["markov_rank"] = shapes["markov_w1.weight"][-1]
    if "conf_proj.weight" in shapes:
        heads["enable_confidence_head"] = True
        heads["confidence_head_with_markov"] = shapes["conf_proj.weight"][-1] > hidden_size
    return heads


def _read_sliding_window(metadata: Settings) -> dict[str, Any]:
    if not metadata.get("attention.sliding_window"):
        return {}
    pattern = metadata.get("attention.sliding_window_pattern")
    if not isinstance(pattern, list):
        raise metadata.error_for("attention.sliding_window_pattern", "true or false for each layer")
    return {
        "sliding_window": metadata.get_size("attention.sliding_window"),
        "use_sliding_window": True,
        "layer_types": ["sliding_attention" if is_sliding else "full_attention" for is_sliding in pattern],
    }
