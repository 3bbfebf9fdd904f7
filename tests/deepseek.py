"""Small random DeepSeek-V4 and V4.1 checkpoints, with their drafters, in DeepSeek's own layout."""

import json
import string
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models

from longstride.kernels.weights import FP4_VALUES

YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256, "beta_fast": 32, "beta_slow": 1}
COMMON_SETTINGS = {
    "vocab_size": 203,
    "hidden_size": 64,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 8,
    "rope_theta": 1000,
    "compress_rope_theta": 4000,
    "rope_scaling": YARN,
    "index_n_heads": 24,  # with few, many entries would tie at 0
    "index_head_dim": 16,
    "index_topk": 6,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
    "swiglu_limit": 1.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-2,
    "dspark_block_size": 5,
    "dspark_markov_rank": 32,
    "dspark_noise_token_id": 200,
}
VERSION_SETTINGS = {
    "v4": {
        "num_hidden_layers": 4,
        "compress_ratios": [0, 4, 128, 4, 0, 0],
        "num_hash_layers": 1,
        "dspark_target_layer_ids": [1, 3],
    },
    "v41": {
        "num_hidden_layers": 6,
        "compress_ratios": [0, 2, 2, 1, 1, 1, 0, 0],
        "dspark_target_layer_ids": [2, 5],
        "kv_source_layer_ids": [1, 3],
        "index_source_layer_ids": [1, 3, 4],
        "rms_norm_eps": 1e-20,
        "candidate_source_layer_id": 3,
        "candidate_block_size": 4,
        "candidate_topk_blocks": 3,
        "engram_layer_ids": [0, 2],
        "engram_num_embeddings": [660, 900],
        "engram_vocab_size": 100,
        "engram_max_ngram_size": 4,
        "engram_n_heads": 2,
        "engram_head_dim": 32,
        "engram_pad_token_id": 52,
        "engram_compressed_vocab_size": 55,
        "dspark_n_routed_experts": 4,
        "dspark_num_experts_per_tok": 3,
    },
}
VERSIONS = list(VERSION_SETTINGS)
NUM_DRAFT_LAYERS = 2

# The vocabulary exercises Engram's token map. It has up to four spellings each of 50 words, two blanks that are alike,
# and four tokens that are like no other.
WORDS = [*string.ascii_lowercase, *(2 * letter for letter in string.ascii_lowercase[:24])]
SPELLINGS = [
    *WORDS,
    *(word.upper() for word in WORDS),
    *(f" {word}\n" for word in WORDS),
    *(f"{word}\u0301" for word in WORDS),
]
SPECIAL_TOKEN = "\uff58\uff58"  # xx at full width
TOKENS = [*SPELLINGS[:196], SPECIAL_TOKEN, " \t", "\n", "\u0301", "\u0302", "\ufffda", "\ufffdA"]
TOKEN_MAP = [*(token_id % 50 for token_id in range(196)), 49, 50, 50, 51, 52, 53, 54]

# The ends of the names of the modules that the releases quantize.
QUANTIZED_MODULES = (".w1", ".w2", ".w3", "wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "main_proj")
QUANTIZED_MODULES += ("engram.wkv", "engram.embed")
BLOCK_SIZE = 32


def write_deepseek(folder, version, *, dtype=torch.float32, quantized=False, **settings):
    """Writes a checkpoint, and returns its flat config and its tensors' exact values in float32.

    With `quantized` it is stored as the releases are: FP8, with MXFP4 routed experts.
    """
    torch.manual_seed(3)
    config = COMMON_SETTINGS | VERSION_SETTINGS[version] | settings

    stored = {}
    exact = {}
    for name, shape in _model_shapes(config, version).items():
        tensor = _random_tensor(name, shape, config)
        module = name.removesuffix(".weight")
        if quantized and module.endswith(QUANTIZED_MODULES):
            stored[name], stored[f"{module}.scale"], exact[name] = _quantize(module, tensor)
        else:
            stored[name] = tensor.to(dtype) if name.endswith("weight") else tensor
            exact[name] = stored[name].to(tensor.dtype)

    # A release with vision has these, which must be skipped.
    vision_tensors = ["vision.norm.weight", "aligner.w1.weight", "image_start", "mtp.0.ffn.gate.bias_vl"]
    if config.get("num_hash_layers"):
        vision_tensors.append("layers.0.ffn.gate.bias")
    for name in vision_tensors:
        stored[name] = torch.ones(4)

    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_config_json(config, version, dtype, quantized)))
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    _write_tokenizer(folder / "tokenizer.json")
    return config, exact


def in_transformers(config, tensors, folder):
    """Loads V4 into transformers, which maps DeepSeek's tensor names by its own rules."""
    own_copy = json.loads(json.dumps(config))
    transformers.DeepseekV4Config(**own_copy, eos_token_id=None).save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    model, report = transformers.DeepseekV4ForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


