"""Reads the config of a DFlash or DSpark drafter, in any of its published layouts, and checks it against the target."""

import logging
from typing import Any

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError
from longstride.kernels.ops.attention import AttentionMask
from longstride.models.decoder import Decoder
from longstride.speculation.drafters.additions import read_additions

log = logging.getLogger("longstride")

FILE = "the drafter's config.json"
FULL, SLIDING = "full_attention", "sliding_attention"
KINDS = {
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "Qwen3DSparkModel": "dspark",
    "DSparkDraftModel": "dspark",
}

# Keys that change the maths, and the only values that are implemented.
NEUTRAL: dict[str, tuple[object, ...]] = {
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

# The other keys that `dflash_config` may hold. It is the drafter's own, so an unknown one may well change the maths.
KNOWN = {"block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "sample_from_anchor"}
KNOWN |= {"causal", "is_causal", "layer_types", "sliding_window", "use_swa", "swa_window_size", "draft_vocab_size"}
KNOWN |= {"conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k", "markov_rank", "markov_head_type"}
KNOWN |= {"enable_confidence_head", "confidence_head_with_markov", "confidence_head_alpha", "num_anchors"}


def read_block_config(source: ModelSource) -> ModelConfig:
    """One flat config, whose `kind` is one of the values of KINDS."""
    source.require("config.json")
    top = source.json("config.json")
    if "speculators_model_type" in top:
        config = ModelConfig(_nested(top, "transformer_layer_config") | _present(top), FILE)
        config.expect("speculators_model_type", *sorted(set(KINDS.values())))
        kind, defaults = top["speculators_model_type"], {"sample_from_anchor": False}
        if "aux_hidden_state_layer_ids" in config.values:
            config.values["target_layer_ids"] = [layer - 1 for layer in _integers(config, "aux_hidden_state_layer_ids")]
    else:
        config = ModelConfig(top | _nested(top, "dflash_config"), FILE)
        names = top.get("architectures")
        kind = KINDS.get(str(names[0])) if isinstance(names, list) and names else None
        if kind is None:
            raise config.refuse("architectures", f"one of {', '.join(KINDS)}")
        kind = "dspark" if config.values.get("projector_type") == "dspark" else kind
        defaults = {"sample_from_anchor": kind == "dspark"}
    config.values = defaults | config.values | {"kind": kind}

    read_additions(config)  # a newer format is named before whatever else it may have changed
    for key, values in NEUTRAL.items():
        config.expect(key, *values)
    for key in sorted(_nested(top, "dflash_config").keys() - KNOWN - NEUTRAL.keys()):
        log.warning("%s has the unknown key dflash_config.%s; if it matters, few drafts will be accepted", FILE, key)
    if source.find("mask_embedding.pt"):
        raise LongstrideError(f"{source.name} has a mask_embedding.pt, which is not supported; use another drafter")
    return config


def check_fit(config: ModelConfig, target: Decoder) -> None:
    hidden = target.build.hidden_size
    sizes = {"hidden_size": hidden, "target_hidden_size": hidden, "vocab_size": target.vocab_size}
    for key, size in (sizes | {"num_target_layers": target.num_layers}).items():
        if config.size(key, size) != size:
            raise _misfit(f"its {key} is {config.size(key)} and the target's {size}")
    mask = config.values.get("mask_token_id")
    if type(mask) is not int:
        raise config.refuse("mask_token_id", "a token id")
    if not 0 <= mask < target.vocab_size:
        raise _misfit(f"its mask_token_id is {mask} and the target has {target.vocab_size} tokens")
    if config.size("draft_vocab_size", target.vocab_size) > target.vocab_size:
        raise _misfit(
            f"its draft_vocab_size is {config.size('draft_vocab_size')} and the target's {sizes['vocab_size']}"
        )


def read_taps(config: ModelConfig, target: Decoder) -> list[int]:
    """The target layers whose outputs the drafter reads; -1 is the embedding."""
    if "target_layer_ids" in config.values:
        taps = _integers(config, "target_layer_ids")
    elif (count := config.size("num_hidden_layers")) == 1:
        taps = [target.num_layers // 2]
    else:  # early drafters spread theirs evenly from layer 1 to the third last
        taps = [round(1 + index * (target.num_layers - 4) / (count - 1)) for index in range(count)]
    if not all(-1 <= tap < target.num_layers for tap in taps):
        raise _misfit(f"it reads layers {taps} and the target has {target.num_layers}")
    return taps


def read_masks(config: ModelConfig) -> list[AttentionMask]:
    """Full layers see the whole block, and sliding ones are causal, unless the config says otherwise."""
    count = config.size("num_hidden_layers")
    slides = config.flag("use_sliding_window") and "sliding_window" in config.values
    first_sliding = config.values.get("max_window_layers", 28) if slides else count  # as in a Qwen3 config
    kinds = config.layer_types([FULL if i in range(first_sliding) else SLIDING for i in range(count)], FULL, SLIDING)
    if SLIDING in kinds and not config.flag("use_swa"):
        config.expect("use_sliding_window", True)  # where it is false, engines disagree on whether the window holds
    all_slide = config.flag("use_swa") and SLIDING not in kinds
    window_key = "swa_window_size" if "swa_window_size" in config.values else "sliding_window"
    sliding_is_causal = not config.flag("sliding_window_non_causal", "speculators_model_type" in config.values)
    return [
        AttentionMask(
            causal=config.flag("is_causal", config.flag("causal", kind == SLIDING and sliding_is_causal)),
            sliding_window=config.size(window_key) if all_slide or kind == SLIDING else 0,
        )
        for kind in kinds
    ]


def _integers(config: ModelConfig, key: str) -> list[int]:
    values = config.values[key]
    if not isinstance(values, list) or not values or any(type(value) is not int for value in values):
        raise config.refuse(key, "a list of layer numbers")
    return values


def _nested(top: dict[str, Any], key: str) -> dict[str, Any]:
    nested = top.get(key) or {}
    if not isinstance(nested, dict):
        raise ModelConfig(top, FILE).refuse(key, "an object")
    return _present(nested)


def _present(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _misfit(difference: str) -> LongstrideError:
    return LongstrideError(f"the drafter does not fit this model: {difference}; use a drafter trained for it")
