"""Writes GGUF files with the gguf package, and changes a checkpoint as llama.cpp's converter does.

The converter's moves are applied to tensors of indices into the checkpoint's numbers. So the numbers that a quantized
file stands for can be written back to the checkpoint, without code that undoes the moves.
"""

import json
import math
import re
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from safetensors.torch import save_file

from tests.checkpoint.formats.gguf import qwen4_converter
from tests.checkpoint.helpers import edit_tensors, read_tensors
from tests.checkpoints import write_checkpoint

_ARCHITECTURES = {
    "gpt_oss": "gpt-oss",
    "gemma4_moe": "gemma4",
    "granitemoehybrid": "granitehybrid",
    "ministral3": "mistral3",
    "mistral": "mistral3",
    "nemotron_h": "nemotron_h_moe",
    "qwen3_next": "qwen3next",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "qwen4_exp": "qwen4exp",
}
_ARCHITECTURES_WITH_PERMUTED_QK = ("llama", "mistral3", "granitemoe", "granitehybrid", "nemotron_h_moe")
_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "rope.freq_base": "rope_theta",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
}
_GRANITE_HYBRID_KEYS = {
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
}
_NEMOTRON_KEYS = {
    "attention.layer_norm_rms_epsilon": "layer_norm_epsilon",
    "ssm.conv_kernel": "conv_kernel",
    "ssm.state_size": "ssm_state_size",
    "ssm.group_count": "n_groups",
    "ssm.time_step_rank": "mamba_num_heads",
    "expert_count": "n_routed_experts",
    "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "moe_latent_size": "moe_latent_size",
}
# What the converter calls these before it looks their names up.
_RENAMES = {
    "mixer.dt_bias": "mixer.dt.bias",
    "dt_bias": "dt_proj.bias",
    "e_score_correction_bias": "e_score_correction.bias",
    "shared_mlp.output_linear": "mlp.shared_expert.down_proj",
}
_MTP_MODULES = {
    "mtp.fc.weight": "eh_proj",
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
    "mtp.norm.weight": "shared_head_norm",
}
# What newer converters fuse, in this order.
_FUSED_MODULES = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}


class _RandomBlock(NamedTuple):
    scales_offset: int
    scales: list[float]  # those that give random codes a standard deviation of 1


# The gguf package cannot quantize to these types, so their blocks are random bytes with suitable scales.
_RANDOM_BLOCKS = {
    GgmlType.Q2_K: _RandomBlock(80, [1 / 14, 1.5 / 14]),
    GgmlType.Q3_K: _RandomBlock(108, [1 / 45]),
    GgmlType.Q4_K: _RandomBlock(0, [1 / 250, 7.5 / 250]),
    GgmlType.Q5_K: _RandomBlock(0, [1 / 500, 15.5 / 500]),
    GgmlType.Q6_K: _RandomBlock(208, [1 / 1400]),
    GgmlType.NVFP4: _RandomBlock(0, []),
    GgmlType.IQ4_NL: _RandomBlock(0, [1 / 70]),
    GgmlType.IQ4_XS: _RandomBlock(0, [1 / 1300]),
    GgmlType.IQ3_S: _RandomBlock(0, [1 / 140]),
    GgmlType.IQ3_XXS: _RandomBlock(0, [1 / 150]),
    GgmlType.IQ2_S: _RandomBlock(0, [1 / 55]),
    GgmlType.IQ2_XS: _RandomBlock(0, [1 / 55]),
    GgmlType.IQ2_XXS: _RandomBlock(0, [1 / 55]),
}


class GgufTensor(NamedTuple):
    name: str
    data: np.ndarray
    ggml_type: GgmlType