def _config_json(config, version, dtype, quantized):
    values = {
        "architectures": [f"Deepseek{version.upper()}ForCausalLM"],
        "model_type": f"deepseek_{version}",
        "dtype": str(dtype).removeprefix("torch."),
        "eos_token_id": None,
    }
    if version == "v4":
        values |= config
    else:
        values["text_config"] = config

    if quantized:
        quantization = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [BLOCK_SIZE, BLOCK_SIZE]}
        values["quantization_config"] = quantization
        section = values if version == "v4" else quantization
        section["expert_dtype"] = "fp4"
    return values


def _write_tokenizer(file):
    vocab = {token: token_id for token_id, token in enumerate(TOKENS)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.add_special_tokens([SPECIAL_TOKEN])
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(file))


def _random_tensor(name, shape, config):
    if name.endswith("tid2eid"):
        vocab_size, top_k = shape
        shuffled_experts = torch.rand(vocab_size, config["n_routed_experts"]).argsort(1)
        return shuffled_experts[:, :top_k].contiguous()

    if len(shape) == 1:
        mean = 1 if name.endswith(("weight", "scale")) else 0
        return 0.3 * torch.randn(shape) + mean

    is_table = name.endswith(("ape", "embed.weight", "w1.weight", "_weight")) and ".ffn." not in name
    std = 1 if is_table else shape[1] ** -0.5
    return torch.randn(shape) * std


