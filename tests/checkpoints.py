"""Writes small random checkpoints with transformers, in the layouts of the published models."""

import json
import re

import torch
import transformers

from longstride.kernels.affine import IMPORTANCE_ROWS, column_importance
from longstride.kernels.weights import WeightFormat, dequantize, quantize

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

COMMON = {
    "vocab_size": 203,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}
_HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# With this many heads an index score is hardly ever 0, at which transformers would break a tie in its own way.
_QWEN4 = _HYBRID | {
    "hc_lowrank": 32,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 9,
    "indexer_compress_ratio": 3,
    "output_gate_type": "sigmoid",
}
_PLE = {
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 90,
    "split_ngram_parts": 4,
    "eos_token_id": 202,
}
_QWEN4_MOE = _QWEN4 | _MOE | _PLE | {"shared_expert_intermediate_size": 64}
_GRANITE = {
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "intermediate_size": 32,
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_MINISTRAL3 = {
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 64.0,
        "original_max_position_embeddings": 16,
        "mscale": 1.0,
        "mscale_all_dim": 0.5,
        "llama_4_scaling_beta": 0.25,
    },
}
_GPT_OSS = {
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "intermediate_size": 32,
    "sliding_window": 9,
    "swiglu_limit": 0.8,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 4.0,
        "original_max_position_embeddings": 256,
        "truncate": False,
    },
}
_GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "sliding_window": 37,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 203,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
    "pad_token_id": None,
}
_GEMMA4_MOE = _GEMMA4 | {
    "layer_types": ["sliding_attention", "full_attention"],
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
_GRANITE_HYBRID = _GRANITE | {
    "layer_types": ["linear_attention", "full_attention"],
    "shared_intermediate_size": 64,
    "mamba_n_heads": 8,
    "mamba_d_state": 32,
    "mamba_chunk_size": 32,
    "position_embedding_type": "nope",
}
_NEMOTRON = {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 32,
    "chunk_size": 32,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
    "time_step_min": 1e-12,  # it is for initialization, but transformers 5.17 also clamps a prefill's steps to it
    "pad_token_id": None,
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}

# For each family, the prefix of its classes in transformers, and its config. Qwen3.5's and Qwen4's also come as
# "..._multimodal".
FAMILIES = {
    "llama": ("Llama", {}),
    "mistral": ("Mistral", {"sliding_window": 40}),
    "ministral3": ("Ministral3", _MINISTRAL3),
    "gpt_oss": ("GptOss", _GPT_OSS),
    "gemma4": ("Gemma4", _GEMMA4),
    "gemma4_moe": ("Gemma4", _GEMMA4_MOE),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {}),
    "qwen3_moe": ("Qwen3Moe", _MOE),
    "qwen3_5": ("Qwen3_5", _HYBRID),
    "qwen3_5_moe": ("Qwen3_5Moe", _HYBRID | _MOE | {"shared_expert_intermediate_size": 64}),
    "qwen4": ("Qwen4", _QWEN4),
    "qwen4_moe": ("Qwen4Moe", _QWEN4_MOE),
    "qwen4_exp": ("Qwen4Exp", _QWEN4_MOE),
    "granitemoe": ("GraniteMoe", _GRANITE),
    "qwen3_next": ("Qwen3Next", _HYBRID | _MOE | {"shared_expert_intermediate_size": 64}),
    "granitemoehybrid": ("GraniteMoeHybrid", _GRANITE_HYBRID),
    "nemotron_h": ("NemotronH", _NEMOTRON),
    "glm4v": ("Glm4v", {}),
}


def write_checkpoint(folder, family="qwen3_5", *, dtype=torch.float32, shard_size="1GB", fused=False, **overrides):
    """Saves a model of one of FAMILIES without a tokenizer, and returns it in float32.

    With `fused`, one tensor holds all experts. Other keywords override the config.
    """
    torch.manual_seed(1)
    return save_random(_build_model(family, overrides), folder, dtype=dtype, shard_size=shard_size, fused=fused)


