"""Compiles the Hopper kernels with NVRTC, which needs no GPU. Each checks its own shared memory as it compiles."""

import pytest
import torch

from longstride.kernels.layout import Layout, Sequences
from longstride.kernels.ops.attention import AttentionMask
from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.ops.mamba2 import Mamba2Params
from longstride.kernels.ops.moe import MoEWeights, Router, Scoring
from longstride.kernels.weights import Activation, RMSNorm, WeightFormat

pytest.importorskip("cuda.bindings")


@pytest.fixture
def compiled(monkeypatch):
    """Gives the back end of an absent H200, and the names of the CUDA kernels that its ops have compiled."""
    from longstride.kernels.hopper import driver
    from longstride.kernels.hopper.backend import HopperKernels
    from longstride.kernels.triton.launch import Gpu

    names = set()

    def compile_now(gpu, spec):
        assert driver.compile_kernel(spec).startswith(b"\x7fELF")
        names.add(spec.name)

    monkeypatch.setattr(driver, "_start_compiling", compile_now)
    monkeypatch.setattr(driver, "_encode", lambda *arguments: driver.NO_TENSOR_MAP)
    monkeypatch.setattr(Gpu, "launch", lambda *arguments, **keywords: None)
    gpu = Gpu("H200", num_sms=132, shared_memory_bytes=227 * 1024, capability=9, is_compile_only=True)
    return HopperKernels(torch.bfloat16, torch.device("cpu"), gpu), names


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        (
            WeightFormat.FP8_W8A8,
            {"gemm_fp8_kernel", "gemv_fp8_kernel", "rms_norm_quantize_fp8_kernel", "quantize_fp8_kernel"},
        ),
        (WeightFormat.INT4_ZEROS, {"gemm_int4_kernel"}),
        (WeightFormat.BFLOAT16, {"gemm_half_kernel", "gemv_half_kernel"}),
    ],
)
def test_an_mlp_compiles_for_few_tokens_and_for_many(compiled, format, expected):
    kernels, names = compiled
    up = kernels.new_weight(8192, 2304, format, True, 128)
    down = kernels.new_weight(2304, 4096, format, False, 128)
    if format is WeightFormat.BFLOAT16:
        up.activation = Activation.GELU_TANH
        down.bias = torch.zeros(2304)
    norm = RMSNorm(torch.ones(2304), 1e-6)
    num_tokens = torch.ones(1, dtype=torch.int32)
    for tier in (1, 1024):
        residual = torch.empty(tier, 2304)
        kernels.mlp(residual, up, down, num_tokens, norm=norm, residual=residual)
    assert names == expected


def test_a_gemm_with_adapters_compiles(compiled):
    kernels, names = compiled
    weight = kernels.new_weight(8192, 2048, WeightFormat.BFLOAT16, True)
    lora = kernels.new_lora(weight, [4096, 4096], max_loras=2, max_rank=16)
    for tier in (8, 128):
        layout = Layout(tier, 8, Sequences(1, 64, kernels.page_size, kernels.device))
        layout.lora_indices = torch.zeros(tier, dtype=torch.int32)
        kernels.lora_linear(torch.empty(tier, 2048, dtype=kernels.dtype), weight, lora, layout)
    assert names == {"lora_shrink_hopper_kernel", "gemv_half_kernel", "gemm_half_kernel"}


def test_an_moe_layer_compiles_for_few_tokens_and_for_many(compiled):
    kernels, names = compiled
    gate_up = kernels.new_weight(1024, 2048, WeightFormat.INT4, True, 128, num_experts=9)
    down = kernels.new_weight(2048, 512, WeightFormat.INT4, False, 128, num_experts=9)
    shared = (
        kernels.new_weight(1024, 2048, WeightFormat.BFLOAT16, True),
        kernels.new_weight(2048, 512, WeightFormat.BFLOAT16),
    )
    moe = MoEWeights(Router(kernels.new_weight(10, 2048, WeightFormat.BFLOAT16), top_k=8), gate_up, down, shared)
    for tier in (1, 16):
        kernels.fused_moe(torch.empty(tier, 2048, dtype=kernels.dtype), moe, torch.ones(1, dtype=torch.int32))
    few_token_names = {f"moe_{part}_hopper_kernel" for part in ("gate_up", "down")}
    assert names == {"gemv_half_kernel", "moe_route_hopper_kernel", "moe_gemm_int4_kernel", *few_token_names}