def _with_prefix(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _model_shapes(config, version):
    """Returns every tensor's shape by its name. Their order decides which random numbers each gets."""
    hidden_size = config["hidden_size"]
    vocab_size = config["vocab_size"]
    shapes = {
        "embed.weight": (vocab_size, hidden_size),
        "head.weight": (vocab_size, hidden_size),
        "norm.weight": (hidden_size,),
    }
    shapes |= _head_connection_shapes(config, version)

    extra_shapes = _v4_shapes if version == "v4" else _v41_shapes
    for index in range(config["num_hidden_layers"]):
        layer = _layer_shapes(config, config["n_routed_experts"]) | extra_shapes(config, index)
        if index < config.get("num_hash_layers", 0):
            del layer["ffn.gate.bias"]
            layer["ffn.gate.tid2eid"] = (vocab_size, config["num_experts_per_tok"])
        shapes |= _with_prefix(f"layers.{index}", layer)

    if config["dspark_block_size"]:
        shapes |= _drafter_shapes(config, version)
    return shapes


def _head_connection_shapes(config, version):
    if version != "v4":
        return {}
    num_streams = config["hc_mult"]
    return {
        "hc_head_fn": (num_streams, num_streams * config["hidden_size"]),
        "hc_head_base": (num_streams,),
        "hc_head_scale": (1,),
    }


def _drafter_shapes(config, version):
    hidden_size = config["hidden_size"]
    markov_rank = config["dspark_markov_rank"]
    num_experts = config.get("dspark_n_routed_experts", config["n_routed_experts"])

    shapes = {}
    for index in range(NUM_DRAFT_LAYERS):
        shapes |= _with_prefix(f"mtp.{index}", _layer_shapes(config, num_experts))
    shapes["mtp.0.main_proj.weight"] = (hidden_size, len(config["dspark_target_layer_ids"]) * hidden_size)
    shapes["mtp.0.main_norm.weight"] = (hidden_size,)

    markov_names = ("markov_w1", "markov_w2") if version == "v4" else ("embed", "head")
    heads = {f"markov_head.{name}.weight": (config["vocab_size"], markov_rank) for name in markov_names}
    heads["norm.weight"] = (hidden_size,)
    heads["confidence_head.proj.weight"] = (1, hidden_size + markov_rank)
    heads |= _head_connection_shapes(config, version)
    return shapes | _with_prefix(f"mtp.{NUM_DRAFT_LAYERS - 1}", heads)


def _layer_shapes(config, num_experts):
    hidden_size = config["hidden_size"]
    head_dim = config["head_dim"]
    num_heads = config["num_attention_heads"]
    q_rank = config["q_lora_rank"]
    o_rank = config["o_groups"] * config["o_lora_rank"]
    shapes = {
        "attn_norm.weight": (hidden_size,),
        "ffn_norm.weight": (hidden_size,),
        "ffn.gate.weight": (num_experts, hidden_size),
        "attn.wq_a.weight": (q_rank, hidden_size),
        "attn.q_norm.weight": (q_rank,),
        "attn.wq_b.weight": (num_heads * head_dim, q_rank),
        "attn.wkv.weight": (head_dim, hidden_size),
        "attn.kv_norm.weight": (head_dim,),
        "attn.wo_a.weight": (o_rank, num_heads * head_dim // config["o_groups"]),
        "attn.wo_b.weight": (hidden_size, o_rank),
    }

    intermediate_size = config["moe_intermediate_size"]
    routed_experts = [f"experts.{index}" for index in range(num_experts)]
    for expert in ["shared_experts", *routed_experts]:
        shapes[f"ffn.{expert}.w1.weight"] = (intermediate_size, hidden_size)
        shapes[f"ffn.{expert}.w3.weight"] = (intermediate_size, hidden_size)
        shapes[f"ffn.{expert}.w2.weight"] = (hidden_size, intermediate_size)
    shapes["attn.attn_sink"] = (num_heads,)
    shapes["ffn.gate.bias"] = (num_experts,)

    num_streams = config["hc_mult"]
    num_gates = (2 + num_streams) * num_streams
    for sublayer in ("attn", "ffn"):
        shapes[f"hc_{sublayer}_fn"] = (num_gates, num_streams * hidden_size)
        shapes[f"hc_{sublayer}_base"] = (num_gates,)
        shapes[f"hc_{sublayer}_scale"] = (3,)
    return shapes


def _compressor_shapes(config, head_dim, width):
    return {
        "wkv.weight": (width, config["hidden_size"]),
        "wgate.weight": (width, config["hidden_size"]),
        "norm.weight": (head_dim,),
    }


def _indexer_shapes(config):
    num_heads = config["index_n_heads"]
    return {
        "attn.indexer.wq_b.weight": (num_heads * config["index_head_dim"], config["q_lora_rank"]),
        "attn.indexer.weights_proj.weight": (num_heads, config["hidden_size"]),
    }


def _v4_shapes(config, layer_index):
    ratio = config["compress_ratios"][layer_index]
    is_sparse = ratio == 4

    def compressor(prefix, head_dim):
        width = 2 * head_dim if is_sparse else head_dim
        return _with_prefix(prefix, _compressor_shapes(config, head_dim, width) | {"ape": (ratio, width)})

    shapes = {}
    if ratio:
        shapes |= compressor("attn.compressor", config["head_dim"])
    if is_sparse:
        shapes |= compressor("attn.indexer.compressor", config["index_head_dim"])
        shapes |= _indexer_shapes(config)
    return shapes


def _v41_shapes(config, layer_index):
    shapes = {"ffn.gate.bias_vl": (config["n_routed_experts"],)}
    if layer_index in config["index_source_layer_ids"]:
        shapes |= _indexer_shapes(config)

    if layer_index in config["kv_source_layer_ids"]:
        head_dim = config["head_dim"]
        shapes |= _with_prefix("attn.compressor", _compressor_shapes(config, head_dim, head_dim))
        shapes["attn.indexer.wk.weight"] = (config["index_head_dim"], head_dim)
        shapes["attn.indexer.k_norm.weight"] = (config["index_head_dim"],)
        if config["compress_ratios"][layer_index] == 1:
            del shapes["attn.compressor.wgate.weight"]

    if layer_index in config["engram_layer_ids"]:
        shapes |= _engram_shapes(config, table_index=config["engram_layer_ids"].index(layer_index))
    return shapes


def _engram_shapes(config, table_index):
    hidden_size = config["hidden_size"]
    num_streams = config["hc_mult"]
    head_dim = config["engram_head_dim"]
    num_columns = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"]
    return {
        "engram.embed.weight": (config["engram_num_embeddings"][table_index], head_dim),
        "engram.wkv.weight": ((num_streams + 1) * hidden_size, num_columns * head_dim),
        "engram.q_weight": (num_streams, hidden_size),
        "engram.k_weight": (num_streams, hidden_size),
    }


class _Quantized(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor
    exact: torch.Tensor  # what they stand for


def _quantize(module, matrix):
    """Quantizes a routed expert to MXFP4, and any other matrix to FP8. The scales are powers of two."""
    is_routed = ".experts." in module
    block_rows = 1 if is_routed or module.endswith("embed") else BLOCK_SIZE
    blocks = matrix.view(-1, block_rows, matrix.shape[1] // BLOCK_SIZE, BLOCK_SIZE)
    largest_value = 6 if is_routed else 448
    exponents = (blocks.abs().amax((1, 3), keepdim=True) / largest_value).log2().ceil()
    scaled = (blocks / exponents.exp2()).view_as(matrix)

    if is_routed:
        fp4_values = torch.tensor(FP4_VALUES)
        codes = (scaled[..., None] - fp4_values).abs().argmin(2)
        two_per_byte = codes[:, ::2] + 16 * codes[:, 1::2]
        values = two_per_byte.byte().view(torch.int8)
        rounded = fp4_values[codes]
    else:
        values = scaled.to(torch.float8_e4m3fn)
        rounded = values.float()

    scales = (exponents[:, 0, :, 0] + 127).byte().view(torch.float8_e8m0fnu)
    exact = (rounded.view_as(blocks) * exponents.exp2()).view_as(matrix)
    return _Quantized(values, scales, exact)
