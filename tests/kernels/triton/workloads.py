"""Launches every kernel of the Triton back end on an `AbsentGpu`, at the shapes of real models."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from benchmarks.shapes import SHAPES
from longstride.checkpoint.formats.dummy import DummyMatrixReader
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.kernels.layout import ImageBuffers, Layout, Sequences
from longstride.kernels.offload import HostWeight
from longstride.kernels.ops.all_reduce import NextNorm, SumOutput
from longstride.kernels.ops.attention import AttentionMask, QueryScaling
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, Queries, SlidingWindow
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.ops.hyper_connections import BlockEncoding, HostTable, HyperConnection, NgramHash
from longstride.kernels.ops.mamba2 import Mamba2Params
from longstride.kernels.ops.moe import ExpertShard, MoEWeights, Router, Scoring
from longstride.kernels.ops.qwen4 import RecentTokens
from longstride.kernels.peer_memory import PeerMemory
from longstride.kernels.triton.collectives.peer_exchange import peer_exchange
from longstride.kernels.triton.offload.host_blocks import decode_host_blocks
from longstride.kernels.triton.qwen4.block_masks import block_masks
from longstride.kernels.triton.qwen4.block_sparse_attention import ChosenBlocks
from longstride.kernels.weights import RMSNorm, WeightFormat
from longstride.startup.build import build_engine
from tests.kernels.harness import dtype_name
from tests.kernels.triton.absent_gpu import AbsentKernels

SMOLLM2_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 49_152,
    "max_position_embeddings": 8192,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}

# Formats and group sizes. Small groups have the most scales to hold, and with FP8 activations a group is BLOCK_K.
WHOLE_ROW = 0
ALL_FORMATS = [
    *((format, 32) for format in WeightFormat if format.quantized or format is WeightFormat.BFLOAT16),
    *((format, 256) for format in WeightFormat if format.has_super_groups),
    (WeightFormat.NVFP4, WHOLE_ROW),
    (WeightFormat.INT4_ZEROS, 128),
    (WeightFormat.FP8, WHOLE_ROW),
    (WeightFormat.FP8_W8A8, 128),
    (WeightFormat.FP8_W8A8, WHOLE_ROW),
]
QUICK_FORMATS = [
    (WeightFormat.INT8_ZEROS, 64),
    (WeightFormat.FP8, WHOLE_ROW),
    (WeightFormat.FP8_W8A8, 128),
    (WeightFormat.MXFP4, 32),
    (WeightFormat.INT5_K, 256),
    (WeightFormat.IQ3_XXS, 256),
]
# Each of these takes another way to float16.
FLOAT16_FORMATS = [WeightFormat.INT4_ZEROS, WeightFormat.FP8, WeightFormat.MXFP4, WeightFormat.INT4_K]

ALL_TIERS = [2**power for power in range(12)]
TIER = 16  # of the workloads that launch one tier
EPS = 1e-6


def launch_all(gpu):
    start_engine(gpu, "Qwen3.6-35B-A3B-GPTQ-Int4", speculative_algorithm="NEXTN", kv_cache_dtype="fp8_e4m3")
    launch_collectives_and_drafting(gpu)
    launch_offloading(gpu)
    launch_multimodal(gpu)
    launch_mamba2(gpu)
    launch_qwen4(gpu)
    launch_partial_block_attention(gpu)
    launch_lora(gpu)
    launch_permuted_input(gpu)
    launch_sliding_attention(gpu, 16, 2, 512)
    launch_hyper_connections(gpu)
    launch_sparse_mla(gpu, ratio=2, num_indexer_heads=32, candidates=CandidateBlocks(8, 2048))
    launch_sharded_sparse_mla(gpu)
    if gpu.quick:
        launch_some_formats(gpu)
    else:
        launch_all_variants(gpu)


def launch_some_formats(gpu):
    launch_gemms(gpu, WeightFormat.INT4, 32, tiers=[1, 2048])
    for format, group_size in QUICK_FORMATS:
        launch_gemms(gpu, format, group_size, tiers=[64])


def launch_all_variants(gpu):
    for format, group_size in ALL_FORMATS:
        launch_gemms(gpu, format, group_size, with_moe=True)
    for format in FLOAT16_FORMATS:
        launch_gemms(gpu, format, 32, torch.float16)

    launch_sliding_attention(gpu, 64, 8, 64)
    launch_sliding_attention(gpu, 16, 8, 256)
    launch_sliding_attention(gpu, 8, 1, 512, kv_scales=(1.0, 1.0))
    launch_sliding_attention(gpu, 8, 1, 512, torch.float32)
    launch_lora(gpu, tier=2048)
    launch_lora(gpu, torch.float32)
    launch_wide_gdn_heads(gpu, head_k_dim=128, head_v_dim=256)
    launch_mamba2(gpu, torch.float32)
    launch_qwen4(gpu, torch.float32)
    launch_qwen4(gpu, kv_scales=(1.0, 1.0))
    launch_hyper_connections(gpu, torch.float32, hidden_size=5120)
    launch_sparse_mla(gpu, ratio=0, num_indexer_heads=0)
    launch_sparse_mla(gpu, ratio=4)
    launch_sparse_mla(gpu, ratio=128, num_indexer_heads=0)
    launch_sparse_mla(gpu, ratio=4, num_heads=8)
    launch_sparse_mla(gpu, ratio=4, dtype=torch.float32)
    launch_deepseek_gemms(gpu, group_size=128)
    launch_deepseek_gemms(gpu, group_size=32)

    start_engine(gpu, "Qwen3.5-9B", drafter="Qwen3.5-9B-DFlash")
    start_engine(gpu, "Qwen3.8-Flash-Next", speculative_algorithm="NEXTN")
    start_engine(gpu, "SmolLM2-135M", quantization="int4")
    start_engine(gpu, "Qwen3.6-35B-A3B", dtype="float32")


def begin_workload(gpu, description, dtype=torch.bfloat16):
    """Names the launches that follow, and returns a back end for them."""
    gpu.workload = description
    return AbsentKernels(dtype, gpu)


def new_layout(kernels, max_model_len=4096, shard=()):
    """Returns a layout whose metadata has been prepared. `shard` is a rank and the number of ranks that share KV."""
    sequences = Sequences(64, max_model_len, kernels.page_size, kernels.device, *shard)
    layout = Layout(TIER, TIER, sequences)
    kernels.prepare_metadata(layout)
    return layout


def int32_zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def new_mlp(kernels, hidden_size, intermediate_size, format, group_size=32, num_experts=1):
    gate_up = kernels.new_weight(2 * intermediate_size, hidden_size, format, True, group_size, num_experts)
    down = kernels.new_weight(hidden_size, intermediate_size, format, False, group_size, num_experts)
    return gate_up, down


def start_engine(gpu, model, drafter=None, **options):
    """Starts an engine with two layers of a model, which launches every tier."""
    gpu.workload = " ".join([model, *options.values()])
    options |= {"load_format": "dummy", "context_length": 4096, "max_total_tokens": 4096, "disable_radix_cache": True}
    config = SHAPES.get(model, SMOLLM2_CONFIG) | {"num_hidden_layers": 2, "full_attention_interval": 2}

    with tempfile.TemporaryDirectory() as model_folder, tempfile.TemporaryDirectory() as drafter_folder:
        Path(model_folder, "config.json").write_text(json.dumps(config))
        if drafter:
            one_layer = {"num_hidden_layers": 1, "dflash_config": {"mask_token_id": 0, "target_layer_ids": [0]}}
            Path(drafter_folder, "config.json").write_text(json.dumps(SHAPES[drafter] | one_layer))
            options["speculative_draft_model_path"] = drafter_folder

        source = ModelSource(model_folder)
        with mock.patch.object(DummyMatrixReader, "read_blocks", return_value=[]):  # draws no weights
            build_engine(source, EngineOptions(**options), backend=lambda dtype: AbsentKernels(dtype, gpu))


def launch_gemms(gpu, format, group_size, dtype=torch.bfloat16, with_moe=False, tiers=ALL_TIERS):
    """Launches Qwen3.5-9B's MLP, and Qwen3.6-35B-A3B's MoE layer with a shared expert in the same format."""
    kernels = begin_workload(gpu, f"{format.value}/{group_size or 'row'} weights, {dtype_name(dtype)} inputs", dtype)
    num_tokens = int32_zeros(1)
    gate_up, down = new_mlp(kernels, 4096, 12288, format, group_size)

    router = kernels.new_weight(257, 2048, WeightFormat(dtype_name(dtype)))
    routed = new_mlp(kernels, 2048, 512, format, group_size, num_experts=256)
    shared = new_mlp(kernels, 2048, 512, format, group_size)
    moe = MoEWeights(Router(router, top_k=8), *routed, shared)

    kernels.embed(down, int32_zeros(TIER), num_tokens)
    for tier in tiers:
        x = torch.empty(tier, 4096, dtype=dtype)
        residual = torch.empty(tier, 4096)
        intermediate = kernels.linear(x, gate_up, num_tokens)
        kernels.linear(intermediate, down, num_tokens, residual=residual)
        if with_moe:
            kernels.fused_moe(x[:, :2048], moe, num_tokens, residual=residual[:, :2048])


def launch_multimodal(gpu):
    """Launches M-RoPE as a draft step and as the target's step do, the overlay, and a vision tower's ops."""
    kernels = begin_workload(gpu, "images")
    layout = new_layout(kernels)
    images = ImageBuffers(torch.empty(TIER, 5120), int32_zeros(TIER), int32_zeros(TIER), int32_zeros(TIER, 3))
    kernels.mrope_cos_sin(torch.empty(32), int32_zeros(32), 1, layout)
    layout.images = images
    kernels.mrope_cos_sin(torch.empty(32), int32_zeros(32), 1, layout)
    kernels.overlay_embeddings(torch.empty(TIER, 5120), images.overlay, images.indices, layout.num_tokens)

    addend = torch.empty(TIER, 1152, dtype=kernels.dtype)
    kernels.vision_norm(torch.empty(TIER, 1152), addend, torch.empty(1152), torch.empty(1152), 1e-6, kernels.dtype)
    attention = kernels.new_vision_attention(TIER, 16, 72, kernels.dtype)
    attention.store(slice(0, TIER), torch.empty(TIER, 3 * 1152, dtype=kernels.dtype), torch.empty(TIER, 2, 36))


def launch_lora(gpu, dtype=torch.bfloat16, tier=TIER):
    """Launches Qwen3.5-9B's MLP with room for eight adapters."""
    kernels = begin_workload(gpu, f"LoRA for {tier} tokens in {dtype_name(dtype)}", dtype)
    layout = Layout(tier, TIER, Sequences(64, 4096, kernels.page_size, kernels.device))
    layout.lora_indices = int32_zeros(tier)
    gate_up, down = new_mlp(kernels, 4096, 12288, WeightFormat(dtype_name(dtype)))
    residual = torch.empty(tier, 4096)

    gate_up_lora = kernels.new_lora(gate_up, [12288, 12288], max_loras=8, max_rank=16)
    down_lora = kernels.new_lora(down, [4096], max_loras=8, max_rank=16)
    intermediate = kernels.lora_linear(residual.to(dtype), gate_up, gate_up_lora, layout)
    kernels.lora_linear(intermediate, down, down_lora, layout, residual=residual)