@pytest.mark.parametrize(("format", "name"), [(WeightFormat.MXFP4, "mxfp4"), (WeightFormat.BFLOAT16, "half")])
def test_experts_with_a_bias_and_a_sigmoid_router_compile(compiled, format, name):
    kernels, names = compiled
    up = kernels.new_weight(192, 320, format, num_experts=4)
    down = kernels.new_weight(320, 192, format, num_experts=4)
    up.activation = Activation.RELU2
    down.bias = torch.zeros(4 * 320)
    router_weight = kernels.new_weight(4, 320, WeightFormat.BFLOAT16)
    moe = MoEWeights(Router(router_weight, 2, Scoring.SIGMOID, correction_bias=torch.zeros(4)), up, down)
    for tier in (1, 8):
        x = torch.empty(tier, 320)
        kernels.fused_moe(x, moe, torch.ones(1, dtype=torch.int32), norm=RMSNorm(torch.ones(320), 1e-6))
    assert names >= {
        "moe_router_kernel",
        "moe_stream_gate_up_kernel",
        "moe_stream_down_kernel",
        f"moe_gemm_{name}_kernel",
    }


def test_mamba2_compiles(compiled):
    kernels, names = compiled
    layout = Layout(64, 1, Sequences(1, 64, kernels.page_size, kernels.device))
    kernels.prepare_metadata(layout)

    x = torch.empty(64, 2, 64, dtype=kernels.dtype)
    b = torch.empty(64, 1, 128, dtype=kernels.dtype)
    params = Mamba2Params(*torch.ones(3, 2))
    buffered_updates = torch.empty(1, 15, kernels.buffered_update_width(1, 2, 128, 64))
    kernels.mamba2_scan(x, b, b, x, x[..., 0], params, torch.empty(1, 2, 128, 64), buffered_updates, layout)
    assert names == {"mamba2_chunk_scan_hopper_kernel", "mamba2_decode_hopper_kernel"}


def test_deepseeks_experts_and_grouped_projection_compile(compiled):
    kernels, names = compiled
    gate_up = kernels.new_weight(512, 4096, WeightFormat.MXFP4, True, num_experts=6)
    down = kernels.new_weight(4096, 256, WeightFormat.MXFP4, num_experts=6)
    shared = (
        kernels.new_weight(512, 4096, WeightFormat.FP8_W8A8, True, 128),
        kernels.new_weight(4096, 256, WeightFormat.FP8_W8A8, False, 128),
    )
    gate_up.swiglu_limit = shared[0].swiglu_limit = 10.0
    moe = MoEWeights(Router(kernels.new_weight(6, 4096, WeightFormat.BFLOAT16), top_k=6), gate_up, down, shared)
    x = torch.empty(256, 4096, dtype=kernels.dtype)
    num_tokens = torch.ones(1, dtype=torch.int32)

    kernels.fused_moe(x[:1], moe, num_tokens)
    kernels.linear(x, kernels.new_weight(256, 1024, WeightFormat.FP8_W8A8, False, 128, num_experts=4), num_tokens)
    assert names >= {"moe_stream_gate_up_kernel", "moe_stream_down_kernel", "gemv_fp8_kernel", "gemm_fp8_kernel"}


