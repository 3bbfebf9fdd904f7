"""The fused MoE op, against a loop over experts in float64."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.offload import HostWeight
from longstride.kernels.ops.moe import MoEWeights, Router, Scoring
from longstride.kernels.weights import Activation, RMSNorm, Weight, WeightFormat
from tests.backends import ALL, GPU, ISAS, TRITON_ON_GPU, shared_kernels
from tests.kernels.harness import assert_near, device_count, dtype_name, same_bits
from tests.kernels.matrices import KINDS, Kind, activated, as_multiplied, random_halves, random_rows, random_weight

FLOAT32 = Kind(WeightFormat.FLOAT32)
INT4 = Kind(WeightFormat.INT4, 128)
W8A8 = Kind(WeightFormat.FP8_W8A8, 128)
QUANTIZED_KINDS = [kind for kind in KINDS if kind.format.quantized]


class Projection(NamedTuple):
    weight: Weight
    exact: torch.Tensor  # float64 [experts, out_features, in_features]

    @property
    def format(self):
        return self.weight.format


class Experts(NamedTuple):
    gate_up: Projection
    down: Projection

    @property
    def weights(self):
        return self.gate_up.weight, self.down.weight


class MoECase:
    """A random MoE layer whose router copies a token's first numbers, so that a test chooses the routing.

    `extras` may hold: "shared" (a gated shared expert), "ungated" (one without a gate), "bias", "order" (input
    permutations), "gain" (an output scale), "limit" (a SwiGLU limit) and "halves" (up projections in int8).
    """

    def __init__(
        self,
        kernels,
        kind,
        num_experts=6,
        top_k=2,
        hidden_size=128,
        intermediate_size=128,
        *,
        renormalize=True,
        extras=(),
        activation=Activation.SILU,
    ):
        self.activation = activation
        self.kernels = kernels
        self.kind = kind
        self.num_experts = num_experts
        self.top_k = top_k
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.extras = extras

        plain_format = WeightFormat(dtype_name(kernels.dtype))
        num_scores = num_experts + 1 if "shared" in extras else num_experts
        router = kernels.new_weight(num_scores, hidden_size, plain_format)
        kernels.pack(router, 0, torch.eye(num_scores, hidden_size, dtype=kernels.dtype, device=kernels.device))

        self.routed = self.random_experts(kernels, kind, num_experts, intermediate_size, extras)
        self.shared = None
        if "shared" in extras:
            self.shared = self.random_experts(kernels, Kind(plain_format), 1, 40, extras=())
        if "ungated" in extras:
            shared_kind = W8A8 if kind.format.quantized else kind
            self.shared = self.random_experts(kernels, shared_kind, 1, intermediate_size, extras)

        shared_weights = self.shared.weights if self.shared else None
        self.moe = MoEWeights(Router(router, top_k, renormalize=renormalize), *self.routed.weights, shared_weights)

    def random_experts(self, kernels, kind, num_experts, intermediate_size, extras):
        def random_projection(out_features, in_features, gated):
            weight, exact = random_weight(
                kernels, out_features, in_features, kind.format, gated, kind.group_size, num_experts
            )
            if gated and "halves" in extras:
                kinds = (kind, Kind(WeightFormat.INT8))
                weight, exact = random_halves(kernels, out_features, in_features, kinds, num_experts)
            if "bias" in extras:
                weight.bias = torch.randn(num_experts * out_features, device=kernels.device)
            if "order" in extras:
                permutations = torch.rand(num_experts, in_features).argsort(1)
                weight.input_permutation = permutations.int().to(kernels.device)
            return Projection(weight, exact.view(num_experts, out_features, in_features))

        gated = self.activation is not Activation.RELU2
        gate_up = random_projection((2 if gated else 1) * intermediate_size, self.hidden_size, gated)
        gate_up.weight.activation = self.activation
        down = random_projection(self.hidden_size, intermediate_size, gated=False)
        if "gain" in extras:
            down.weight.output_scale = 0.22
        if "limit" in extras:
            gate_up.weight.swiglu_limit = 0.75
        return Experts(gate_up, down)

    def offload(self, host_kernels, layer_id):
        """Replaces the routed experts with new ones in host memory."""
        self.routed = self.random_experts(
            host_kernels, self.kind, self.num_experts, self.intermediate_size, self.extras
        )
        placement = {"kernels": host_kernels, "layer_id": layer_id}
        gate_up, down = (HostWeight(**vars(weight), **placement) for weight in self.routed.weights)
        self.moe = replace(self.moe, gate_up=gate_up, down=down)

    def random_tokens(self, num_tokens, popularity=None):
        """Returns inputs whose experts are drawn without replacement, each in proportion to its `popularity`."""
        if popularity is None:
            popularity = torch.ones(self.num_experts)
        x = torch.randn(num_tokens, self.hidden_size)
        topk_ids = torch.multinomial(popularity.expand(num_tokens, -1), self.top_k)

        losing_scores = -torch.rand(num_tokens, self.num_experts)
        winning_scores = 0.1 + torch.rand(num_tokens, self.top_k)
        x[:, : self.num_experts] = losing_scores.scatter(1, topk_ids, winning_scores)
        return x.to(self.kernels.dtype).float()

    def run(self, x, num_tokens=None, **options):
        kernels = self.kernels
        count = device_count(kernels, len(x) if num_tokens is None else num_tokens)
        dtype = torch.float32 if "norm" in options else kernels.activation_dtype
        return kernels.fused_moe(x.to(kernels.device, dtype), self.moe, count, **options).cpu()

    def expected(self, x, token_ids=None):
        output = torch.zeros(x.shape, dtype=torch.float64)
        for expert, weights in enumerate(self._routing_weights(x, token_ids).T):
            is_routed = weights > 0
            if is_routed.any():
                expert_output = self._expected_mlp(x[is_routed], self.routed, expert)
                output[is_routed] += weights[is_routed, None] * expert_output

        if self.shared:
            has_gate = self.moe.router.weight.out_features > self.num_experts
            gate = x[:, self.num_experts, None].sigmoid() if has_gate else 1
            output += gate * self._expected_mlp(x, self.shared, 0)
        return output

    def _expected_mlp(self, x, experts, expert):
        hidden_states = activated(self.expected_gemm(x, experts.gate_up, expert), experts.gate_up.weight)
        return self.expected_gemm(hidden_states.to(self.kernels.activation_dtype), experts.down, expert)

    def expected_gemm(self, x, projection, expert):
        """Computes one expert's GEMM in float64. A subclass may round `x` as its back end does."""
        weight = projection.weight
        if weight.input_permutation is not None:
            x = x[:, weight.input_permutation[expert].cpu()]
        output = as_multiplied(x, weight) @ projection.exact[expert].T
        if weight.bias is not None:
            output += weight.bias.view(weight.num_experts, -1)[expert].cpu()
        return weight.output_scale * output

    def _routing_weights(self, x, token_ids):
        """Returns [tokens, experts], with 0 for the experts that a token does not take."""
        router = self.moe.router
        exponentials = x[:, : self.num_experts].double().exp()
        scores = {
            Scoring.SOFTMAX: exponentials / exponentials.sum(1, keepdim=True),
            Scoring.SIGMOID: exponentials / (1 + exponentials),
            Scoring.SQRT_SOFTPLUS: exponentials.log1p().sqrt(),
        }[router.scoring]

        if token_ids is None:
            correction = 0 if router.correction_bias is None else router.correction_bias.cpu()
            tie_break = 1e-12 * torch.arange(self.num_experts)
            topk_ids = (scores + correction - tie_break).topk(self.top_k).indices
        else:
            topk_ids = router.hash_table[token_ids].long().cpu()

        weights = F.one_hot(topk_ids, self.num_experts).sum(1) * scores
        if router.renormalize:
            weights /= weights.sum(1, keepdim=True)
        if router.expert_scales is not None:
            weights *= router.expert_scales.cpu()
        return weights

    def poison(self, expert):
        """Overwrites an expert so that reading it gives NaN, or in MXFP4 a huge number."""
        for weight in self.routed.weights:
            tensors, _ = random_rows(weight.out_features, weight.in_features, weight.format, weight.group_size)
            scales_or_floats = tensors[1] if weight.format.quantized else tensors[0]
            if weight.format is WeightFormat.INT4_AFFINE:
                scales_or_floats = scales_or_floats.view(torch.float16)
            scales_or_floats.fill_(254 if weight.format is WeightFormat.MXFP4 else torch.nan)
            on_device = [tensor.to(self.kernels.device) for tensor in tensors]
            self.kernels.pack(weight, expert * weight.out_features, *on_device)

    def check(self, output, x, token_ids=None):
        overall_tolerance, row_tolerance = self._tolerances(len(x))
        expected = self.expected(x, token_ids)
        assert (output - expected).norm() <= overall_tolerance * expected.norm()
        assert_near(output, expected, row_tolerance)

    def _tolerances(self, num_tokens):
        """Returns the relative error allowed over all rows, and a wider one for each, whose error is itself random."""
        format = self.kind.format
        has_int8_activations = self.kernels.name.startswith("cpu") and not format.dtype.is_floating_point
        if has_int8_activations:
            overall = 2e-2 if num_tokens >= 16 else 8e-2
            return overall, 8e-2

        overall = 2e-5 if self.kernels.dtype == torch.float32 else 1e-2
        per_row = 10 * overall if format is WeightFormat.FP8_W8A8 else 3 * overall
        if num_tokens == 1 and self.shared and self.shared.down.format is WeightFormat.FP8_W8A8:
            overall = per_row  # one hidden value that rounds to FP8 the other way moves its row by 1% or more
        return overall, per_row


