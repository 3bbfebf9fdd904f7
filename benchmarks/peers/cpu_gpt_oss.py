"""Races llama.cpp on a CPU with one GGUF file: a few of gpt-oss-20b's layers, with random weights.

    python -m benchmarks.peers.cpu_gpt_oss --llama-bin DIR

As in the published files, the experts are MXFP4 and the other matrices Q8_0. The vocabulary is cut by as much as the
layers, so that the LM head keeps its share of the bytes.
"""

from pathlib import Path

import gguf
import numpy as np

from benchmarks.peers.random_gguf import RNG, add_matrix, finish, race, random_floats
from benchmarks.shapes import SHAPES

CONFIG = SHAPES["gpt-oss-20b"]
_MXFP4_EXPONENT = 127 - 7  # gives the weights a standard deviation near hidden_size ** -0.5


def write_gguf(file: Path, num_layers: int) -> None:
    hidden_size = CONFIG["hidden_size"]
    vocab_size = CONFIG["vocab_size"] * num_layers // CONFIG["num_hidden_layers"] // 64 * 64
    writer = gguf.GGUFWriter(file, "gpt-oss")
    add_settings(writer, num_layers, vocab_size)

    add_matrix(writer, "token_embd", vocab_size, hidden_size)
    add_matrix(writer, "output", vocab_size, hidden_size)
    writer.add_tensor("output_norm.weight", np.ones(hidden_size, np.float32))
    for layer in range(num_layers):
        add_layer(writer, f"blk.{layer}")

    finish(writer)


def add_settings(writer: gguf.GGUFWriter, num_layers: int, vocab_size: int) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(vocab_size)
    writer.add_block_count(num_layers)
    writer.add_context_length(CONFIG["max_position_embeddings"])
    writer.add_embedding_length(CONFIG["hidden_size"])
    writer.add_feed_forward_length(CONFIG["intermediate_size"])
    writer.add_expert_feed_forward_length(CONFIG["intermediate_size"])
    writer.add_expert_count(CONFIG["num_local_experts"])
    writer.add_expert_used_count(CONFIG["num_experts_per_tok"])
    writer.add_head_count(CONFIG["num_attention_heads"])
    writer.add_head_count_kv(CONFIG["num_key_value_heads"])
    writer.add_key_length(CONFIG["head_dim"])
    writer.add_value_length(CONFIG["head_dim"])
    writer.add_sliding_window(CONFIG["sliding_window"])
    writer.add_layer_norm_rms_eps(CONFIG["rms_norm_eps"])
    writer.add_rope_freq_base(CONFIG["rope_theta"])


def add_layer(writer: gguf.GGUFWriter, block: str) -> None:
    hidden_size = CONFIG["hidden_size"]
    intermediate_size = CONFIG["intermediate_size"]
    num_experts = CONFIG["num_local_experts"]
    q_size = CONFIG["num_attention_heads"] * CONFIG["head_dim"]
    kv_size = CONFIG["num_key_value_heads"] * CONFIG["head_dim"]

    for norm in ("attn_norm", "post_attention_norm"):
        writer.add_tensor(f"{block}.{norm}.weight", np.ones(hidden_size, np.float32))
    writer.add_tensor(f"{block}.attn_sinks.weight", random_floats(CONFIG["num_attention_heads"]))
    writer.add_tensor(f"{block}.ffn_gate_inp.weight", random_floats(num_experts, hidden_size))
    writer.add_tensor(f"{block}.ffn_gate_inp.bias", np.zeros(num_experts, np.float32))

    shapes = {"q": (q_size, hidden_size), "k": (kv_size, hidden_size), "v": (kv_size, hidden_size)}
    for name, (out_features, in_features) in (shapes | {"output": (hidden_size, q_size)}).items():
        add_matrix(writer, f"{block}.attn_{name}", out_features, in_features)
        writer.add_tensor(f"{block}.attn_{name}.bias", np.zeros(out_features, np.float32))

    add_experts(writer, f"{block}.ffn_gate_exps", intermediate_size, hidden_size)
    add_experts(writer, f"{block}.ffn_up_exps", intermediate_size, hidden_size)
    add_experts(writer, f"{block}.ffn_down_exps", hidden_size, intermediate_size)


def add_experts(writer: gguf.GGUFWriter, name: str, out_features: int, in_features: int) -> None:
    mxfp4 = gguf.GGMLQuantizationType.MXFP4
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[mxfp4]
    rows = (CONFIG["num_local_experts"], out_features)
    blocks = RNG.integers(256, size=(*rows, in_features // block_size, block_bytes), dtype=np.uint8)
    blocks[..., 0] = _MXFP4_EXPONENT
    writer.add_tensor(f"{name}.weight", blocks.reshape(*rows, -1), raw_dtype=mxfp4)
    writer.add_tensor(f"{name}.bias", np.zeros(rows, np.float32))


if __name__ == "__main__":
    race(__doc__, "gpt-oss-20b", write_gguf, default_num_layers=2)
