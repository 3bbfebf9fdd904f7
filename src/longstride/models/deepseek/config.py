"""Reads the settings that DeepSeek's configs and transformers' spell differently, and refuses the unsupported ones."""

from typing import NamedTuple

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.ops.hyper_connections import MAX_STREAMS
from longstride.models.deepseek.names import use_deepseek_names
from longstride.models.layers.attention import SLIDING_ATTENTION
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.rope import Rope, read_rope

COMPRESSED_SPARSE_ATTENTION = "compressed_sparse_attention"
HEAVILY_COMPRESSED_ATTENTION = "heavily_compressed_attention"
_DEFAULT_COMPRESS_RATIOS = {SLIDING_ATTENTION: 0, COMPRESSED_SPARSE_ATTENTION: 4, HEAVILY_COMPRESSED_ATTENTION: 128}

# Settings that change the maths, and the only value of each that is implemented.
_REQUIRED_VALUES = {
    "attention_bias": False,
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "gate_temp": 1,
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
}


class AttentionType(NamedTuple):
    """The kind of attention in one layer of V4."""

    name: str
    compress_ratio: int


def create_builder(config: ModelConfig, loader: Loader) -> ModelBuilder:
    """Checks what V4 and V4.1 both need of the config and the options, and returns a builder."""
    for key, value in _REQUIRED_VALUES.items():
        config.expect(key, value)
    config.expect("topk_group", config.get("n_group", 1))  # every group of experts must be open to a token
    config.get_size("hidden_size", multiple_of=16)

    use_deepseek_names(loader.checkpoint)
    loader.checkpoint.skip(".k_scale", ".v_scale", ".kv_scale")  # an FP8 cache takes its scales from the norms
    return ModelBuilder(config, loader)


def has_fp8_cache(loader: Loader) -> bool:
    """Returns whether the compressed KV and the index keys are FP8. The window caches never are."""
    return loader.kv_scales("layers.0.attn") is not None


def read_num_streams(config: ModelConfig) -> int:
    """Reads the number of residual streams."""
    num_streams = config.get_size("hc_mult", 4)
    if num_streams > MAX_STREAMS:
        raise config.error_for("hc_mult", f"at most {MAX_STREAMS}")
    return num_streams


def read_compress_ratios(config: ModelConfig, supported: tuple[int, ...]) -> list[int]:
    """Reads each layer's compress ratio. The config may go on to list those of the draft layers."""
    num_layers = config.get_size("num_hidden_layers")
    listed = config.values.get("compress_ratios")
    ratios = listed[:num_layers] if isinstance(listed, list) else []
    if len(ratios) < num_layers or any(ratio not in supported for ratio in ratios):
        raise config.error_for("compress_ratios", f"one of {supported} for each of {num_layers} layers")

    config.used_keys.add("layer_types")  # it can only repeat what the ratios say
    return [int(ratio) for ratio in ratios]


def read_attention_types(config: ModelConfig) -> list[AttentionType]:
    """Reads the attention of each layer of V4, from transformers' layer_types or DeepSeek's compress_ratios."""
    if "layer_types" not in config.values:
        names_by_ratio = {ratio: name for name, ratio in _DEFAULT_COMPRESS_RATIOS.items()}
        ratios = read_compress_ratios(config, supported=tuple(names_by_ratio))
        return [AttentionType(names_by_ratio[ratio], ratio) for ratio in ratios]

    compress_rates = _read_section(config, "compress_rates")
    default = [SLIDING_ATTENTION] * config.get_size("num_hidden_layers")
    attention_types = []
    for name in config.get_layer_types(default, *_DEFAULT_COMPRESS_RATIOS):
        ratio = 0 if name == SLIDING_ATTENTION else compress_rates.get_size(name, _DEFAULT_COMPRESS_RATIOS[name])
        attention_types.append(AttentionType(name, ratio))
    return attention_types


def read_hash_routing(config: ModelConfig, default_num_hash_layers: int) -> list[bool]:
    """Reads whether each layer chooses its experts by token id."""
    num_hash_layers = config.values.get("num_hash_layers", default_num_hash_layers)
    if type(num_hash_layers) is not int:
        raise config.error_for("num_hash_layers", "an integer")

    num_layers = config.get_size("num_hidden_layers")
    default = ["hash_moe" if index < num_hash_layers else "moe" for index in range(num_layers)]
    mlp_types = config.get_layer_types(default, "hash_moe", "moe", key="mlp_layer_types")
    return [mlp_type == "hash_moe" for mlp_type in mlp_types]


def read_ropes(config: ModelConfig) -> tuple[Rope, Rope]:
    """Reads the RoPE of the layers that have only a sliding window, and that of the layers with a compressed KV."""
    rotary_dim = _read_rotary_dim(config)
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    section = _read_section(config, key)

    if "main" in section.values:  # as transformers saves it
        main = _read_section(section, "main").values
        compress = _read_section(section, "compress").values
    else:
        main = {"rope_theta": config.get_float("rope_theta", section.values.get("rope_theta", 1e4))}
        compress = {"attention_factor": 1} | section.values
        compress["rope_theta"] = config.get_float("compress_rope_theta", 16e4)
    return _build_rope(config, main, rotary_dim), _build_rope(config, compress, rotary_dim)


def _read_rotary_dim(config: ModelConfig) -> int:
    head_dim = config.get_size("head_dim")
    if "partial_rotary_factor" in config.values:
        rotary_dim = int(head_dim * config.get_float("partial_rotary_factor"))
    else:
        rotary_dim = config.get_size("qk_rope_head_dim", 64)

    max_rotary_dim = min(head_dim, config.get_size("index_head_dim", head_dim))
    if rotary_dim % 2 or not 0 < rotary_dim <= max_rotary_dim:
        raise config.error_for("qk_rope_head_dim", "an even number, at most head_dim and index_head_dim")
    return rotary_dim


def _build_rope(config: ModelConfig, parameters: dict[str, object], rotary_dim: int) -> Rope:
    ModelConfig(parameters, config.file).expect("mscale_all_dim", 0)  # in DeepSeek's models it also scales the scores
    values = {
        "max_position_embeddings": config.get_size("max_position_embeddings"),
        "rope_parameters": parameters | {"partial_rotary_factor": 1},
    }
    rope = read_rope(ModelConfig(values, config.file), rotary_dim)
    if rope.scale != 1:
        raise ModelConfig(parameters, config.file).error_for("attention_factor", "1")
    return rope


def _read_section(config: ModelConfig, key: str) -> ModelConfig:
    values = config.values.get(key, {})
    if not isinstance(values, dict):
        raise config.error_for(key, "an object")
    return ModelConfig(values, f"the {key} of {config.file}")