def with_router(moe, **changes):
    return replace(moe, router=replace(moe.router, **changes))


def popularities(num_experts, top_k):
    """Returns three distributions of tokens over experts, by name."""
    favourites = torch.randperm(num_experts)[:top_k]
    ranks = torch.randperm(num_experts)
    return {
        "even": torch.ones(num_experts),
        "long-tailed": 1 / (1.0 + ranks) ** 1.2,
        "same": torch.zeros(num_experts).index_fill(0, favourites, 1),
    }


def is_interpreted(backend):
    return backend == "triton" and not GPU


def format_cases():
    """Yields every back end with every format, dtype and use of a bias. The interpreter takes one variant a format."""
    for backend in ("reference", *ISAS, "triton"):
        marks = [pytest.mark.gpu] if backend == "triton" else []
        for index, kind in enumerate(KINDS):
            dtypes = [torch.bfloat16, torch.float16] if kind.format.quantized else [kind.format.dtype]
            variants = list(itertools.product(dtypes, [(), ("bias",)]))
            if is_interpreted(backend):
                variants = [variants[index % len(variants)]]

            for dtype, extras in variants:
                name = "-".join([backend, str(kind), dtype_name(dtype), *extras])
                yield pytest.param(backend, kind, dtype, extras, marks=marks, id=name)