def launch_permuted_input(gpu):
    """Launches a GEMM whose weight has its columns in another order, as GPTQ's `desc_act` leaves them."""
    kernels = begin_workload(gpu, "permuted inputs")
    weight = kernels.new_weight(64, 512, WeightFormat.BFLOAT16)
    weight.input_permutation = int32_zeros(1, 512)
    kernels.linear(torch.empty(TIER, 512, dtype=kernels.dtype), weight, int32_zeros(1))


def launch_deepseek_gemms(gpu, group_size):
    """Launches DeepSeek-V4-Flash's grouped output projection, and its MoE layer with both kinds of routing."""
    kernels = begin_workload(gpu, f"DeepSeek-V4's GEMMs in groups of {group_size}")
    num_tokens = int32_zeros(1)
    output_projection = kernels.new_weight(1024, 4096, WeightFormat.FP8_W8A8, False, group_size, 8)

    router = kernels.new_weight(256, 4096, WeightFormat.BFLOAT16)
    routed = new_mlp(kernels, 4096, 2048, WeightFormat.MXFP4, num_experts=256)
    shared = new_mlp(kernels, 4096, 2048, WeightFormat.FP8_W8A8, group_size)
    for gate_up, _ in (routed, shared):
        gate_up.swiglu_limit = 10.0
    softplus = Router(router, top_k=6, scoring=Scoring.SQRT_SOFTPLUS)
    biased_moe = MoEWeights(replace(softplus, correction_bias=torch.empty(256)), *routed, shared)
    hashed_moe = MoEWeights(replace(softplus, hash_table=int32_zeros(9, 6)), *routed, shared)

    for tier in ALL_TIERS:
        x = torch.empty(tier, 8 * 4096, dtype=kernels.dtype)
        kernels.linear(x, output_projection, num_tokens)
        kernels.fused_moe(x[:, :4096], biased_moe, num_tokens)
        kernels.fused_moe(x[:, :4096], hashed_moe, num_tokens, token_ids=int32_zeros(tier))


