"""What llama.cpp's converter does to Flash-Next beyond Qwen3.5. See `converter`."""

import re

import torch

# These apply in order. A tensor that none of them matches is one of Qwen3.5's.
_RENAMES = {
    r"^model.hyper_connection_mixer\.": "output_hc_",
    r"^mtp.hyper_connection_mixer\.": "mtp.layers.0.nextn.hc_head_",
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    r"_hc_norm": "_norm",
    r"input_mix_weight_": "",
    r"block_inject_weight": "inject",
    r"self_attn.indexer.(\w)_layernorm": r"indexer.\1_norm",
    r"self_attn.indexer": "indexer",
    r"ple\.(key|value)_proj": r"ple_\1",
    r"ple\.(norm|conv)": r"ple_\1",
}
_SIZE_KEYS = {
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "ple.eos_token_id": "eos_token_id",
}
_HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}


def take_own_tensors(indices, config):
    """Returns Flash-Next's own tensors by their names in GGUF, and the others by their old names."""
    if config["model_type"] != "qwen4_exp_text":
        return {}, indices
    others = dict(indices)
    mtp_block = f"blk.{config['num_hidden_layers']}"

    shard_names = sorted(name for name in others if ".shard_" in name)
    own = {"per_layer_token_embd.weight": torch.cat([others.pop(name) for name in shard_names])}
    if "mtp.fc_hidden.weight" in others:
        halves = [others.pop(f"mtp.fc_{name}.weight") for name in ("embedding", "hidden")]
        own[f"{mtp_block}.nextn.eh_proj.weight"] = torch.cat(halves, dim=1)

    for name in list(others):
        new_name = name
        for pattern, replacement in _RENAMES.items():
            new_name = re.sub(pattern, replacement, new_name)
        if new_name == name:
            continue

        new_name = new_name.replace("model.layers", "blk").replace("mtp.layers.0", mtp_block)
        index = others.pop(name).squeeze()
        if "index_qk_proj" in name:
            q, k = index.tensor_split([-config["indexer_head_dim"]])
            own |= {new_name.replace("index_qk", "q"): q, new_name.replace("index_qk", "k"): k}
        else:
            own[new_name] = index
    return own, others


def build_metadata(config, integer_tensors):
    metadata = {key: config[config_key] for key, config_key in _SIZE_KEYS.items()}
    for name, tensor in integer_tensors.items():
        metadata[_HASH_KEYS[name.rpartition(".")[2]]] = tensor.tolist()

    ratio = config["indexer_compress_ratio"]
    return metadata | {
        "attention.compress_ratios": [0 if kind == "linear_attention" else ratio for kind in config["layer_types"]],
        "ple.layers": [number - 1 for number in config["ple_layer_ids"]],
    }