@pytest.mark.parametrize(("backend", "kind", "dtype", "extras"), list(format_cases()))
def test_every_format_matches_a_loop_over_experts(backend, kind, dtype, extras):
    case = MoECase(shared_kernels(backend, dtype), kind, extras=extras)
    is_plain_variant = dtype != torch.float16 and not extras
    if case.kernels.device.type == "cuda" or (backend in ISAS[:1] and is_plain_variant):
        token_counts = [1, 4, 16, 8192]
    elif backend == "triton":
        token_counts = [20]
    else:
        token_counts = [1, 4, 16, 70]

    for num_tokens in token_counts:
        x = case.random_tokens(num_tokens)
        case.check(case.run(x), x)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("renormalize", [False, True])
def test_odd_sizes_with_a_shared_expert_norm_output_scale_and_residual(backend, renormalize):
    kernels = shared_kernels(backend)
    case = MoECase(kernels, FLOAT32, 5, 3, 43, 21, renormalize=renormalize, extras=("shared", "gain", "bias"))
    x = 300 * case.random_tokens(21)
    norm_weight = torch.rand(43) + 0.5
    norm = RMSNorm(norm_weight.to(kernels.device), 1e-5)
    residual = x.to(kernels.device, copy=True)

    kernels.fused_moe(residual, case.moe, device_count(kernels, 19), norm=norm, residual=residual)

    expected = case.expected(F.rms_norm(x, [43], norm_weight, 1e-5))
    assert_near((residual.cpu() - x)[:19], expected[:19], 1e-3)
    assert torch.equal(residual[19:].cpu(), x[19:])


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("num_tokens", [1, 37])
def test_each_expert_may_have_its_own_input_permutation(backend, num_tokens):
    kernels = shared_kernels(backend, torch.float16)
    case = MoECase(kernels, Kind(WeightFormat.INT4_ZEROS, 64), extras=("order", "shared"))
    x = case.random_tokens(num_tokens)
    case.check(case.run(x), x)