@pytest.mark.parametrize(("format", "tier"), [(WeightFormat.INT5_K, 1), (WeightFormat.IQ3_S, 64)])
def test_the_block_decoder_compiles(compiled, format, tier):
    kernels, names = compiled
    weight = kernels.new_weight(64, 256, format, False, 256)
    kernels.linear(torch.empty(tier, 256, dtype=kernels.dtype), weight, torch.ones(1, dtype=torch.int32))
    assert names == {f"gemm_{format.name.lower()}_kernel"}


def test_attention_and_the_gated_delta_rule_compile(compiled):
    kernels, names = compiled
    layout = Layout(64, 1, Sequences(1, 64, kernels.page_size, kernels.device))
    kernels.prepare_metadata(layout)

    q = torch.empty(64, 2, 256, dtype=kernels.dtype)
    kernels.paged_attention(q, kernels.new_kv_cache(1, 1, 256), 1.0, layout, gate=q)
    kernels.paged_attention(q, kernels.new_kv_cache(1, 1, 256, scales=(1.0, 1.0)), 1.0, layout)

    heads = torch.empty(64, 2, 128, dtype=kernels.dtype)
    gate = torch.empty(64, 2, dtype=kernels.dtype)
    params = GdnParams(torch.ones(2), torch.ones(2), RMSNorm(torch.ones(128), 1e-6))
    buffered_updates = torch.empty(1, 15, kernels.buffered_update_width(2, 2, 128, 128))
    ssm_state = torch.empty(1, 2, 128, 128)
    kernels.gated_delta_rule(heads, heads, heads, heads, gate, gate, params, ssm_state, buffered_updates, layout)

    gdn_names = {f"gdn_{part}_hopper_kernel" for part in ("decode", "chunk_prepare", "chunk_scan")}
    attention_names = {
        f"{part}_hopper_kernel"
        for part in ("prefill_attention", "decode_attention", "decode_attention_fp8", "merge_attention")
    }
    assert names == attention_names | gdn_names


@pytest.mark.parametrize(("num_heads", "head_dim"), [(3, 64), (2, 512)])
def test_windows_odd_groups_and_wide_heads_compile(compiled, num_heads, head_dim):
    kernels, names = compiled
    layout = Layout(64, 1, Sequences(1, 64, kernels.page_size, kernels.device))
    kernels.prepare_metadata(layout)
    q = torch.empty(64, num_heads, head_dim, dtype=kernels.dtype)
    kernels.paged_attention(q, kernels.new_kv_cache(1, 1, head_dim), 1.0, layout, mask=AttentionMask(sliding_window=9))
    assert names == {f"{part}_attention_hopper_kernel" for part in ("prefill", "decode", "merge")}


def test_sparse_prefill_attention_compiles(compiled):
    kernels, names = compiled
    layout = Layout(64, 1, Sequences(1, 64, kernels.page_size, kernels.device))
    kernels.prepare_metadata(layout)

    q = torch.empty(64, 2, 64, dtype=kernels.dtype)
    blocks = torch.empty(64, 512, dtype=torch.int32)
    kernels.block_sparse_attention(q, kernels.new_kv_cache(1, 1, 64), 1.0, blocks, 4, layout, gate=q)
    assert names == {"prefill_attention_hopper_kernel"}


def test_a_vision_towers_attention_compiles(compiled):
    kernels, names = compiled
    kernels.new_vision_attention(100, 2, 72, kernels.dtype).attend(slice(0, 100))
    assert names == {"vision_attention_hopper_kernel"}


def test_an_nvrtc_that_is_missing_or_of_another_cuda_is_named(monkeypatch):
    from longstride.kernels.hopper import compiler

    _, major, _ = compiler.nvrtc.nvrtcVersion()
    compiler.check_nvrtc(f"{major}.9")
    with pytest.raises(ImportError, match=f"NVRTC is of CUDA {major}, and PyTorch of CUDA 11.8"):
        compiler.check_nvrtc("11.8")

    def fail():
        raise RuntimeError("no libnvrtc")

    monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", fail)
    with pytest.raises(ImportError, match="does not load: no libnvrtc"):
        compiler.check_nvrtc(f"{major}.0")
