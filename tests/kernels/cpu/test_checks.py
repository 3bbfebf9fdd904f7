"""A bad argument raises an exception and never faults, and the back end still works afterwards."""

from dataclasses import replace

import pytest
import torch

from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.weights import RMSNorm, WeightFormat
from tests.backends import shared_kernels
from tests.kernels.harness import OpHarness, assert_near, device_count
from tests.kernels.matrices import Kind, random_weight
from tests.kernels.ops.test_linear import run_linear
from tests.kernels.ops.test_moe import MoECase, with_router
from tests.ranks import new_thread_communicators


class Ops:
    """Calls ops on a step of four tokens. Each method's defaults are valid, so that a case changes one thing."""

    def __init__(self):
        self.kernels = shared_kernels("cpu")
        self.stage = OpHarness(self.kernels, num_slots=2, max_model_len=64, vocab_size=50)
        self.layout = self.stage.layout([Row(slot=1, position=30, length=4, prompt_length=60, num_outputs=1)], tier=4)
        self.weight, self.exact = random_weight(self.kernels, 8, 32, WeightFormat.INT8)
        self.x = torch.zeros(4, 32)
        self.heads = torch.zeros(4, 2, 16)

    def linear(self, x=None, weight=None, num_tokens=4, **options):
        x = self.x if x is None else x
        self.kernels.linear(x, weight or self.weight, device_count(self.kernels, num_tokens), **options)

    def pack(self, format=WeightFormat.INT8, start_row=0, with_scales=True):
        weight = self.kernels.new_weight(8, 32, format)
        scales = torch.ones(4, 1).half() if with_scales else None
        self.kernels.pack(weight, start_row, self.x.to(torch.int8), scales)

    def fused_moe(self, down=None, **router_changes):
        layer = MoECase(self.kernels, Kind(WeightFormat.INT8), hidden_size=32, intermediate_size=32)
        moe = replace(with_router(layer.moe, **router_changes), down=down or layer.moe.down)
        self.kernels.fused_moe(self.x, moe, self.layout.num_tokens)

    def rope_and_cache(self, num_pages=4, cache_head_dim=16, num_freqs=8):
        kv_cache = self.kernels.new_kv_cache(num_pages, 2, cache_head_dim)
        cos_sin = torch.zeros(4, 2, num_freqs)
        self.kernels.rope_and_cache(self.heads, self.heads, self.heads, None, cos_sin, kv_cache, self.layout)

    def paged_attention(self, num_pages=4):
        self.kernels.paged_attention(self.heads, self.kernels.new_kv_cache(num_pages, 2, 16), 1, self.layout)

    def causal_conv1d(self, num_slots=2):
        self.kernels.causal_conv1d(self.x, torch.zeros(4, 32), torch.zeros(num_slots, 3, 32), self.layout)

    def apply_bias_and_bitmask(self, bitmask_index=0, bias_index=0, biased_token=0, bitmask_words=1):
        tables = BiasAndBitmask(
            indices=torch.tensor([[bitmask_index] * 4, [bias_index] * 4], dtype=torch.int32),
            bitmasks=torch.zeros(1, bitmask_words, dtype=torch.int32),
            bias_token_ids=torch.tensor([[biased_token]], dtype=torch.int32),
            biases=torch.zeros(1, 1),
        )
        self.kernels.apply_bias_and_bitmask(self.x, tables, self.layout.num_tokens)

    def prepare_metadata(self, slot=0, position=0, length=1, prompt_length=1, tier=None):
        self.stage.layout([Row(slot, position, length, prompt_length, num_outputs=0)], tier)

    def prepare_metadata_with_page_size(self, page_size):
        sequences = Sequences(2, 64, page_size, self.kernels.device)
        self.kernels.prepare_metadata(Layout(4, 4, sequences))


NEGATIVE_PERMUTATION = torch.full((1, 32), -2, dtype=torch.int32)