def save_random(model, folder, *, dtype=torch.float32, shard_size="1GB", fused=False):
    """Saves a model with random weights, and returns it in float32."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            _randomize(name, parameter)
            parameter.data = parameter.data.to(dtype)
        for name, buffer in model.named_buffers():
            if name.endswith("mixer.gate.e_score_correction_bias"):
                buffer.copy_(torch.empty_like(buffer).normal_(std=0.1).to(dtype))
            if name.endswith("layer_scalar"):
                buffer.copy_(torch.empty_like(buffer).uniform_(0.5, 1.2).to(dtype))
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=not fused)
    return model.float().eval()


def edit_json(path, **changes):
    """Changes keys of the object in a JSON file, which is created if there is none."""
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


def _randomize(name, parameter):
    if name.endswith(("A_log", "mixer.dt_bias", "mamba.dt_bias")):
        parameter.uniform_(-4, 1)
    elif parameter.dim() > 1:
        parameter.normal_(std=parameter.shape[-1] ** -0.5)
    else:  # norms and biases start at values that would hide a mistake
        parameter.add_(0.3 * torch.randn_like(parameter))


def text_values(family, overrides):
    """Returns the prefix of a family's classes, and the settings of its text model."""
    class_prefix, family_config = FAMILIES[family.removesuffix("_multimodal")]
    return class_prefix, COMMON | family_config | overrides


def _build_model(family, overrides):
    class_prefix, values = text_values(family, overrides)

    def find_class(suffix):
        return getattr(transformers, class_prefix + suffix)

    if family == "glm4v":
        vision_config = _VISION | {"out_hidden_size": 16}
        config = find_class("Config")(text_config=glm4v_text_config(values), vision_config=vision_config)
        return find_class("ForConditionalGeneration")(config)

    if family.endswith("_multimodal"):
        config = find_class("Config")(
            text_config=qwen3_5_text_config(values),
            vision_config=_VISION | {"num_position_embeddings": 4, "out_hidden_size": values["hidden_size"]},
            tie_word_embeddings=values["tie_word_embeddings"],
        )
        return find_class("ForConditionalGeneration")(config)

    if family.startswith(("qwen3_5", "qwen4")):
        config = find_class("TextConfig")(**qwen3_5_text_config(values))
    elif family.startswith("gemma4"):
        config = find_class("TextConfig")(**values)
    else:
        config = find_class("Config")(**values)

    model = find_class("ForCausalLM")(config)
    if family == "gpt_oss":  # transformers 5.17 clamps at 7, whatever the config says
        for layer in model.model.layers:
            layer.mlp.experts.limit = config.swiglu_limit
    return model


def glm4v_text_config(values):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    text_config = values | {"rope_parameters": rope, "pad_token_id": None}
    del text_config["head_dim"]
    return text_config


def qwen3_5_text_config(values):
    num_frequencies = values["head_dim"] // 8
    third = num_frequencies // 3
    rope = {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [num_frequencies - 2 * third, third, third],
        "mrope_interleaved": True,
    }
    return values | {"num_hidden_layers": len(values["layer_types"]), "rope_parameters": rope}


def round_as_the_loader_does(name, stored, format, kernels=None):
    """Returns a float matrix, or one for each expert, as `--quantization` leaves it in this format.

    `stored` has all parameters by name. A `gate_up_proj` is of a checkpoint that stores its halves apart.
    """
    parameter = stored[name]
    matrices = parameter.view(-1, *parameter.shape[-2:])
    importance = None
    if format is WeightFormat.INT4_AFFINE:
        first, last = parameter, parameter
        if name.endswith("gate_up_proj"):
            first, last = parameter.chunk(2, dim=1)
        for modules in ("q_proj|k_proj|v_proj", "gate_proj|up_proj", "in_proj_z|in_proj_qkv"):
            if re.search(rf"\.({modules})\.", name):
                first, *_, last = (stored[re.sub(modules, module, name)] for module in modules.split("|"))

        samples = [first[..., :IMPORTANCE_ROWS, :], last[..., -IMPORTANCE_ROWS:, :]]
        sums = [sample.double().square().sum(-2).view(len(matrices), -1) for sample in samples]
        importance = column_importance(torch.stack(sums))
    values, scales = (kernels.quantize if kernels else quantize)(matrices.flatten(0, 1), format, importance)
    return dequantize(values, scales).view_as(parameter).cpu()