@pytest.mark.parametrize("backend", ALL)
def test_gate_and_up_projections_may_differ_in_format(backend):
    kernels = shared_kernels(backend, torch.bfloat16)
    case = MoECase(kernels, Kind(WeightFormat.IQ4_NL), intermediate_size=160, extras=("halves", "bias", "limit"))
    case.shared = case.random_experts(kernels, INT4, 1, 128, extras=("halves",))
    case.moe = replace(case.moe, shared_expert=case.shared.weights)
    x = case.random_tokens(40)

    output = case.run(x)
    case.check(output, x)
    assert backend == "reference" or same_bits(case.run(x[:1]), output[:1])


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_padding_gives_zeros_and_unused_experts_are_not_read(backend, kind):
    dtype = torch.float16 if kind.format.quantized else kind.format.dtype
    case = MoECase(shared_kernels(backend, dtype), kind)
    is_used = torch.tensor([0.0, 1, 0, 1, 1, 0])
    tokens = case.random_tokens(8, popularity=is_used)
    padding = case.random_tokens(8, popularity=1 - is_used)
    padding[-1] = torch.nan
    x = torch.cat([tokens, padding])
    for expert in (0, 2, 5):
        case.poison(expert)

    output = case.run(x, num_tokens=8)
    case.check(output[:8], tokens)
    assert not output[8:].any()
    assert not case.run(x, num_tokens=0).any()


@pytest.mark.parametrize("backend", ALL)
def test_ties_go_to_the_lowest_expert_and_nan_stays_in_its_row(backend):
    case = MoECase(shared_kernels(backend), FLOAT32)
    x = case.random_tokens(4)
    x[0, :6] = 0.5
    x[1, :6] = torch.tensor([0.0, 1, 0, 2, 1, 1])
    x[2] = torch.nan

    finite_rows = [0, 1, 3]
    case.check(case.run(x)[finite_rows], x[finite_rows])


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("has_correction_bias", [False, True])
def test_softplus_routing_with_swiglu_limits_and_an_ungated_shared_expert(backend, renormalize, has_correction_bias):
    kernels = shared_kernels(backend)
    case = MoECase(kernels, FLOAT32, 7, 3, 48, 32, renormalize=renormalize, extras=("ungated", "limit", "gain"))
    correction_bias = torch.randn(7, device=kernels.device) if has_correction_bias else None
    case.moe = with_router(case.moe, scoring=Scoring.SQRT_SOFTPLUS, correction_bias=correction_bias)

    x = torch.randn(21, 48)
    x[0, :7] = 0.5  # a tie
    x[1, :7] -= 22  # the lower tail of softplus
    x[2, 3] = 120  # the upper tail
    case.check(case.run(x), x)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("format", [WeightFormat.FLOAT32, WeightFormat.MXFP4], ids=lambda format: format.value)
@pytest.mark.parametrize("num_tokens", [1, 4, 15, 45])
def test_hash_routing_goes_by_token_id_and_may_name_an_expert_twice(backend, format, num_tokens):
    kernels = shared_kernels(backend, torch.float16 if format.quantized else format.dtype)
    case = MoECase(kernels, Kind(format), 5, 3, extras=("ungated", "limit"))
    table = torch.tensor([[1, 1, 1], [4, 1, 4], [0, 4, 3], [3, 1, 1]], dtype=torch.int32, device=kernels.device)
    case.moe = with_router(case.moe, scoring=Scoring.SQRT_SOFTPLUS, hash_table=table)
    case.poison(2)
    x = case.random_tokens(num_tokens + 1)
    token_ids = torch.arange(1, num_tokens + 2, dtype=torch.int32, device=kernels.device) % 4
    logged = table.new_zeros(num_tokens + 1, 3)
    case.moe.router.log.experts = logged

    output = case.run(x, num_tokens, token_ids=token_ids)

    assert torch.equal(logged[:num_tokens], table[token_ids[:num_tokens]])
    case.check(output[:num_tokens], x[:num_tokens], token_ids[:num_tokens])
    assert not output[num_tokens:].any()
    if backend != "reference":
        assert same_bits(case.run(x[:1], token_ids=token_ids[:1]), output[:1])


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("activation", [Activation.GELU_TANH, Activation.RELU2, Activation.SWIGLU_OAI], ids=str)
def test_other_activations_with_biases_sigmoid_routing_and_expert_scales(backend, activation):
    kernels = shared_kernels(backend)
    case = MoECase(kernels, FLOAT32, 5, 2, 48, 21, extras=("ungated", "bias", "limit"), activation=activation)
    tables = {"correction_bias": torch.randn(5) / 4, "expert_scales": torch.rand(5) + 0.5}
    tables = {name: table.to(kernels.device) for name, table in tables.items()}
    case.moe = with_router(case.moe, scoring=Scoring.SIGMOID, **tables)

    x = torch.randn(9, 48)
    case.check(case.run(x), x)


