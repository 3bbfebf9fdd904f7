"""The sizes and quantization settings of published models, as configs for `--load-format dummy`."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]

_QWEN3_5: Config = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
    "tie_word_embeddings": False,
}
_QWEN3_5_0_8B = _QWEN3_5 | {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
_QWEN3_5_9B = _QWEN3_5 | {
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 32,
}
_QWEN3_5_27B = _QWEN3_5 | {
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
}
_QWEN3_6_35B_A3B = _QWEN3_5 | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_QWEN3_5_9B_DFLASH: Config = {
    "architectures": ["DFlashDraftModel"],
    "block_size": 16,
    "dflash_config": {"mask_token_id": 248_070, "target_layer_ids": [1, 8, 15, 22, 29]},
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e7,
}
_DEEPSEEK_V4_FLASH: Config = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "dtype": "bfloat16",
    "vocab_size": 129_280,
    "max_position_embeddings": 1_048_576,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "expert_dtype": "fp4",
    "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
}

# in_proj_ba is vLLM's name for in_proj_b and in_proj_a once it has merged them.
_SMALL_GDN_MODULES = ("linear_attn.in_proj_a", "linear_attn.in_proj_b", "linear_attn.in_proj_ba", "linear_attn.conv1d")
_MOE_GATES = ("mlp.gate", "mlp.shared_expert_gate")
_QWEN2_5_7B: Config = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "dtype": "bfloat16",
    "vocab_size": 152_064,
    "max_position_embeddings": 32_768,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rope_theta": 1e6,
    "sliding_window": 131_072,
    "use_sliding_window": False,
    "max_window_layers": 28,
    "tie_word_embeddings": False,
}
_MISTRAL_7B_V0_1: Config = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "dtype": "bfloat16",
    "vocab_size": 32_000,
    "max_position_embeddings": 32_768,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "sliding_window": 4096,
    "tie_word_embeddings": False,
}
_GPT_OSS_20B: Config = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "vocab_size": 201_088,
    "max_position_embeddings": 131_072,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "sliding_window": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}
_GPT_OSS_120B = _GPT_OSS_20B | {
    "num_hidden_layers": 36,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "num_local_experts": 128,
}
_GEMMA4: Config = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "dtype": "bfloat16",
    "vocab_size": 262_144,
    "max_position_embeddings": 262_144,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
    "tie_word_embeddings": True,
}
_GEMMA4_E2B = _GEMMA4 | {
    "max_position_embeddings": 131_072,
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "sliding_window": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 256,
}
_GEMMA4_26B_A4B = _GEMMA4 | {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
_GEMMA4_31B = _GEMMA4 | {
    "hidden_size": 5376,
    "intermediate_size": 21_504,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
}
_QWEN3_NEXT_80B_A3B = _QWEN3_6_35B_A3B | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "vocab_size": 151_936,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_QWEN3_8_FLASH_NEXT = _QWEN3_5 | {
    "architectures": ["Qwen4ExpForCausalLM"],
    "model_type": "qwen4_exp_text",
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 48,
    "output_gate_type": "sigmoid",
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "eos_token_id": 248_044,
    "mtp_num_hidden_layers": 1,
    "mtp": {"hybrid": True, "layer_types": ["full_attention"], "num_hidden_layers": 1, "rope_theta": 1e7},
}
_NEMOTRON_3_NANO: Config = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "dtype": "bfloat16",
    "vocab_size": 131_072,
    "max_position_embeddings": 262_144,
    "hidden_size": 2688,
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "num_hidden_layers": 52,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "conv_kernel": 4,
    "intermediate_size": 1856,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": False,
}
_NEMOTRON_3_SUPER = _NEMOTRON_3_NANO | {
    "hidden_size": 4096,
    "hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "MEMEMEME",
    "num_hidden_layers": 88,
    "mamba_num_heads": 128,
    "intermediate_size": 2688,
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "moe_latent_size": 1024,
    "moe_intermediate_size": 2688,
    "moe_shared_expert_intermediate_size": 5376,
    "routed_scaling_factor": 5.0,
    "num_nextn_predict_layers": 1,
    "mtp_hybrid_override_pattern": "*E",
}
_GRANITE_4_H_TINY: Config = {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "model_type": "granitemoehybrid",
    "dtype": "bfloat16",
    "vocab_size": 100_352,
    "max_position_embeddings": 131_072,
    "hidden_size": 1536,
    "num_hidden_layers": 40,
    "layer_types": ["attention" if index % 10 == 5 else "mamba" for index in range(40)],
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "position_embedding_type": "nope",
    "mamba_n_heads": 48,
    "mamba_d_head": 64,
    "mamba_n_groups": 1,
    "mamba_d_state": 128,
    "mamba_expand": 2,
    "num_local_experts": 64,
    "num_experts_per_tok": 6,
    "intermediate_size": 512,
    "shared_intermediate_size": 1024,
    "embedding_multiplier": 12,
    "attention_multiplier": 0.0078125,
    "residual_multiplier": 0.22,
    "logits_scaling": 6,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}


def _unquantized_modules(config: Config) -> list[str]:
    """Lists the modules that quantized Qwen checkpoints keep in bf16. vLLM matches only their full names."""
    names = ["lm_head", "model.embed_tokens", "mtp.fc"]
    modules = list(_SMALL_GDN_MODULES)
    if "num_experts" in config:
        modules += _MOE_GATES
        names += [f"mtp.layers.0.{gate}" for gate in _MOE_GATES]

    for layer in range(config["num_hidden_layers"]):
        names += [f"model.language_model.layers.{layer}.{module}" for module in modules]
    return names


def _in_block_fp8(config: Config) -> Config:
    """Adds FP8 weights with a scale for each block of 128 x 128. Activations are quantized at run time."""
    quantization = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "weight_block_size": [128, 128],
        "activation_scheme": "dynamic",
        "modules_to_not_convert": _unquantized_modules(config),
    }
    return config | {"quantization_config": quantization}


def _in_int4(config: Config) -> Config:
    """Adds symmetric 4-bit weights in groups of 128, as compressed-tensors stores W4A16."""
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 128}
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
        "ignore": [*_unquantized_modules(config), "re:.*visual.*"],
    }
    return config | {"quantization_config": quantization}


def _with_gptq_experts(config: Config) -> Config:
    """Adds symmetric 4-bit weights in groups of 128, for the routed experts alone."""
    unquantized = ("attn", "shared_expert", "mtp", "visual")
    quantization = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 128,
        "sym": True,
        "desc_act": False,
        "dynamic": {f"-:.*{part}.*": {} for part in unquantized},
    }
    return config | {"quantization_config": quantization}


SHAPES: dict[str, Config] = {
    "Qwen3.5-0.8B": _QWEN3_5_0_8B,
    "Qwen3.5-9B": _QWEN3_5_9B,
    "Qwen3.5-9B-DFlash": _QWEN3_5_9B_DFLASH,
    "Qwen3.5-27B": _QWEN3_5_27B,
    "Qwen3.5-27B-FP8": _in_block_fp8(_QWEN3_5_27B),
    "Qwen3.5-27B-Int4": _in_int4(_QWEN3_5_27B),
    "Qwen3.6-35B-A3B": _QWEN3_6_35B_A3B,
    "Qwen3.6-35B-A3B-FP8": _in_block_fp8(_QWEN3_6_35B_A3B),
    "Qwen3.6-35B-A3B-GPTQ-Int4": _with_gptq_experts(_QWEN3_6_35B_A3B),
    "Qwen3-Next-80B-A3B": _QWEN3_NEXT_80B_A3B,
    "Qwen3.8-Flash-Next": _QWEN3_8_FLASH_NEXT,
    "Nemotron-3-Nano-30B-A3B": _NEMOTRON_3_NANO,
    "Nemotron-3-Super-120B-A12B": _NEMOTRON_3_SUPER,
    "granite-4.0-h-tiny": _GRANITE_4_H_TINY,
    "Qwen2.5-7B": _QWEN2_5_7B,
    "Mistral-7B-v0.1": _MISTRAL_7B_V0_1,
    "gpt-oss-20b": _GPT_OSS_20B,
    "gpt-oss-120b": _GPT_OSS_120B,
    "gemma-4-E2B": _GEMMA4_E2B,
    "gemma-4-26B-A4B": _GEMMA4_26B_A4B,
    "gemma-4-31B": _GEMMA4_31B,
    "DeepSeek-V4-Flash": _DEEPSEEK_V4_FLASH,
}

# What `shrink` puts in place of a shape's sizes. Quantized matrices need widths that are multiples of 128.
_TINY_SIZES: Config = {
    "vocab_size": 640,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "dflash_config": {"mask_token_id": 0, "target_layer_ids": [0]},
    "compress_ratios": [4, 128],
    "q_lora_rank": 128,
    "o_groups": 1,
    "o_lora_rank": 128,
    "index_n_heads": 2,
    "index_topk": 16,
    "n_routed_experts": 8,
    "num_local_experts": 8,
    "top_k_experts": 2,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "hybrid_override_pattern": "ME*",
    "mamba_num_heads": 2,
    "mamba_n_heads": 4,
    "n_groups": 1,
    "moe_latent_size": 128,
    "moe_shared_expert_intermediate_size": 128,
    "shared_intermediate_size": 128,
    "eos_token_id": 0,
    "ngram_vocab_size_base": 100,
}


def shrink(config: Config) -> Config:
    """Returns a tiny model with the same architecture and quantization, to try out a benchmark with."""
    tiny = {key: _TINY_SIZES.get(key, value) for key, value in config.items()}
    if "sliding_attention" in config.get("layer_types", ()) and "dflash_config" not in config:
        tiny["layer_types"] = ["sliding_attention", "full_attention"]
    if "mamba" in config.get("layer_types", ()):
        tiny["layer_types"] = ["mamba", "attention"]
    return tiny


def write_config(config: Config, folder: str | Path) -> str:
    """Writes a config.json, and returns the path of its folder."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config, indent=2))
    return str(folder)


def write_shape(name: str, folder: str | Path, **changes: Any) -> str:
    """Writes the config.json of one of `SHAPES`, and returns the path of its folder."""
    return write_config(SHAPES[name] | changes, folder)