def write_gguf(file, architecture, metadata, tensors=(), **writer_options):
    """Writes a GGUF file, and returns its path."""
    writer = gguf.GGUFWriter(file, architecture, **writer_options)
    for key, value in metadata.items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        item_type = gguf.GGUFValueType.UINT64 if ".ple." in key and isinstance(value, list) else None
        writer.add_key_value(key, value, value_type, item_type)
    for tensor in tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.ggml_type)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def quantize(floats, ggml_type):
    """Returns blocks of a type. For some types, only their size resembles that of the floats."""
    if ggml_type not in _RANDOM_BLOCKS:
        return gguf.quantize(floats, ggml_type)

    rng = np.random.default_rng(floats.view(np.uint32).flat[0])
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    num_blocks = floats.size // block_size
    blocks = rng.integers(256, size=(num_blocks, block_bytes), dtype=np.uint8)

    if ggml_type is GgmlType.NVFP4:
        blocks[:, :4] = blocks[:, :4] % 16 + 0x30  # e4m3 numbers from 0.5 to 2

    offset, unit_scales = _RANDOM_BLOCKS[ggml_type]
    block_stds = rng.uniform(0.5, 1.5, num_blocks) * floats.std()
    scale_bytes = np.outer(block_stds, unit_scales).astype(np.float16).view(np.uint8)
    blocks[:, offset : offset + scale_bytes.shape[1]] = scale_bytes
    return blocks.reshape(*floats.shape[:-1], -1)


def add_mtp(folder):
    """Adds an MTP layer in the shape of the last layer, which must be an attention layer."""
    config = _read_config(folder)
    hidden_size = config["hidden_size"]
    last_layer = f"model.layers.{config['num_hidden_layers'] - 1}."

    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.startswith(last_layer)]:
            tensors[name.replace(last_layer, "mtp.layers.0.")] = tensors[name].flip(-1)
        for name in _MTP_MODULES:
            if "norm" in name:
                tensors[name] = 0.3 * torch.randn(hidden_size)
        tensors["mtp.fc.weight"] = torch.randn(hidden_size, 2 * hidden_size) / hidden_size**0.5


def write_pair(folder, family, types="F32", *, mtp=False, sizes=None, **options):
    """Writes a checkpoint and a GGUF file that hold the same numbers, and returns their paths."""
    checkpoint = folder / "model"
    write_checkpoint(checkpoint, family, **sizes or {})
    if mtp:
        add_mtp(checkpoint)
    return checkpoint, convert(checkpoint, folder / "model.gguf", family, types, **options)