BAD_CALLS = {
    # GEMM
    "narrow input": lambda ops: ops.linear(ops.x[:, :16]),
    "input dtype": lambda ops: ops.linear(ops.x.half()),
    "input device": lambda ops: ops.linear(ops.x.to("meta")),
    "transposed input": lambda ops: ops.linear(torch.zeros(32, 4).T),
    "more tokens than rows": lambda ops: ops.linear(num_tokens=5),
    "short norm": lambda ops: ops.linear(norm=RMSNorm(torch.ones(16), 1e-6)),
    "short residual": lambda ops: ops.linear(residual=torch.zeros(3, 8)),
    "input permutation": lambda ops: ops.linear(weight=replace(ops.weight, input_permutation=NEGATIVE_PERMUTATION)),
    "token id": lambda ops: ops.kernels.embed(ops.weight, ops.layout.input_ids, ops.layout.num_tokens),
    # Weights
    "partial block": lambda ops: ops.kernels.new_weight(8, 40, WeightFormat.INT4),
    "group size": lambda ops: ops.kernels.new_weight(8, 96, WeightFormat.INT4, group_size=48),
    "partial group": lambda ops: ops.kernels.new_weight(8, 192, WeightFormat.INT4, group_size=128),
    "rows past the end": lambda ops: ops.pack(start_row=5),
    "no scales": lambda ops: ops.pack(with_scales=False),
    "no zeros": lambda ops: ops.pack(format=WeightFormat.INT8_ZEROS),
    # MoE
    "top_k": lambda ops: ops.fused_moe(top_k=7),
    "router's shape": lambda ops: ops.fused_moe(weight=ops.weight),
    "experts' shapes": lambda ops: ops.fused_moe(down=ops.weight),
    # Attention and GDN
    "KV cache's scale": lambda ops: ops.kernels.new_kv_cache(4, 2, 16, (0.0, 1.0)),
    "head_dim": lambda ops: ops.kernels.new_kv_cache(4, 2, 528),
    "written page": lambda ops: ops.rope_and_cache(num_pages=1),
    "read page": lambda ops: ops.paged_attention(num_pages=1),
    "KV cache's head_dim": lambda ops: ops.rope_and_cache(cache_head_dim=32),
    "RoPE frequencies": lambda ops: ops.rope_and_cache(num_freqs=9),
    "conv state's slots": lambda ops: ops.causal_conv1d(num_slots=1),
    # Sampling
    "bitmask index": lambda ops: ops.apply_bias_and_bitmask(bitmask_index=1),
    "bitmask width": lambda ops: ops.apply_bias_and_bitmask(bitmask_words=2),
    "bias index": lambda ops: ops.apply_bias_and_bitmask(bias_index=1),
    "biased token": lambda ops: ops.apply_bias_and_bitmask(biased_token=32),
    # Collectives
    "small shared buffer": lambda ops: ops.kernels.all_gather(
        [ops.x], new_thread_communicators(2, 512)[0], ops.layout.num_tokens
    ),
    "receivers": lambda ops: ops.kernels.all_to_all(
        [ops.heads], new_thread_communicators(3, 4096)[0], ops.layout.num_tokens
    ),
    # Metadata
    "slot": lambda ops: ops.prepare_metadata(slot=2),
    "past the context": lambda ops: ops.prepare_metadata(position=60, length=5),
    "past the tier": lambda ops: ops.prepare_metadata(length=5, prompt_length=9, tier=4),
    "page size": lambda ops: ops.prepare_metadata_with_page_size(8),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_a_bad_argument_raises_and_leaves_the_back_end_working(case):
    ops = Ops()
    with pytest.raises(ValueError, match=r"CPU kernels need|outside|do not fit"):
        BAD_CALLS[case](ops)

    x = torch.randn(3, 32)
    assert_near(run_linear(ops.kernels, x, ops.weight), x.double() @ ops.exact.T, 2e-2)