@pytest.mark.parametrize("backend", ALL)
def test_the_callers_router_logits_take_the_place_of_the_routers_own(backend):
    kernels = shared_kernels(backend)
    case = MoECase(kernels, FLOAT32, 5, 2, 48, 32)
    x = case.random_tokens(3)
    logits = x[:, :5].to(kernels.device)
    kernels.pack(case.moe.router.weight, 0, torch.zeros(5, 48, device=kernels.device))

    case.check(case.run(x, router_logits=logits), x)


@pytest.mark.parametrize("backend", ALL)
def test_even_long_tailed_and_identical_routing(backend):
    kernels = shared_kernels(backend, torch.float16)
    if is_interpreted(backend):
        case = MoECase(kernels, INT4, num_experts=12, top_k=8, hidden_size=128)
        num_tokens = 40
    else:
        case = MoECase(kernels, INT4, num_experts=256, top_k=8, hidden_size=384)
        num_tokens = 300

    for popularity in popularities(case.num_experts, case.top_k).values():
        x = case.random_tokens(num_tokens, popularity)
        case.check(case.run(x), x)


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize("kind", [Kind(WeightFormat.BFLOAT16), *QUANTIZED_KINDS], ids=str)
def test_a_token_keeps_its_bits_whatever_else_is_routed(backend, kind):
    kernels = shared_kernels(backend, torch.bfloat16)
    hidden_size = 1024 if backend == "triton" else 256
    intermediate_size = 256 if backend == "triton" else 128
    case = MoECase(kernels, kind, 16, 4, hidden_size, intermediate_size, extras=("shared",))
    norm = RMSNorm(torch.rand(hidden_size, device=kernels.device) + 0.5, 1e-6)
    x = case.random_tokens(1100, popularities(16, 4)["long-tailed"])
    whole = case.run(x, norm=norm)

    for start, num_tokens, tier in [(0, 1, 1), (9, 2, 2), (5, 3, 4), (40, 13, 16), (77, 1, 64), (200, 200, 256)]:
        output = case.run(x[start : start + tier], num_tokens, norm=norm)
        assert same_bits(output[:num_tokens], whole[start : start + num_tokens])


@pytest.mark.parametrize("backend", [TRITON_ON_GPU])
def test_experts_of_deepseeks_size_keep_their_bits_in_each_tile_size(backend):
    kernels = shared_kernels(backend, torch.bfloat16)
    case = MoECase(kernels, Kind(WeightFormat.MXFP4), 3, 2, 4096, 2048, extras=("ungated",))
    x = case.random_tokens(100)
    whole = case.run(x)

    assert_near(whole[:4], case.expected(x[:4]), 0.1)  # the shared expert rounds its inputs to FP8
    for num_tokens in (1, 16, 20):
        assert same_bits(case.run(x[:num_tokens]), whole[:num_tokens])


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize("tier", [4, 64])
def test_one_capture_serves_any_routing_and_batch_size(backend, tier):
    kernels = shared_kernels(backend, torch.bfloat16)
    case = MoECase(kernels, INT4, 16, 4, extras=("shared",))
    x = torch.zeros(tier, 128, dtype=kernels.activation_dtype, device=kernels.device)
    residual = torch.zeros(tier, 128, device=kernels.device)
    num_tokens = device_count(kernels, 0)
    replay = kernels.capture(lambda: kernels.fused_moe(x, case.moe, num_tokens, residual=residual))

    def random_batch():
        popularity = torch.rand(16) ** (20 * torch.rand(())) + 1e-9  # from even to very skewed
        return case.random_tokens(tier, popularity)

    num_replays = 1000 if backend == "triton" else 200  # a GPU's races take many replays to show
    token_counts = torch.randint(tier + 1, (num_replays,)).tolist()
    batches = torch.stack([random_batch() for _ in token_counts]).to(x)

    matches = []  # they stay on the device, so as not to wait 1,000 times for a GPU that other tests may share
    for count, batch in zip(token_counts, batches, strict=True):
        x.copy_(batch)
        num_tokens.fill_(count)
        residual.zero_()
        replay()
        eager = kernels.fused_moe(batch, case.moe, num_tokens)
        matches.append((residual == eager).all())
    assert torch.stack(matches).all()
