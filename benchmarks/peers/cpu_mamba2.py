"""Races llama.cpp on a CPU with one GGUF file: the first layers of granite-4.0-h-tiny, with random weights.

    python -m benchmarks.peers.cpu_mamba2 --llama-bin DIR

Ten layers are one period of the model, with nine of Mamba-2. The matrices are Q4_0, and the tied embedding Q8_0. The
vocabulary is cut by as much as the layers, so that the LM head keeps its share of the bytes.
"""

from pathlib import Path

import gguf
import numpy as np

from benchmarks.peers.random_gguf import RNG, add_matrix, finish, race, random_floats
from benchmarks.shapes import SHAPES
from longstride.kernels.ops.recurrent import CONV_KERNEL_SIZE

CONFIG = SHAPES["granite-4.0-h-tiny"]
HIDDEN_SIZE = CONFIG["hidden_size"]
INNER_SIZE = CONFIG["mamba_expand"] * HIDDEN_SIZE
_Q4_0_CODE_STD = 4.6


def write_gguf(file: Path, num_layers: int) -> None:
    vocab_size = CONFIG["vocab_size"] * num_layers // CONFIG["num_hidden_layers"] // 64 * 64
    layer_types = CONFIG["layer_types"][:num_layers]
    writer = gguf.GGUFWriter(file, "granitehybrid")
    add_settings(writer, layer_types, vocab_size)

    add_matrix(writer, "token_embd", vocab_size, HIDDEN_SIZE)
    writer.add_tensor("output_norm.weight", np.ones(HIDDEN_SIZE, np.float32))
    for layer, layer_type in enumerate(layer_types):
        block = f"blk.{layer}"
        for norm in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"{block}.{norm}.weight", np.ones(HIDDEN_SIZE, np.float32))
        add_mixer = add_mamba if layer_type == "mamba" else add_attention
        add_mixer(writer, block)
        add_moe(writer, block)
    finish(writer)


def add_settings(writer: gguf.GGUFWriter, layer_types: list[str], vocab_size: int) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(vocab_size)
    writer.add_block_count(len(layer_types))
    writer.add_context_length(CONFIG["max_position_embeddings"])
    writer.add_embedding_length(HIDDEN_SIZE)
    writer.add_layer_norm_rms_eps(CONFIG["rms_norm_eps"])
    writer.add_residual_scale(CONFIG["residual_multiplier"])
    writer.add_embedding_scale(CONFIG["embedding_multiplier"])
    writer.add_rope_scaling_finetuned(False)

    writer.add_head_count(CONFIG["num_attention_heads"])
    writer.add_head_count_kv([0 if kind == "mamba" else CONFIG["num_key_value_heads"] for kind in layer_types])
    writer.add_ssm_conv_kernel(CONV_KERNEL_SIZE)
    writer.add_ssm_inner_size(INNER_SIZE)
    writer.add_ssm_state_size(CONFIG["mamba_d_state"])
    writer.add_ssm_group_count(CONFIG["mamba_n_groups"])
    writer.add_ssm_time_step_rank(CONFIG["mamba_n_heads"])

    writer.add_feed_forward_length(CONFIG["intermediate_size"])
    writer.add_expert_shared_feed_forward_length(CONFIG["shared_intermediate_size"])
    writer.add_expert_count(CONFIG["num_local_experts"])
    writer.add_expert_used_count(CONFIG["num_experts_per_tok"])


def add_mamba(writer: gguf.GGUFWriter, block: str) -> None:
    num_heads = CONFIG["mamba_n_heads"]
    num_groups = CONFIG["mamba_n_groups"]
    conv_size = INNER_SIZE + 2 * num_groups * CONFIG["mamba_d_state"]
    add_q4_0(writer, f"{block}.ssm_in", INNER_SIZE + conv_size + num_heads, HIDDEN_SIZE)
    add_q4_0(writer, f"{block}.ssm_out", HIDDEN_SIZE, INNER_SIZE)

    writer.add_tensor(f"{block}.ssm_conv1d.weight", random_floats(conv_size, CONV_KERNEL_SIZE))
    writer.add_tensor(f"{block}.ssm_conv1d.bias", np.zeros(conv_size, np.float32))
    writer.add_tensor(f"{block}.ssm_dt.bias", np.full(num_heads, -3, np.float32))
    writer.add_tensor(f"{block}.ssm_a", np.full((num_heads, 1), -1, np.float32))
    writer.add_tensor(f"{block}.ssm_d", np.ones((num_heads, 1), np.float32))
    writer.add_tensor(f"{block}.ssm_norm.weight", np.ones((num_groups, INNER_SIZE // num_groups), np.float32))


def add_attention(writer: gguf.GGUFWriter, block: str) -> None:
    kv_size = HIDDEN_SIZE * CONFIG["num_key_value_heads"] // CONFIG["num_attention_heads"]
    for name, out_features in {"q": HIDDEN_SIZE, "k": kv_size, "v": kv_size, "output": HIDDEN_SIZE}.items():
        add_q4_0(writer, f"{block}.attn_{name}", out_features, HIDDEN_SIZE)


def add_moe(writer: gguf.GGUFWriter, block: str) -> None:
    num_experts = CONFIG["num_local_experts"]
    routed_size = CONFIG["intermediate_size"]
    shared_size = CONFIG["shared_intermediate_size"]
    writer.add_tensor(f"{block}.ffn_gate_inp.weight", random_floats(num_experts, HIDDEN_SIZE))
    for name in ("gate", "up"):
        add_q4_0(writer, f"{block}.ffn_{name}_exps", num_experts, routed_size, HIDDEN_SIZE)
        add_q4_0(writer, f"{block}.ffn_{name}_shexp", shared_size, HIDDEN_SIZE)
    add_q4_0(writer, f"{block}.ffn_down_exps", num_experts, HIDDEN_SIZE, routed_size)
    add_q4_0(writer, f"{block}.ffn_down_shexp", HIDDEN_SIZE, shared_size)


def add_q4_0(writer: gguf.GGUFWriter, name: str, *shape: int) -> None:
    """Adds random codes, with scales of both signs so that the weights' mean is zero."""
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[q4_0]
    *rows, in_features = shape
    blocks_shape = (*rows, in_features // block_size)
    blocks = RNG.integers(256, size=(*blocks_shape, block_bytes), dtype=np.uint8)

    scale = in_features**-0.5 / _Q4_0_CODE_STD
    scales = RNG.choice(np.array([-scale, scale], np.float16), size=(*blocks_shape, 1))
    blocks[..., :2] = scales.view(np.uint8)
    writer.add_tensor(f"{name}.weight", blocks.reshape(*rows, -1), raw_dtype=q4_0)


if __name__ == "__main__":
    race(__doc__, "granite-4.0-h-tiny", write_gguf, default_num_layers=10)