def launch_collectives_and_drafting(gpu):
    """Launches the kernels that only several ranks need, and those of the drafters that `start_engine` leaves out."""
    kernels = begin_workload(gpu, "collectives and drafting")
    layout = new_layout(kernels, shard=(1, 2))
    num_tokens = layout.num_tokens
    q = torch.empty(TIER, 16, 256, dtype=kernels.dtype)
    residual = torch.empty(TIER, 4096)

    kv_cache = kernels.new_kv_cache(4, 2, 256)
    mask = AttentionMask(causal=False, sliding_window=2048)
    partials, lse = kernels.partial_attention(q, kv_cache, 1, layout, mask)
    partials = kernels.sum_ranks(partials.view(TIER, 1, -1), num_tokens, out_dtype=kernels.partial_dtype)
    kernels.merge_attention_states(partials.view(TIER, 2, 8, 256), lse.view(TIER, 2, 8), num_tokens, q[:, :8])
    kernels.sum_ranks(torch.empty(TIER, 2, 4096, dtype=kernels.partial_dtype), num_tokens, residual)

    peers = PeerMemory(2, tuple(2**40 + rank * 2**30 for rank in range(4)), int32_zeros(1))
    out = SumOutput(residual, True, NextNorm(RMSNorm(torch.empty(4096), 1e-6), kernels.new_matrix(TIER, 4096)))
    kernels.peer_all_reduce(residual, peers, num_tokens, out, is_two_shot=True)
    peer_exchange(gpu, [q.flatten(1), q[:, 0]], peers, num_tokens)
    kernels.split_num_tokens(num_tokens, 512, 2)

    records = torch.empty(TIER, 16, dtype=torch.int32)
    logits = kernels.pad_logits(torch.empty(layout.max_outputs, 4096), 4096, 8192, layout.num_outputs)
    winners = kernels.find_winners(logits, records, layout)
    kernels.merge_winners(winners[:, None].expand(-1, 2, -1), records, layout)
    kernels.place_own_logits(torch.empty(8, 2, 4096), 8, 8192, layout)
    kernels.adopt_samples(records.view(-1, 2, 16), records, layout)

    router = Router(kernels.new_weight(256, 4096, WeightFormat.BFLOAT16), top_k=8, shard=ExpertShard(64, 256))
    some_experts = MoEWeights(router, *new_mlp(kernels, 4096, 512, WeightFormat.BFLOAT16, num_experts=32))
    kernels.fused_moe(q.flatten(1), some_experts, num_tokens)

    x = q[:, 0]
    for op in ElementwiseOp:
        kernels.elementwise(op, (x, x, x), num_tokens, q[:, 1])
    hidden_states = q.flatten(1)
    kernels.dynamic_conv1d(
        hidden_states, torch.empty(2, 4096), hidden_states[:, :512], layout, residual, accumulate=True
    )
    kernels.scatter_logits(torch.empty(TIER, 64), int32_zeros(TIER, 64), num_tokens, 248_320)


