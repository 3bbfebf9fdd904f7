"""Reads the config of a DFlash or DSpark drafter, in any of its published layouts, and checks it against the target."""

import logging
from typing import Any

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.settings import without_nulls
from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError
from longstride.kernels.ops.attention import AttentionMask
from longstride.models.decoder import Decoder
from longstride.models.layers.attention import FULL_ATTENTION, SLIDING_ATTENTION
from longstride.speculation.drafters.extensions import read_extensions

log = logging.getLogger("longstride")

FILE_LABEL = "the drafter's config.json"
QWEN3_MAX_WINDOW_LAYERS = 28  # the default of a Qwen3 config

KIND_BY_ARCHITECTURE = {
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "Qwen3DSparkModel": "dspark",
    "DSparkDraftModel": "dspark",
}

# Keys that change the maths, and the only values that are implemented.
SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "model_type": ("qwen3", "llama", "speculators"),
    "input_embedding_scale": (1,),
    "output_multiplier": (1,),
    "logit_scale": (1,),
    "attention_value_scale": (1,),
    "shift_label": (False,),
    "pure_draft_prefix_len": (0,),
    "final_logit_softcapping": (0,),
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
    "attention_mode": ("gqa",),
    "projector_type": ("dspark",),
    "use_aux_hidden_state": (True,),
    "is_neox_style": (True,),
}

# The other keys that `dflash_config` may hold. It is the drafter's own, so an unknown key may well change the maths.
KNOWN_DFLASH_KEYS = {
    # The block
    "block_size",
    "mask_token_id",
    "target_layer_ids",
    "num_target_layers",
    "sample_from_anchor",
    "draft_vocab_size",
    "num_anchors",
    # Attention
    "causal",
    "is_causal",
    "layer_types",
    "sliding_window",
    "use_swa",
    "swa_window_size",
    # DFlash2
    "conv_kernel_size",
    "conv_group_size",
    "selector_rank",
    "selector_top_k",
    # DSpark
    "markov_rank",
    "markov_head_type",
    "enable_confidence_head",
    "confidence_head_with_markov",
    "confidence_head_alpha",
}


def read_block_config(source: ModelSource) -> ModelConfig:
    """Returns one flat config. Its added key `kind` is "dflash", "dflash2" or "dspark"."""
    source.require("config.json")
    stored = source.read_json("config.json")
    is_speculators = "speculators_model_type" in stored
    config = _flatten_speculators_layout(stored) if is_speculators else _flatten_dflash_layout(stored)

    read_extensions(config)  # a newer format is reported before whatever else it may have changed
    for key, values in SUPPORTED_VALUES.items():
        config.expect(key, *values)

    unknown_keys = _nested_object(stored, "dflash_config").keys() - KNOWN_DFLASH_KEYS - SUPPORTED_VALUES.keys()
    for key in sorted(unknown_keys):
        log.warning(
            "%s has the unknown key dflash_config.%s; if it matters, few drafts will be accepted", FILE_LABEL, key
        )
    if source.find("mask_embedding.pt"):
        raise LongstrideError(f"{source.name} has a mask_embedding.pt, which is not supported; use another drafter")
    return config


def check_fits_target(config: ModelConfig, target: Decoder) -> None:
    target_sizes = {
        "hidden_size": target.builder.hidden_size,
        "target_hidden_size": target.builder.hidden_size,
        "vocab_size": target.vocab_size,
        "num_target_layers": target.num_layers,
    }
    for key, target_size in target_sizes.items():
        size = config.get_size(key, target_size)
        if size != target_size:
            raise _mismatch_error(f"its {key} is {size} and the target's {target_size}")

    mask_token_id = config.values.get("mask_token_id")
    if type(mask_token_id) is not int:
        raise config.error_for("mask_token_id", "a token id")
    if not 0 <= mask_token_id < target.vocab_size:
        raise _mismatch_error(f"its mask_token_id is {mask_token_id} and the target has {target.vocab_size} tokens")

    draft_vocab_size = config.get_size("draft_vocab_size", target.vocab_size)
    if draft_vocab_size > target.vocab_size:
        raise _mismatch_error(f"its draft_vocab_size is {draft_vocab_size} and the target's {target.vocab_size}")


def read_target_layer_ids(config: ModelConfig, target: Decoder) -> list[int]:
    """Returns the target's layers whose outputs the drafter reads. Layer -1 is the embedding."""
    if "target_layer_ids" in config.values:
        layer_ids = _read_layer_ids(config, "target_layer_ids")
    else:
        layer_ids = _default_target_layer_ids(config.get_size("num_hidden_layers"), target.num_layers)
    if not all(-1 <= layer_id < target.num_layers for layer_id in layer_ids):
        raise _mismatch_error(f"it reads layers {layer_ids} and the target has {target.num_layers}")
    return layer_ids


