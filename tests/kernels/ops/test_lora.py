"""Linear layers with an adapter for each token, against float64 and against the layer without adapters."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.layout import Layout, Sequences
from longstride.kernels.ops.lora import NO_LORA, LoraPair
from longstride.kernels.weights import RMSNorm, WeightFormat
from tests.backends import ALL, ISAS, NATIVE, TRITON_ON_GPU, shared_kernels
from tests.kernels.harness import assert_near, same_bits
from tests.kernels.hopper.test_gemm import block_fp8_weight
from tests.kernels.matrices import as_multiplied, random_weight

EPS = 1e-6
# The ranks of three adapters in a weight's first, second and further parts. The last leaves the weight alone.
RANKS = [(16, 16, 16), (21, 0, 3), (0, 0, 0)]


class Case(NamedTuple):
    format: WeightFormat
    in_features: int
    part_sizes: tuple[int, ...]
    gated: bool = False
    has_norm: bool = False
    has_bias: bool = False
    has_residual: bool = False  # and an output scale
    group_size: int = 32
    has_block_scales: bool = False


SMALL_CASES = {
    "merged": Case(WeightFormat.FLOAT32, 75, (70, 35, 6), has_norm=True, has_bias=True),
    "gated": Case(WeightFormat.BFLOAT16, 96, (43, 43), gated=True, has_norm=True),
    "fused gate": Case(WeightFormat.FLOAT16, 64, (96,), gated=True, has_bias=True),
    "residual": Case(WeightFormat.INT4, 1056, (43,), has_residual=True),
    "fp8": Case(WeightFormat.FP8_W8A8, 128, (64,), has_norm=True, group_size=128),
}
# These take Hopper's GEMMs.
LARGE_CASES = {
    "bf16 merged": Case(WeightFormat.BFLOAT16, 2048, (2048, 1024, 16, 16), has_norm=True),
    "bf16 gated": Case(WeightFormat.BFLOAT16, 1024, (1536, 1536), gated=True, has_norm=True),
    "bf16 split-K": Case(WeightFormat.BFLOAT16, 2048, (500, 12, 8), has_bias=True),
    "bf16 residual": Case(WeightFormat.BFLOAT16, 1344, (12288,), has_residual=True),
    "int4 gated": Case(WeightFormat.INT4, 1024, (512, 512), gated=True, has_norm=True, group_size=128),
    "int4 residual": Case(WeightFormat.INT4, 3072, (512,), has_residual=True, group_size=128),
    "fp8 gated": Case(WeightFormat.FP8_W8A8, 1024, (512, 512), gated=True, has_norm=True, has_block_scales=True),
    "fp8 with bias": Case(WeightFormat.FP8_W8A8, 1024, (512, 256), has_bias=True, has_block_scales=True),
}


class AdaptedLayer:
    """A random weight with the adapters of RANKS."""

    def __init__(self, backend, case):
        self.kernels = shared_kernels(backend, torch.bfloat16 if case.format.quantized else case.format.dtype)
        self.case = case
        device = self.kernels.device
        num_rows = sum(case.part_sizes)
        if case.has_block_scales:
            self.weight, self.exact = block_fp8_weight(self.kernels, num_rows, case.in_features, case.gated)
        else:
            self.weight, self.exact = random_weight(
                self.kernels, num_rows, case.in_features, case.format, case.gated, case.group_size
            )
        self.weight.bias = torch.randn(num_rows).to(device) if case.has_bias else None
        self.weight.output_scale = 0.7 if case.has_residual else 1.0
        self.norm = RMSNorm(torch.rand(case.in_features).to(device) + 0.5, EPS) if case.has_norm else None
        self.adapters = [self.random_adapter(ranks) for ranks in RANKS]

    def random_adapter(self, ranks):
        dtype = self.kernels.dtype
        pairs = []
        for part, size in enumerate(self.case.part_sizes):
            rank = ranks[min(part, 2)]
            a = torch.randn(rank, self.case.in_features) * self.case.in_features**-0.5
            b = torch.randn(size, rank) / 4
            pairs.append(LoraPair(a.to(dtype), b.to(dtype), scale=0.5 + part / 3) if rank else None)
        return pairs

    def load(self, indices, max_loras, max_rank):
        """Stores the adapters under these indices, each over a larger one that it must leave no trace of."""
        device = self.kernels.device
        lora = self.kernels.new_lora(self.weight, self.case.part_sizes, max_loras, max_rank)
        for index, adapter in zip(indices, self.adapters, strict=True):
            for pairs in (self.random_adapter([max_rank] * 3), adapter):
                on_device = [pair and pair._replace(a=pair.a.to(device), b=pair.b.to(device)) for pair in pairs]
                self.kernels.pack_lora(lora, index, on_device)
        return lora

    def random_inputs(self, num_tokens):
        return torch.randn(num_tokens, self.case.in_features).to(self.kernels.dtype).float()

    def run(self, x, lora=None, indices=(), tier=None, captured=False):
        """Returns the real rows of a step that is padded with NaN. Without `lora` it runs the plain layer."""
        kernels = self.kernels
        tier = tier or len(x) + 2
        layout = new_layout(kernels, indices or [NO_LORA] * len(x), tier)
        dtype = torch.float32 if self.norm else kernels.activation_dtype
        padded = F.pad(x, (0, 0, 0, tier - len(x)), value=torch.nan).to(kernels.device, dtype)
        residual = torch.ones(tier, len(self.exact), device=kernels.device) if self.case.has_residual else None
        outputs = []

        def step():
            options = {"norm": self.norm, "residual": residual}
            if lora:
                outputs.append(kernels.lora_linear(padded, self.weight, lora, layout, **options))
            else:
                outputs.append(kernels.linear(padded, self.weight, layout.num_tokens, **options))

        launch = kernels.capture(step) if captured else step
        if residual is not None:
            residual.fill_(1)
        launch()
        return outputs[-1][: len(x)].cpu()

    def expected(self, x, indices):
        x = x.double()
        if self.norm:
            x = x * (x.square().mean(1, keepdim=True) + EPS).rsqrt() * self.norm.weight.cpu()
        sums = as_multiplied(x.to(self.kernels.activation_dtype), self.weight) @ self.exact.T
        if self.case.has_bias:
            sums += self.weight.bias.cpu()

        for token, index in enumerate(indices):
            pairs = [] if index == NO_LORA else self.adapters[index]
            for columns, pair in zip(sums[token].split(self.case.part_sizes), pairs, strict=False):
                if pair:
                    columns += pair.scale * pair.b.double() @ (pair.a.double() @ x[token])

        if self.case.gated:
            gate, up = sums.chunk(2, dim=1)
            return F.silu(gate) * up
        return sums * 0.7 + 1 if self.case.has_residual else sums


def new_layout(kernels, indices, tier):
    layout = Layout(tier, tier, Sequences(1, 1, 1, kernels.device))
    layout.num_tokens.fill_(len(indices))
    padding = [NO_LORA] * (tier - len(indices))
    layout.lora_indices = torch.tensor(indices + padding, dtype=torch.int32, device=kernels.device)
    return layout


def mixed_indices(num_tokens):
    return [token % 4 - 1 for token in range(num_tokens)]


def check_against_float64(layer, num_tokens):
    x = layer.random_inputs(num_tokens)
    indices = mixed_indices(num_tokens)
    actual = layer.run(x, layer.load([0, 1, 2], max_loras=3, max_rank=32), indices)
    tolerance = 4e-2 if layer.case.format.quantized else layer.kernels.dtype
    assert_near(actual, layer.expected(x, indices), tolerance)


def check_bits(layer, num_tokens, tier, max_rank=32):
    x = layer.random_inputs(num_tokens)
    indices = mixed_indices(num_tokens)
    mixed = layer.run(x, layer.load([0, 1, 2], max_loras=3, max_rank=max_rank), indices, tier)

    unchanged = [token for token, index in enumerate(indices) if index in (NO_LORA, 2)]
    assert same_bits(mixed[unchanged], layer.run(x, tier=tier)[unchanged])

    # A few of the tokens again: in another order and tier, with their adapters elsewhere in a larger table.
    tokens = [6, 1, 4, 2]
    moved = {NO_LORA: NO_LORA, 0: 10, 1: 3, 2: 0}
    lora = layer.load([10, 3, 0], max_loras=11, max_rank=48)
    few = layer.run(x[tokens], lora, [moved[indices[token]] for token in tokens], tier=8, captured=True)
    assert same_bits(few, mixed[tokens])


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # the interpreter, on padding
@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("name", SMALL_CASES)
def test_each_token_gets_its_own_adapter(backend, name):
    check_against_float64(AdaptedLayer(backend, SMALL_CASES[name]), num_tokens=9)


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("name", ["merged", "gated"])
def test_a_tokens_bits_depend_on_its_adapter_alone(backend, name):
    check_bits(AdaptedLayer(backend, SMALL_CASES[name]), num_tokens=23, tier=65)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", SMALL_CASES)
def test_each_row_block_of_a_cpus_gemm_gets_its_own_tokens_adapters(isa, name):
    layer = AdaptedLayer(isa, SMALL_CASES[name])
    x = layer.random_inputs(150)
    indices = [token % 3 - 1 for token in range(64)] + [NO_LORA] * 64 + [1, 0] * 11
    lora = layer.load([0, 1, 2], max_loras=3, max_rank=32)
    together = layer.run(x, lora, indices)

    for token in (1, 62, 64, 128, 149):
        assert same_bits(layer.run(x[[token]], lora, [indices[token]]), together[[token]])


@pytest.mark.parametrize("backend", [TRITON_ON_GPU])
def test_weights_of_two_formats_share_their_norm_as_they_do_without_adapters(backend):
    layers = [AdaptedLayer(backend, LARGE_CASES[name]) for name in ("fp8 gated", "bf16 gated")]
    kernels = layers[0].kernels
    weights = [layer.weight for layer in layers]
    loras = [layer.load([0, 1, 2], max_loras=3, max_rank=32) for layer in layers]
    x = torch.randn(64, 1024, device=kernels.device)
    layout = new_layout(kernels, mixed_indices(64), tier=64)

    plain = kernels.merged_linear(x, weights, layout.num_tokens, norm=layers[0].norm)
    adapted = kernels.merged_lora_linear(x, weights, loras, layout, norm=layers[0].norm)
    for plain_out, adapted_out in zip(plain, adapted, strict=True):
        assert same_bits(adapted_out[::4], plain_out[::4])
        assert not same_bits(adapted_out[1::4], plain_out[1::4])


@pytest.mark.parametrize("backend", [TRITON_ON_GPU])
@pytest.mark.parametrize("name", LARGE_CASES)
def test_large_layers_keep_their_bits_from_decode_to_prefill(backend, name):
    layer = AdaptedLayer(backend, LARGE_CASES[name])
    check_against_float64(layer, num_tokens=14)
    check_bits(layer, num_tokens=40, tier=48)
    check_bits(layer, num_tokens=300, tier=320)
    check_bits(layer, num_tokens=70, tier=320, max_rank=144)  # too many for Hopper's GEMMs to take


@pytest.mark.parametrize("backend", [TRITON_ON_GPU])
@pytest.mark.parametrize("max_loras", [12, 40])
def test_a_decode_step_may_have_an_adapter_for_each_token(backend, max_loras):
    layer = AdaptedLayer(backend, LARGE_CASES["bf16 gated"])
    layer.adapters = [layer.random_adapter([8 + 2 * index] * 3) for index in range(12)]
    lora = layer.load(range(max_loras - 12, max_loras), max_loras, max_rank=32)
    x = layer.random_inputs(12)
    indices = torch.randperm(12).tolist()

    actual = layer.run(x, lora, [index + max_loras - 12 for index in indices], tier=12)
    assert_near(actual, layer.expected(x, indices), layer.kernels.dtype)