def convert(folder, file, family, types="F32", *, fuse=False, metadata=None, **writer_options):
    """Converts a checkpoint, whose matrices then become what the file holds.

    `types` is the name of a type, or {pattern: name}, where a matrix takes the first pattern that its name matches.
    """
    config = _read_config(folder)
    architecture = _ARCHITECTURES.get(family, family)
    type_by_pattern = types if isinstance(types, dict) else {"": types}
    tensors = read_tensors(folder)
    integers = {name: tensor for name, tensor in tensors.items() if not tensor.is_floating_point()}
    numbers, indices = _flatten({name: tensor for name, tensor in tensors.items() if name not in integers})

    gguf_indices, other_indices = qwen4_converter.take_own_tensors(indices, config)
    gguf_indices |= _rename_and_reorder(other_indices, config, architecture)
    if fuse:
        _fuse(gguf_indices, num_blocks=config["num_hidden_layers"] + 1)

    gguf_tensors = []
    for name, index in gguf_indices.items():
        floats = numbers[index].numpy()
        if name.endswith("exps.scale") and "NVFP4" in type_by_pattern.values():  # it joins the experts' own, below
            continue
        if floats.ndim == 1 or re.search("conv1d|gate_inp|bias|ssm_[ad]$|norm", name):
            gguf_tensors.append(GgufTensor(name, _transform_small_tensor(name, floats, family), GgmlType.F32))
            continue
        type_name = next(type_name for pattern, type_name in type_by_pattern.items() if re.search(pattern, name))
        ggml_type = GgmlType[type_name]
        blocks = quantize(floats, ggml_type)
        gguf_tensors.append(GgufTensor(name, blocks, ggml_type))
        numbers[index] = torch.from_numpy(gguf.dequantize(blocks, ggml_type))
        if ggml_type is GgmlType.NVFP4:  # it has a scale for each matrix, and one for its input
            stds = numbers[index].std((-2, -1), keepdim=True)
            scales = floats.std() / stds * (0.5 + torch.rand(stds.shape))
            numbers[index] *= scales
            router_scales = gguf_indices.get(name.replace(".weight", ".scale"))
            if router_scales is not None:  # Gemma 4's, which have the same name
                scales = scales.flatten() * numbers[router_scales]
            for suffix in (".scale", ".input_scale"):
                gguf_tensors.append(GgufTensor(name.replace(".weight", suffix), scales.flatten().numpy(), GgmlType.F32))
    save_file({name: numbers[index] for name, index in indices.items()} | integers, folder / "model.safetensors")

    if architecture == "gemma4":
        divisors = np.full(_gemma4_heads(config)[-1]["head_dim"] // 2, 1e30, np.float32)
        divisors[: len(divisors) // 4] = 1
        gguf_tensors.append(GgufTensor("rope_freqs.weight", divisors, GgmlType.F32))
    if config["rope_type"] == "llama3":
        gguf_tensors.append(GgufTensor("rope_freqs.weight", _llama3_divisors(config), GgmlType.F32))
    model_metadata = _build_metadata(config, has_mtp="mtp.pre_fc_norm_hidden.weight" in indices)
    if architecture == "qwen4exp":
        model_metadata |= qwen4_converter.build_metadata(config, integers)
    all_metadata = {f"{architecture}.{key}": value for key, value in model_metadata.items()} | (metadata or {})
    return write_gguf(file, architecture, all_metadata, gguf_tensors, **writer_options)


def _read_config(folder):
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "nemotron_h":
        return config | {"num_hidden_layers": len(config["layers_block_type"]), "rope_type": None}
    return config | config["rope_parameters"].get("full_attention", config["rope_parameters"])


def _flatten(tensors):
    """Returns all numbers in one vector, and for each tensor the indices of its numbers."""
    indices = {}
    start = 0
    for name, tensor in tensors.items():
        indices[name] = torch.arange(start, start + tensor.numel()).view(tensor.shape)
        start += tensor.numel()
    return torch.cat([tensor.flatten().float() for tensor in tensors.values()]), indices


def _transform_small_tensor(name, floats, family):
    if name.endswith("ssm_a"):
        return -np.exp(floats)
    if family.startswith(("qwen3_5", "qwen3_next", "qwen4")) and "norm" in name and "ssm_norm" not in name:
        return floats + 1
    return floats


def _build_metadata(config, *, has_mtp):
    metadata = {key: config[config_key] for key, config_key in _CONFIG_KEYS.items() if config.get(config_key)}
    metadata["rope.dimension_count"] = int(config["head_dim"] * config.get("partial_rotary_factor", 1))

    num_experts = config.get("num_experts") or config.get("num_local_experts")
    if num_experts:
        metadata["expert_count"] = num_experts
    if "linear_value_head_dim" in config:
        metadata["ssm.inner_size"] = config["linear_value_head_dim"] * config["linear_num_value_heads"]
    if "mrope_section" in config:
        metadata["rope.dimension_sections"] = [*config["mrope_section"], 0]
    if config["rope_type"] in ("linear", "yarn"):
        metadata["rope.scaling.type"] = config["rope_type"]
        metadata["rope.scaling.factor"] = config["factor"]
        metadata["rope.scaling.original_context_length"] = config.get("original_max_position_embeddings", 1)
    if config["model_type"] == "gpt_oss":
        metadata["expert_feed_forward_length"] = config["intermediate_size"]
    if config["model_type"] == "gemma4_text":
        metadata |= _gemma4_metadata(config)
    if config["model_type"] in ("granitemoehybrid", "nemotron_h"):
        metadata |= _mamba2_metadata(config)
    if has_mtp:
        metadata["block_count"] += 1
        metadata["nextn_predict_layers"] = 1
    return metadata


def _mamba2_metadata(config):
    if config["model_type"] == "nemotron_h":
        layer_types = config["layers_block_type"]
        keys = _NEMOTRON_KEYS
        inner_size = config["mamba_num_heads"] * config["mamba_head_dim"]
    else:
        layer_types = config["layer_types"]
        keys = _GRANITE_HYBRID_KEYS
        inner_size = config["mamba_expand"] * config["hidden_size"]

    metadata = {key: config[config_key] for key, config_key in keys.items() if config[config_key]}
    num_kv_heads = [config["num_key_value_heads"] if kind == "full_attention" else 0 for kind in layer_types]
    return metadata | {
        "attention.head_count_kv": num_kv_heads,
        "ssm.inner_size": inner_size,
        "rope.scaling.finetuned": False,
    }


def _gemma4_heads(config):
    overrides = {int(layer): values for layer, values in config["per_layer_config"].items()}
    return [config | overrides.get(layer, {}) for layer in range(config["num_hidden_layers"])]


def _gemma4_metadata(config):
    heads = _gemma4_heads(config)
    num_shared = config["num_kv_shared_layers"]
    widths = [1] * (len(heads) - num_shared) + [2 if config["use_double_wide_mlp"] else 1] * num_shared
    return {
        "feed_forward_length": [width * config["intermediate_size"] for width in widths],
        "attention.head_count_kv": [layer["num_key_value_heads"] for layer in heads],
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config["layer_types"]],
        "attention.key_length": heads[-1]["head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "rope.dimension_count": heads[-1]["head_dim"],
        "expert_used_count": config["top_k_experts"] or 0,
    }


def _llama3_divisors(config):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    head_dim = config["head_dim"]
    llama_config = LlamaConfig(
        rope_parameters=config["rope_parameters"],
        head_dim=head_dim,
        max_position_embeddings=config["max_position_embeddings"],
    )
    scaled_inv_freq, _ = ROPE_INIT_FUNCTIONS["llama3"](llama_config, "cpu")
    inv_freq = 1 / config["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
    return (inv_freq / scaled_inv_freq).numpy()


def _rename_and_reorder(indices, config, architecture):
    """Returns the indices of each tensor of the GGUF file, by its name there."""
    num_layers = config["num_hidden_layers"]
    architecture = architecture.replace("qwen4exp", "qwen35moe")  # the gguf package lacks it, but has these tensors
    [model_arch] = [arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    name_map = gguf.get_tensor_name_map(model_arch, num_layers + 1)

    gguf_indices = {}
    for name, index in _stack_experts(indices).items():
        if name in _MTP_MODULES:
            gguf_name = f"blk.{num_layers}.nextn.{_MTP_MODULES[name]}.weight"
        elif name.endswith(("router.scale", "per_expert_scale")):
            module = "ffn_down_exps" if "per_expert" in name else "ffn_gate_inp"
            gguf_name = f"blk.{name.split('.')[2]}.{module}.scale"
        else:
            if name.endswith(("sinks", "layer_scalar", "experts.gate_up_proj", "experts.down_proj")):
                name += ".weight"
            known_name = name.replace("mtp.layers.0", f"model.layers.{num_layers}")
            for old, new in _RENAMES.items():
                known_name = known_name.replace(old, new)
            known_name = re.sub(r"backbone(.layers.\d+).mixer.experts", r"model\1.mlp.experts", known_name)
            gguf_name = name_map.get_name(known_name, (".weight", ".bias"))

        if architecture in _ARCHITECTURES_WITH_PERMUTED_QK and re.search(r"[qk]_proj", name):
            index = _interleave_rope_halves(index, config["head_dim"])
        elif architecture.startswith("qwen35") and "linear_attn" in name and "norm" not in name:
            index = _tile_value_heads(name, index, config)
        gguf_indices[gguf_name] = torch.atleast_1d(index.squeeze())
        if re.search(r"(mamba|mixer)\.(A_log|D|norm.weight)$", name):
            num_rows = config.get("n_groups", config.get("mamba_n_groups")) if "norm" in name else len(index)
            gguf_indices[gguf_name] = index.view(num_rows, -1)
    return gguf_indices


def _stack_experts(indices):
    """Gives each projection of the routed experts one tensor for all experts."""
    stacked = {}
    by_expert = {}
    for name, index in indices.items():
        match = re.search(r"experts\.(\d+)\.", name)
        if match:
            stacked_name = name.replace(match[0], "experts.")
            stacked[stacked_name] = None  # keeps its place in the order
            by_expert.setdefault(stacked_name, {})[int(match[1])] = index
        elif "shared_mlp.input_linear" in name:
            for projection, rows in zip(("gate_proj", "up_proj"), index.chunk(2), strict=True):
                stacked[name.replace("shared_mlp.input_linear", f"mlp.shared_expert.{projection}")] = rows
        elif "input_linear" in name:  # Granite's gate and up projections
            gate, up = index.chunk(2, 1)
            stacked[name.replace("block_sparse_moe.input_linear", "mlp.experts.gate_proj")] = gate
            stacked[name.replace("block_sparse_moe.input_linear", "mlp.experts.up_proj")] = up
        elif re.search(r"mlp\.experts\.\w+_proj(_bias)?$", name):  # gpt-oss's, transposed and interleaved
            module, suffix = (name.removesuffix("_bias"), ".bias") if name.endswith("_bias") else (name, ".weight")
            rows = index.mT if suffix == ".weight" else index
            if "gate_up" in module:
                stacked[module.replace("gate_up", "gate") + suffix] = rows[:, 0::2]
                stacked[module.replace("gate_up", "up") + suffix] = rows[:, 1::2]
            else:
                stacked[module + suffix] = rows
        else:
            stacked[name] = index

    for name, experts in by_expert.items():
        stacked[name] = torch.stack([experts[expert] for expert in sorted(experts)])
    return stacked


def _interleave_rope_halves(index, head_dim):
    halves = index.view(-1, 2, head_dim // 2, math.prod(index.shape[1:]))
    return torch.stack(halves.unbind(1), 2).view(index.shape)


def _tile_value_heads(name, index, config):
    """Puts the first value head of every key head first, then the second of every key head, and so on."""
    num_v_heads = config["linear_num_value_heads"]
    num_k_heads = config["linear_num_key_heads"]
    head_dim = config["linear_value_head_dim"] if index.shape[0] > num_v_heads else 1
    dim = 1 if "out_proj" in name else 0

    qk, values = index.tensor_split([-num_v_heads * head_dim], dim)
    heads = values.chunk(num_v_heads, dim)
    v_per_k = num_v_heads // num_k_heads
    tiled = [heads[k_head * v_per_k + offset] for offset in range(v_per_k) for k_head in range(num_k_heads)]
    return torch.cat([qk, *tiled], dim)


def _fuse(gguf_indices, num_blocks):
    for block in range(num_blocks):
        for fused_module, modules in _FUSED_MODULES.items():
            for suffix in ("weight", "bias"):
                names = [f"blk.{block}.{module}.{suffix}" for module in modules]
                if not all(name in gguf_indices for name in names):
                    continue
                parts = [gguf_indices.pop(name) for name in names]
                rows_dim = 1 if parts[0].dim() == 3 else 0
                gguf_indices[f"blk.{block}.{fused_module}.{suffix}"] = torch.cat(parts, rows_dim)


def tokenizer_metadata(tokenizer, vocab_size, pre_tokenizer="gpt-2"):
    """Returns the metadata for a tokenizer of the tokenizers package, padded to `vocab_size` tokens."""
    tokens = [tokenizer.id_to_token(token_id) or f"[PAD{token_id}]" for token_id in range(vocab_size)]
    num_real_tokens = tokenizer.get_vocab_size()
    token_types = [gguf.TokenType.NORMAL] * num_real_tokens + [gguf.TokenType.UNUSED] * (vocab_size - num_real_tokens)
    for token_id, added in tokenizer.get_added_tokens_decoder().items():
        token_types[token_id] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED

    model = json.loads(tokenizer.to_str())["model"]
    if model["byte_fallback"]:
        metadata = {"model": "llama", "scores": [-float(token_id) for token_id in range(vocab_size)]}
    else:
        metadata = {"model": "gpt2", "pre": pre_tokenizer, "merges": [" ".join(pair) for pair in model["merges"]]}
    metadata |= {"tokens": tokens, "token_type": list(map(int, token_types)), "bos_token_id": 0, "eos_token_id": 1}
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