def read_attention_masks(config: ModelConfig) -> list[AttentionMask]:
    """Returns each layer's mask. Unless the config says otherwise, sliding layers are causal and full ones are not."""
    layer_types = _read_layer_types(config)
    has_sliding_layers = SLIDING_ATTENTION in layer_types
    if has_sliding_layers and not config.get_bool("use_swa"):
        config.expect("use_sliding_window", True)  # where it is false, engines disagree on whether the window holds
    all_have_window = config.get_bool("use_swa") and not has_sliding_layers
    window_key = "swa_window_size" if "swa_window_size" in config.values else "sliding_window"
    is_speculators = "speculators_model_type" in config.values
    sliding_is_causal = not config.get_bool("sliding_window_non_causal", is_speculators)

    masks = []
    for layer_type in layer_types:
        is_sliding = layer_type == SLIDING_ATTENTION
        causal = config.get_bool("causal", is_sliding and sliding_is_causal)
        causal = config.get_bool("is_causal", causal)
        window = config.get_size(window_key) if is_sliding or all_have_window else 0
        masks.append(AttentionMask(causal=causal, sliding_window=window))
    return masks


def _flatten_speculators_layout(stored: dict[str, Any]) -> ModelConfig:
    """Reads the layout of the `speculators` library, which nests the layers' settings."""
    values = _nested_object(stored, "transformer_layer_config") | without_nulls(stored)
    config = ModelConfig(values, FILE_LABEL)
    config.expect("speculators_model_type", *sorted(set(KIND_BY_ARCHITECTURE.values())))
    config.values["kind"] = stored["speculators_model_type"]
    config.values.setdefault("sample_from_anchor", False)
    if "aux_hidden_state_layer_ids" in config.values:  # these count the embedding as layer 0
        layer_ids = _read_layer_ids(config, "aux_hidden_state_layer_ids")
        config.values["target_layer_ids"] = [layer_id - 1 for layer_id in layer_ids]
    return config


def _flatten_dflash_layout(stored: dict[str, Any]) -> ModelConfig:
    """Reads a transformers config, which may nest the drafter's own settings under `dflash_config`."""
    config = ModelConfig(stored | _nested_object(stored, "dflash_config"), FILE_LABEL)
    architectures = stored.get("architectures")
    kind = None
    if isinstance(architectures, list) and architectures:
        kind = KIND_BY_ARCHITECTURE.get(str(architectures[0]))
    if kind is None:
        raise config.error_for("architectures", f"one of {', '.join(KIND_BY_ARCHITECTURE)}")
    if config.values.get("projector_type") == "dspark":
        kind = "dspark"
    config.values["kind"] = kind
    config.values.setdefault("sample_from_anchor", kind == "dspark")
    return config


def _default_target_layer_ids(num_draft_layers: int, num_target_layers: int) -> list[int]:
    """Early drafters name no layers. They read one for each of their own, evenly from layer 1 to the third last."""
    if num_draft_layers == 1:
        return [num_target_layers // 2]
    span = num_target_layers - 4
    return [round(1 + index * span / (num_draft_layers - 1)) for index in range(num_draft_layers)]


def _read_layer_types(config: ModelConfig) -> list[str]:
    """Returns `layer_types`, with the default of a Qwen3 config."""
    num_layers = config.get_size("num_hidden_layers")
    full_layers = range(num_layers)
    if config.get_bool("use_sliding_window") and "sliding_window" in config.values:
        full_layers = range(config.values.get("max_window_layers", QWEN3_MAX_WINDOW_LAYERS))
    default = [FULL_ATTENTION if index in full_layers else SLIDING_ATTENTION for index in range(num_layers)]
    return config.get_layer_types(default, FULL_ATTENTION, SLIDING_ATTENTION)


def _read_layer_ids(config: ModelConfig, key: str) -> list[int]:
    layer_ids = config.values[key]
    if not isinstance(layer_ids, list) or not layer_ids or any(type(each) is not int for each in layer_ids):
        raise config.error_for(key, "a list of layer numbers")
    return layer_ids


def _nested_object(stored: dict[str, Any], key: str) -> dict[str, Any]:
    nested = stored.get(key) or {}
    if not isinstance(nested, dict):
        raise ModelConfig(stored, FILE_LABEL).error_for(key, "an object")
    return without_nulls(nested)


def _mismatch_error(difference: str) -> LongstrideError:
    return LongstrideError(f"the drafter does not fit this model: {difference}; use a drafter trained for it")
