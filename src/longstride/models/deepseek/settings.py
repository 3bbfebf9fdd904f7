"""The settings that DeepSeek's configs and transformers' spell differently, and those that are refused."""

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.errors import LongstrideError
from longstride.models.deepseek.names import use_own_names
from longstride.models.layers import ModelBuilder
from longstride.models.rope import Rope, read_rope

WINDOW, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
RATIOS = {WINDOW: 0, SPARSE: 4, HEAVY: 128}

# Keys that change the maths, and the only value of each that is implemented.
_NEEDED = {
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


def new_builder(config: ModelConfig, loader: Loader) -> ModelBuilder:
    if loader.parallel.dcp_size > 1:
        raise LongstrideError("--dcp-size is not supported for DeepSeek-V4, whose cache is not split; use --dcp-size 1")
    for key, value in _NEEDED.items():
        config.expect(key, value)
    config.expect("topk_group", config.get("n_group", 1))  # every group of experts is open to a token
    config.size("hidden_size", multiple_of=16)
    use_own_names(loader.checkpoint)
    if loader.kv_scales("layers.0.attn"):
        raise LongstrideError("an FP8 KV cache is not supported for DeepSeek-V4; use --kv-cache-dtype bf16")
    return ModelBuilder(config, loader)


def read_ratios(config: ModelConfig, *supported: int) -> list[int]:
    """One for each layer. Those of the draft layers may follow in the config."""
    depth, ratios = config.size("num_hidden_layers"), config.values.get("compress_ratios")
    if not isinstance(ratios, list) or len(ratios) < depth or not all(r in supported for r in ratios[:depth]):
        raise config.refuse("compress_ratios", f"one of {supported} for each of {depth} layers")
    config.used.add("layer_types")  # which at most repeats the ratios
    return list(map(int, ratios[:depth]))


def read_kinds(config: ModelConfig) -> list[tuple[str, int]]:
    """Each layer of V4 as one of RATIOS' kinds, with its ratio."""
    if "layer_types" not in config.values:
        kinds = {ratio: kind for kind, ratio in RATIOS.items()}
        return [(kinds[ratio], ratio) for ratio in read_ratios(config, *kinds)]
    rates = _section(config, "compress_rates")
    named = config.layer_types([WINDOW] * config.size("num_hidden_layers"), *RATIOS)
    return [(kind, 0 if kind == WINDOW else rates.size(kind, RATIOS[kind])) for kind in named]


def read_hashed(config: ModelConfig, default: int) -> list[bool]:
    """Whether each layer chooses its experts by token id."""
    count = config.values.get("num_hash_layers", default)
    if type(count) is not int:
        raise config.refuse("num_hash_layers", "an integer")
    usual = ["hash_moe" if index < count else "moe" for index in range(config.size("num_hidden_layers"))]
    return [kind == "hash_moe" for kind in config.layer_types(usual, "hash_moe", "moe", key="mlp_layer_types")]


def read_ropes(config: ModelConfig) -> tuple[Rope, Rope]:
    """That of the layers which have only a window, and that of the others."""
    size = config.size("head_dim")
    if "partial_rotary_factor" in config.values:
        turned = int(size * config.number("partial_rotary_factor"))
    else:
        turned = config.size("qk_rope_head_dim", 64)
    if turned % 2 or not 0 < turned <= min(size, config.size("index_head_dim", size)):
        raise config.refuse("qk_rope_head_dim", "an even number, at most head_dim and index_head_dim")

    given = _section(config, "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    if "main" in given.values:
        near, far = (_section(given, key).values for key in ("main", "compress"))
    else:
        near = {"rope_theta": config.number("rope_theta", given.values.get("rope_theta", 1e4))}
        far = {"attention_factor": 1} | given.values | {"rope_theta": config.number("compress_rope_theta", 16e4)}

    def rope(settings: dict[str, object]) -> Rope:
        limit = {"max_position_embeddings": config.size("max_position_embeddings")}
        own = ModelConfig(limit | {"rope_parameters": settings | {"partial_rotary_factor": 1}}, config.file)
        if (made := read_rope(own, turned)).scale != 1:
            raise ModelConfig(settings, config.file).refuse("attention_factor", "1")
        return made

    return rope(near), rope(far)


def _section(config: ModelConfig, key: str) -> ModelConfig:
    values = config.values.get(key, {})
    if not isinstance(values, dict):
        raise config.refuse(key, "an object")
    return ModelConfig(values, f"the {key} of {config.file}")
