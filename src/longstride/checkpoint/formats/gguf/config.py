"""Rebuilds config.json from a GGUF file's header."""

import math
from collections import Counter
from typing import Any

import numpy as np

from longstride.checkpoint.formats.gguf.architectures import Architecture, architecture_name
from longstride.checkpoint.formats.gguf.drafter import read_drafter_settings
from longstride.checkpoint.formats.gguf.gemma4 import read_gemma4_settings, with_first_layers_sizes
from longstride.checkpoint.formats.gguf.header import Header, StringArray
from longstride.checkpoint.formats.gguf.mamba2 import normalize_metadata, read_granite_settings, read_nemotron_settings
from longstride.checkpoint.formats.gguf.qwen4 import read_qwen4_settings
from longstride.checkpoint.formats.gguf.rope import ReadTensor, read_rope_parameters
from longstride.checkpoint.settings import Settings
from longstride.checkpoint.tensors import TensorEntry
from longstride.errors import LongstrideError

_MAX_EXPERTS = 2**12
_COMMON_SIZE_KEYS = {
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
}
_CONFIG_DTYPES = {"F16": "float16", "F32": "float32"}


def build_config(header: Header, architecture: Architecture, file: str, read_tensor: ReadTensor) -> dict[str, Any]:
    """Returns the contents of config.json. `header` lists the tensors of all parts of the model."""
    metadata = _model_metadata(header, file)
    tensors = {entry.name: entry for entry in header.tensors}
    _check_supported(metadata, architecture, tensors)

    if architecture.model_type == "gemma4_text":
        common = _read_common_settings(header, with_first_layers_sizes(metadata), architecture, tensors)
        return common | read_gemma4_settings(metadata, tensors, read_tensor)

    if architecture.has_mamba2:
        metadata = normalize_metadata(metadata)
    config = _read_common_settings(header, metadata, architecture, tensors)
    if architecture.model_type == "nemotron_h":  # it has no RoPE
        return config | read_nemotron_settings(metadata, tensors, config["num_hidden_layers"])
    if architecture.model_type == "granitemoehybrid":
        config |= read_granite_settings(metadata, tensors, config["num_hidden_layers"])
    if architecture.model_type == "qwen4_exp_text":
        config |= read_qwen4_settings(metadata, tensors)

    rope_freqs = tensors.get("rope_freqs.weight")
    config["rope_parameters"] = read_rope_parameters(
        metadata, config["head_dim"], architecture, rope_freqs, read_tensor
    )
    if architecture.model_type == "gpt_oss":  # most of its files do not say
        config["rope_parameters"].setdefault("truncate", False)
    return config


def _read_common_settings(
    header: Header, metadata: Settings, architecture: Architecture, tensors: dict[str, TensorEntry]
) -> dict[str, Any]:
    """Returns all but RoPE's settings."""
    size_keys = _COMMON_SIZE_KEYS | architecture.size_keys
    config: dict[str, Any] = {key: metadata.get_size(gguf_key) for key, gguf_key in size_keys.items()}
    num_heads = config["num_attention_heads"]
    head_dim = metadata.get_size("attention.key_length", config["hidden_size"] // num_heads)

    # block_count includes the MTP layers.
    num_mtp_layers = metadata.get_size("nextn_predict_layers") if metadata.get_bool("nextn_predict_layers") else 0
    num_layers = metadata.get_size("block_count") - num_mtp_layers

    config |= {
        "architectures": [architecture.model_class],
        "model_type": architecture.model_type,
        "dtype": _main_dtype(header.tensors),
        "vocab_size": _vocab_size(header, tensors),
        "num_hidden_layers": num_layers,
        "num_key_value_heads": metadata.get_size("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "rms_norm_eps": metadata.get_float("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
    }
    if "num_experts" in config:
        config["norm_topk_prob"] = True
    if architecture.is_hybrid:
        config["linear_value_head_dim"] = metadata.get_size("ssm.inner_size") // config["linear_num_value_heads"]
        config["mtp_num_hidden_layers"] = num_mtp_layers
        config["layer_types"] = [_layer_type(tensors, layer) for layer in range(num_layers)]
    if architecture.is_drafter:
        config |= read_drafter_settings(header, metadata)
    if architecture.multiplier_keys:
        for key, gguf_key in architecture.multiplier_keys.items():
            config[key] = metadata.get_float(gguf_key, default=1)
        config["attention_multiplier"] = metadata.get_float("attention.scale", default=head_dim**-0.5)
    return config


def _model_metadata(header: Header, file: str) -> Settings:
    """Returns the metadata without the tokenizer's, and without the architecture's name in front of each key."""
    prefix = architecture_name(header) + "."
    values = {}
    for full_key, value in header.metadata.items():
        key = full_key.removeprefix(prefix)
        if not key.startswith("tokenizer."):
            values[key] = value.tolist() if isinstance(value, np.ndarray) else value
    return Settings(values, file)


def _check_supported(metadata: Settings, architecture: Architecture, tensors: dict[str, TensorEntry]) -> None:
    if architecture.is_drafter:
        metadata.expect("hyper_connection.count", 0)  # a drafter with DeepSeek-V4's layers
    else:
        metadata.expect("attention.causal", True)
        metadata.expect("pooling_type", 0)  # embedding models and rerankers are read only from safetensors
    metadata.expect("prism.hadamard.version")  # rotated weights, which need rotated activations
    if architecture.model_type != "ministral3":
        metadata.expect("attention.temperature_scale", 0)

    may_have_experts = architecture.model_type == "gemma4_text" or architecture.has_mamba2
    if not architecture.is_moe and not (may_have_experts and metadata.get("expert_count")):
        metadata.expect("expert_count", 0)
    elif metadata.get_size("expert_count") > _MAX_EXPERTS:
        raise metadata.error_for("expert_count", f"at most {_MAX_EXPERTS}")

    if "token_embd.weight" not in tensors and not architecture.is_drafter:
        raise LongstrideError(f"{metadata.file} has no tensor token_embd.weight; give the file of a whole model")
    if metadata.get_size("block_count") > len(tensors):
        raise metadata.error_for("block_count", f"no more layers than its {len(tensors)} tensors")


def _vocab_size(header: Header, tensors: dict[str, TensorEntry]) -> int | None:
    """A drafter may borrow its target's embedding, and then only its tokenizer tells."""
    if "token_embd.weight" in tensors:
        return tensors["token_embd.weight"].shape[0]
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    return sum(1 for _ in tokens) if isinstance(tokens, StringArray) else None


def _main_dtype(tensors: list[TensorEntry]) -> str:
    """Returns the dtype that most weights have, or bfloat16 if they are quantized."""
    numel_by_type: Counter[str] = Counter()
    for entry in tensors:
        numel_by_type[entry.dtype] += math.prod(entry.shape)
    [(main_type, _)] = numel_by_type.most_common(1)
    return _CONFIG_DTYPES.get(main_type, "bfloat16")


def _layer_type(tensors: dict[str, TensorEntry], layer: int) -> str:
    return "linear_attention" if f"blk.{layer}.ssm_out.weight" in tensors else "full_attention"