def launch_sliding_attention(gpu, num_heads, num_kv_heads, head_dim, dtype=torch.bfloat16, kv_scales=None):
    """Launches attention with all that gpt-oss, Gemma 4 and Ministral 3 add to it, and Gemma's other small ops."""
    kernels = begin_workload(gpu, f"sliding attention with heads of {head_dim} in {dtype_name(dtype)}", dtype)
    layout = new_layout(kernels)
    q = torch.empty(TIER, num_heads, head_dim, dtype=dtype)
    k = q[:, :num_kv_heads]
    norm = RMSNorm(torch.empty(head_dim), EPS)
    cos_sin = torch.empty(TIER, 2, head_dim // 2)
    kv_cache = kernels.new_kv_cache(4, num_kv_heads, head_dim, kv_scales)
    kv_cache = replace(kv_cache, page_table=layout.sequences.page_table)

    kernels.rope(q, norm, cos_sin, layout)
    kernels.rope_and_cache(
        q, k, k, (norm, norm), cos_sin, kv_cache, layout, norm, QueryScaling(beta=0.1, period=16_384)
    )
    kernels.paged_attention(q, kv_cache, 1, layout, None, AttentionMask(sliding_window=1024), torch.empty(num_heads))

    x = torch.empty(TIER, head_dim)
    kernels.add_rms_norm(x, norm, layout.num_tokens, x, torch.empty(1))
    kernels.soft_cap(x, 30, layout.num_outputs)


def launch_wide_gdn_heads(gpu, head_k_dim, head_v_dim):
    """Launches the gated delta rule with larger heads than any of the models has."""
    kernels = begin_workload(gpu, f"GDN heads of {head_k_dim} by {head_v_dim}")
    layout = new_layout(kernels)
    num_heads = 16
    k = torch.empty(TIER, num_heads, head_k_dim, dtype=kernels.dtype)
    v = torch.empty(TIER, num_heads, head_v_dim, dtype=kernels.dtype)
    gate = torch.empty(TIER, num_heads, dtype=kernels.dtype)

    params = GdnParams(torch.empty(num_heads), torch.empty(num_heads), RMSNorm(torch.empty(head_v_dim), EPS))
    ssm_state = torch.empty(4, num_heads, head_k_dim, head_v_dim)
    update_width = kernels.buffered_update_width(num_heads, num_heads, head_k_dim, head_v_dim)
    buffered_updates = torch.empty(4, 15, update_width)
    kernels.gated_delta_rule(k, k, v, v, gate, gate, params, ssm_state, buffered_updates, layout)


def launch_hyper_connections(gpu, dtype=torch.bfloat16, hidden_size=4096):
    """Launches the mHC and Engram ops on four residual streams."""
    kernels = begin_workload(gpu, f"hyper-connections of {hidden_size} in {dtype_name(dtype)}", dtype)
    layout = new_layout(kernels)
    num_tokens = layout.num_tokens
    streams = torch.empty(TIER, 4, hidden_size)
    connection = HyperConnection(torch.empty(24, 4 * hidden_size), *torch.empty(2, 24), EPS, EPS, 20)

    layer_input, gates = kernels.mhc_pre(streams, connection, num_tokens)
    pre_gates = gates[:, :4]
    kernels.mhc_pre(streams, connection, num_tokens, pre_gates)
    new_streams = kernels.mhc_post(streams, layer_input, gates, num_tokens)
    kernels.mhc_reduce(new_streams, pre_gates, num_tokens)
    kernels.mhc_post_pre(streams, layer_input, gates, connection, RMSNorm(torch.empty(hidden_size), EPS), num_tokens)

    integers = int32_zeros(24)
    kernels.hash_ngrams(NgramHash(integers, 0, integers[:4].long(), integers, integers), layout)
    kv = torch.empty(TIER, 5, hidden_size, dtype=dtype)
    kernels.engram_gate(streams, kv, streams[0], EPS, num_tokens)


def launch_sparse_mla(gpu, ratio, num_heads=64, num_indexer_heads=64, candidates=None, dtype=torch.bfloat16):
    """Launches one of DeepSeek-V4's attention layers. At ratio 0 it has only the sliding window."""
    kernels = begin_workload(gpu, f"{num_heads} MLA heads at ratio {ratio} in {dtype_name(dtype)}", dtype)
    layout = new_layout(kernels, max_model_len=2**17)
    head_dim = 512
    x = torch.empty(TIER, head_dim)
    norm = RMSNorm(torch.empty(head_dim), EPS)
    inv_freq = torch.empty(32)
    cos_sin = kernels.rope_cos_sin(inv_freq, 1, layout)
    kv = kernels.rms_norm_rope(x, norm, cos_sin, layout.num_tokens)

    compressed_kv = None
    if ratio:
        width = 2 * head_dim if ratio == 4 else head_dim
        compressed_kv = kernels.new_compressed_kv(4, ratio, head_dim)
        projected = torch.empty(TIER, 2 * width)
        compressor_cache = torch.empty(4, 2 * ratio + 5, 2 * width)
        pooled = kernels.compress_kv(projected, compressor_cache, torch.empty(ratio, width), head_dim, layout)
        kernels.store_compressed_kv(pooled, norm, inv_freq, compressed_kv, layout)

    topk_indices = None
    if num_indexer_heads:
        indexer_q = torch.empty(TIER, num_indexer_heads, 128, dtype=dtype)
        indexer_queries = kernels.prepare_queries(indexer_q, None, cos_sin, layout.num_tokens)
        head_weights = x[:, :num_indexer_heads]
        compressed_k = kernels.new_compressed_kv(4, ratio, 128)
        for _ in range(2):  # the second call searches the candidate blocks that the first has listed
            topk_indices, candidates = kernels.indexer_top_k(
                indexer_queries, head_weights, cos_sin, compressed_k, 512, layout, candidates
            )

    q = torch.empty(TIER, num_heads, head_dim, dtype=dtype)
    is_bidirectional = ratio == 0
    window = SlidingWindow(torch.empty(4, 133, head_dim, dtype=dtype), 128, is_bidirectional)
    sinks = torch.empty(num_heads)
    queries = kernels.prepare_queries(q, EPS, cos_sin, layout.num_tokens)
    kernels.sparse_mla(queries, cos_sin, kv, window, sinks, layout, compressed_kv, topk_indices)
    kernels.write_window_cache(kv, window.cache, layout)


def launch_sharded_sparse_mla(gpu):
    """Launches the kernels that read a compressed KV as one of two DCP ranks does, on an FP8 cache."""
    kernels = begin_workload(gpu, "sparse MLA with DCP and FP8")
    layout = new_layout(kernels, max_model_len=2**17, shard=(1, 2))
    inv_freq = torch.empty(32)
    cos_sin = torch.empty(TIER, 2, 32)
    x = torch.empty(TIER, 512)
    compressed_kv = kernels.new_compressed_kv(4, 2, 512, scale=0.5, interleave=8)
    kernels.store_compressed_kv(x, RMSNorm(x[0], EPS), inv_freq, compressed_kv, layout)

    indexer_queries = Queries(torch.empty(TIER, 64, 128, dtype=kernels.dtype), None)
    compressed_k = kernels.new_compressed_kv(4, 2, 128, scale=0.5, interleave=8)
    kernels.indexer_top_k(indexer_queries, x[:, :64], cos_sin, compressed_k, 512, layout, CandidateBlocks(8, 2048))
    topk_indices = kernels.merge_top_k(int32_zeros(TIER, 2, 1024), 1, 8, layout.num_tokens)

    q = torch.empty(TIER, 64, 512, dtype=kernels.dtype)
    window = SlidingWindow(torch.empty(4, 133, 512, dtype=kernels.dtype), 128)
    kernels.partial_sparse_mla(Queries(q, None), cos_sin, q[:, 0], window, x[0], layout, compressed_kv, topk_indices)


def launch_offloading(gpu):
    """Launches the GPU's part of host tables and host experts."""
    kernels = begin_workload(gpu, "offloading")
    kernels.host_callbacks.gpu_can_wait = True
    num_tokens = int32_zeros(1)
    indices = int32_zeros(TIER, 24)

    values = torch.empty(4, 256, dtype=torch.float8_e4m3fn)
    scales = torch.empty(4, 8, dtype=torch.uint8)
    kernels.host_embedding(HostTable(values, scales), indices, num_tokens)
    kernels.host_embedding(HostTable(values.bfloat16()), indices, num_tokens)

    def launch_two_layers(first_id, num_router_outputs, shared=None, hash_table=None):
        router = kernels.new_weight(num_router_outputs, 2048, WeightFormat.BFLOAT16)
        layers = []
        for layer_id in (first_id, first_id + 1):
            routed = HostWeight(
                0, 0, WeightFormat.INT4, False, values, num_experts=256, kernels=mock.Mock(), layer_id=layer_id
            )
            moe = MoEWeights(Router(router, top_k=8, hash_table=hash_table), routed, routed, shared)
            layers.append(moe)

        x = torch.empty(TIER, 2048, dtype=kernels.dtype)
        residual = torch.empty(TIER, 2048) if shared else None
        for moe in (*layers, layers[0]):  # once the second layer is known, the first also sends a prediction
            kernels.fused_moe(x, moe, num_tokens, residual=residual, token_ids=int32_zeros(TIER))

    shared = new_mlp(kernels, 2048, 512, WeightFormat.BFLOAT16)
    launch_two_layers(0, num_router_outputs=257, shared=shared)
    launch_two_layers(2, num_router_outputs=256, shared=shared, hash_table=indices)
    launch_two_layers(4, num_router_outputs=256)


def launch_mamba2(gpu, dtype=torch.bfloat16):
    kernels = begin_workload(gpu, f"Mamba-2, {dtype_name(dtype)}", dtype)
    layout = new_layout(kernels)
    x = torch.empty(TIER, 64, 64, dtype=dtype)
    b = torch.empty(TIER, 8, 128, dtype=dtype)
    per_head = torch.empty(64)
    ssm_state = torch.empty(1, 64, 128, 64)
    buffered_updates = torch.empty(1, 18, kernels.buffered_update_width(8, 64, 128, 64))

    params = Mamba2Params(per_head, per_head, per_head)
    output = kernels.mamba2_scan(x, b, b, x, x[:, 0], params, ssm_state, buffered_updates, layout)
    kernels.group_rms_norm(output.view(TIER, 8, 512), RMSNorm(torch.empty(4096), EPS), layout.num_tokens)


def launch_partial_block_attention(gpu):
    kernels = begin_workload(gpu, "Qwen4 with DCP")
    layout = new_layout(kernels, shard=(1, 2))
    q = torch.empty(TIER, 12, 256, dtype=torch.bfloat16)
    kernels.partial_block_sparse_attention(
        q, kernels.new_kv_cache(4, 1, 256), 0.0625, int32_zeros(TIER, 512), 4, layout
    )


def launch_qwen4(gpu, dtype=torch.bfloat16, kv_scales=None):
    """Launches Qwen4's own ops at Flash-Next's sizes."""
    kernels = begin_workload(gpu, f"Qwen4, {dtype_name(dtype)}, KV scales {kv_scales}", dtype)
    layout = new_layout(kernels)
    streams = torch.empty(TIER, 4, 2560)
    norm = RMSNorm(torch.empty(4 * 2560), EPS)
    gate_logits = torch.empty(TIER, 4, dtype=dtype)
    _, x = kernels.inject_and_norm(streams, streams[:, 0], gate_logits, norm, layout.num_tokens)
    kernels.mix_streams(x.view(streams.shape), x.view(streams.shape), layout.num_tokens)

    def recent_tokens(width, dtype):
        return RecentTokens(torch.empty(TIER, width, dtype=dtype), torch.empty(4, 13, width, dtype=dtype))

    kernels.add_dilated_conv1d(streams, streams, recent_tokens(4 * 2560, dtype), torch.empty(4, 4 * 2560), 3, layout)
    compressed_k = kernels.new_compressed_kv(4, 4, 128)
    kernels.store_index_keys(recent_tokens(128, dtype), recent_tokens(64, torch.float32), norm, compressed_k, layout)

    q = torch.empty(TIER, 24, 256, dtype=dtype)
    kv_cache = kernels.new_kv_cache(4, 2, 256, kv_scales)
    kernels.block_sparse_attention(q, kv_cache, 0.0625, int32_zeros(TIER, 512), 4, layout, q)
    block_masks(gpu, ChosenBlocks(int32_zeros(TIER, 512), 4), layout, num_pages=256)

    stored_rows = torch.empty(TIER, 16 * 5 * 24, dtype=torch.uint8)
    embeddings = torch.empty(TIER, 2560, dtype=dtype)
    decode_host_blocks(gpu, stored_rows, BlockEncoding(torch.empty(32), True), layout.num_tokens, embeddings)
