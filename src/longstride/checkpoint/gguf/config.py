"""The config.json that a GGUF file's settings stand for."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.gguf.header import Header
from longstride.checkpoint.tensors import Entry
from longstride.errors import LongstrideError

MOST_EXPERTS = 2**12
LLAMA3_CONTEXT = 8192


class Architecture(NamedTuple):
    name: str  # in transformers, like `model_type`
    model_type: str
    sizes: dict[str, str]  # config.json's key for each of the family's own
    mlp: str = "mlp"
    paired_rotary: bool = False  # whether the converter put the rows that turn together side by side
    hybrid: bool = False


_SIZES = {
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
}
_DENSE = {"intermediate_size": "feed_forward_length"}
_TOP = {"num_experts_per_tok": "expert_used_count"}
_EXPERTS = _TOP | {"num_experts": "expert_count", "moe_intermediate_size": "expert_feed_forward_length"}
_DELTA = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_SHARED = {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_YARN = {
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
_DTYPES = {"F16": "float16", "F32": "float32"}

ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", "llama", _DENSE, paired_rotary=True),
    "qwen3": Architecture("Qwen3ForCausalLM", "qwen3", _DENSE),
    "qwen3moe": Architecture("Qwen3MoeForCausalLM", "qwen3_moe", _EXPERTS),
    "qwen35": Architecture("Qwen3_5ForCausalLM", "qwen3_5_text", _DELTA | _DENSE, hybrid=True),
    "qwen35moe": Architecture("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", _DELTA | _EXPERTS | _SHARED, hybrid=True),
    "granitemoe": Architecture(
        "GraniteMoeForCausalLM",
        "granitemoe",
        _DENSE | _TOP | {"num_local_experts": "expert_count"},
        "block_sparse_moe",
        paired_rotary=True,
    ),
}


def architecture_name(header: Header, file: str) -> str:
    name = str(header.settings.get("general.architecture"))
    if name not in ARCHITECTURES:
        raise LongstrideError(
            f"{file} has the architecture {name}, which is not supported; use one of {', '.join(ARCHITECTURES)}"
        )
    return name


def read_config(header: Header, file: str) -> tuple[Architecture, dict[str, Any]]:
    name = architecture_name(header, file)
    architecture, tensors = ARCHITECTURES[name], {entry.name: entry for entry in header.tensors}
    own = {key.removeprefix(f"{name}."): value for key, value in header.settings.items()}
    short = {key: value for key, value in own.items() if not key.startswith("tokenizer.")}
    settings = ModelConfig({k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in short.items()}, file)
    settings.expect("attention.causal", True)
    settings.expect("prism.hadamard.version")  # rotated weights, which need rotated inputs
    if "expert_count" not in architecture.sizes.values():
        settings.expect("expert_count", 0)
    elif settings.size("expert_count") > MOST_EXPERTS:
        raise settings.refuse("expert_count", f"at most {MOST_EXPERTS}")
    if "token_embd.weight" not in tensors:
        raise LongstrideError(f"{file} has no tensor token_embd.weight; give the file of a whole model")
    if settings.size("block_count") > len(tensors):
        raise settings.refuse("block_count", f"no more layers than its {len(tensors)} tensors")

    config: dict[str, Any] = {key: settings.size(stored) for key, stored in (_SIZES | architecture.sizes).items()}
    head_size = settings.size("attention.key_length", config["hidden_size"] // config["num_attention_heads"])
    drafting = settings.size("nextn_predict_layers") if settings.flag("nextn_predict_layers") else 0
    config |= {
        "architectures": [architecture.name],
        "model_type": architecture.model_type,
        "dtype": _dtype(header.tensors),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": settings.size("block_count") - drafting,
        "num_key_value_heads": settings.size("attention.head_count_kv", config["num_attention_heads"]),
        "head_dim": head_size,
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "rope_parameters": _rope(settings, head_size, architecture, tensors.get("rope_freqs.weight")),
    }
    if "num_experts" in config:
        config["norm_topk_prob"] = True
    if architecture.hybrid:
        config["linear_value_head_dim"] = settings.size("ssm.inner_size") // config["linear_num_value_heads"]
        config["mtp_num_hidden_layers"] = drafting
        config["layer_types"] = [
            "linear_attention" if f"blk.{index}.ssm_out.weight" in tensors else "full_attention"
            for index in range(config["num_hidden_layers"])
        ]
    if name == "granitemoe":
        config |= {key: settings.number(stored, 1) for key, stored in _MULTIPLIERS.items()}
        config["attention_multiplier"] = settings.number("attention.scale", head_size**-0.5)
    return architecture, config


def _dtype(tensors: list[Entry]) -> str:
    weights: Counter[str] = Counter()
    for entry in tensors:
        weights[entry.dtype] += math.prod(entry.shape)
    return _DTYPES.get(weights.most_common(1)[0][0], "bfloat16")


def _rope(settings: ModelConfig, head_size: int, architecture: Architecture, divisors: Entry | None) -> dict[str, Any]:
    theta, turned = settings.number("rope.freq_base", 1e4), settings.size("rope.dimension_count", head_size)
    settings.expect("rope.scaling.type", "none", *(() if divisors else ("linear", "yarn")))
    settings.expect("rope.scale_linear", 0, 1)
    settings.expect("rope.scaling.attn_factor", 1)
    settings.expect("rope.scaling.yarn_log_multiplier", 0)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    if architecture.hybrid:
        rope["partial_rotary_factor"] = turned / head_size
        rope["mrope_section"] = settings.integers("rope.dimension_sections", head_size)[:3] or [turned // 2, 0, 0]
    else:
        settings.expect("rope.dimension_count", head_size)
    if divisors:
        return rope | _llama3(divisors, theta, turned)
    kind, factor = settings.values.get("rope.scaling.type", "linear"), settings.values.get("rope.scaling.factor")
    if kind == "none" or not factor:
        return rope
    stated = {key: settings.values.get(f"rope.scaling.{stored}") for key, stored in _YARN.items() if kind == "yarn"}
    return rope | {"rope_type": kind, "factor": factor} | {k: v for k, v in stated.items() if v is not None}


def _llama3(entry: Entry, theta: float, turned: int) -> dict[str, Any]:
    """The file has only what divides each frequency, from which the settings of Llama 3's scaling are found again."""
    problem = f"tensor {entry.name} of {entry.file} holds a scaling of RoPE other than Llama 3's; use another model"
    if (entry.dtype, entry.shape) != ("F32", (turned // 2,)):
        raise LongstrideError(problem)
    divisors = np.fromfile(entry.file, np.float32, turned // 2, offset=entry.offset).astype(float)
    if not (np.isfinite(divisors) & (divisors >= 1)).all():
        raise LongstrideError(problem)
    if (factor := float(divisors.max())) == 1:
        return {}
    turns = LLAMA3_CONTEXT / math.tau / theta ** (np.arange(0, turned, 2) / turned)
    kept = (factor / divisors - 1) / (factor - 1)  # rises evenly with the turns, from 0 at `few` to 1 at `many`
    few, many, between = 1.0, 4.0, (kept > 0) & (kept < 1)
    if between.sum() > 1:
        slope, start = np.polyfit(kept[between], turns[between], 1)
        few, many = float(f"{start:.5g}"), float(f"{start + slope:.5g}")
    if not (few < many and np.allclose(((turns - few) / (many - few)).clip(0, 1), kept, atol=1e-4)):
        raise LongstrideError(problem)
    limits = {"low_freq_factor": few, "high_freq_factor": many, "original_max_position_embeddings": LLAMA3_CONTEXT}
    return {"rope_type": "llama3", "factor": factor} | limits
