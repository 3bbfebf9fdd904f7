import itertools
from dataclasses import replace

import pytest
import torch

from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.weights import RMSNorm, WeightFormat
from tests.backends import ALL, GPU, ISAS, TRITON_ON_GPU, shared_kernels
from tests.kernels.harness import assert_near, dtype_name, same_bits
from tests.kernels.matrices import KINDS, Kind, as_multiplied, random_rows, random_weight

INT4, W8A8 = Kind(WeightFormat.INT4, 128), Kind(WeightFormat.FP8_W8A8, 128)
NARROW = [kind for kind in KINDS if kind.format.quantized]


class Layer:
    """Its router copies a row's first numbers, so that a test chooses the routing."""

    def __init__(self, kernels, kind, experts=6, top=2, hidden=128, width=128, *, renormalize=True, extras=()):
        self.kernels, self.experts, self.top, self.hidden, self.exact = kernels, experts, top, hidden, {}
        scores = experts + ("shared" in extras)
        plain = WeightFormat(dtype_name(kernels.dtype))
        router = kernels.new_weight(scores, hidden, plain)
        kernels.pack(router, 0, torch.eye(scores, hidden, dtype=kernels.dtype, device=kernels.device))
        routed = self._pair(kind, experts, width, extras)
        shared = self._pair(Kind(plain), 1, 40, ()) if "shared" in extras else None
        if "ungated" in extras:
            shared = self._pair(W8A8 if kind.format.quantized else kind, 1, width, extras)
        self.mixture = MoEWeights(router, *routed, top, renormalize, shared)

    def _pair(self, kind, experts, width, extras):
        pair = []
        for outputs, inputs, gated in ((2 * width, self.hidden, True), (self.hidden, width, False)):
            weight, exact = random_weight(self.kernels, outputs, inputs, kind.format, gated, kind.group, experts)
            self.exact[id(weight)] = exact.view(experts, outputs, inputs)
            if "bias" in extras:
                weight.bias = torch.randn(experts * outputs, device=self.kernels.device)
            if "order" in extras:
                weight.input_permutation = torch.rand(experts, inputs).argsort(1).int().to(self.kernels.device)
            pair.append(weight)
        pair[1].output_scale = 0.22 if "gain" in extras else 1.0
        pair[0].swiglu_limit = 0.75 if "limit" in extras else torch.inf
        return tuple(pair)

    def rows(self, count, popularity=None):
        """Inputs whose experts are drawn without replacement, each as often as its popularity says."""
        x = torch.randn(count, self.hidden)
        taken = torch.multinomial(
            (torch.ones(self.experts) if popularity is None else popularity).expand(count, -1), self.top
        )
        x[:, : self.experts] = (-torch.rand(count, self.experts)).scatter(1, taken, 0.1 + torch.rand(count, self.top))
        return x.to(self.kernels.dtype).float()

    def run(self, x, live=None, **options):
        kernels = self.kernels
        count = torch.tensor([len(x) if live is None else live], dtype=torch.int32, device=kernels.device)
        x = x.to(kernels.device, torch.float32 if "norm" in options else kernels.activation_dtype)
        return kernels.fused_moe(x, self.mixture, count, **options).cpu()

    def expected(self, x, ids=None):
        """A loop over experts, in float64."""
        mixture, total = self.mixture, torch.zeros(x.shape, dtype=torch.float64)
        odds = x[:, : self.experts].double().exp()
        odds = odds.log1p().sqrt() if mixture.softplus else odds / odds.sum(1, keepdim=True)
        merit = (
            odds
            + (0 if mixture.correction_bias is None else mixture.correction_bias.cpu())
            - 1e-12 * torch.arange(self.experts)
        )
        chosen = merit.topk(self.top).indices if ids is None else mixture.hash_table[ids].long().cpu()
        weights = torch.nn.functional.one_hot(chosen, self.experts).sum(1) * odds
        if mixture.renormalize:
            weights /= weights.sum(1, keepdim=True)
        for expert, column in enumerate(weights.T):
            if (rows := column > 0).any():
                total[rows] += column[rows, None] * self._expert(x[rows], mixture.up, mixture.down, expert)
        if mixture.shared:
            gate = x[:, self.experts, None].sigmoid() if mixture.router.out_features > self.experts else 1
            total += gate * self._expert(x, *mixture.shared, 0)
        return total

    def _expert(self, x, up, down, expert):
        gate, value = self._times(x, up, expert).chunk(2, 1)
        gate, value = gate.clamp(max=up.swiglu_limit), value.clamp(-up.swiglu_limit, up.swiglu_limit)
        return self._times((gate * gate.sigmoid() * value).to(self.kernels.activation_dtype), down, expert)

    def _times(self, x, weight, expert):
        x = x if weight.input_permutation is None else x[:, weight.input_permutation[expert].cpu()]
        bias = 0 if weight.bias is None else weight.bias.view(weight.num_experts, -1)[expert].cpu()
        return weight.output_scale * (as_multiplied(x, weight) @ self.exact[id(weight)][expert].T + bias)

    def poison(self, expert):
        for weight in (self.mixture.up, self.mixture.down):
            parts, _ = random_rows(weight.out_features, weight.in_features, weight.format, weight.group_size)
            parts[len(parts) > 1].fill_(254 if weight.format is WeightFormat.MXFP4 else torch.nan)
            self.kernels.pack(weight, expert * weight.out_features, *(part.to(self.kernels.device) for part in parts))

    def check(self, result, x, ids=None):
        """Within 1e-2 over all rows, and a few times that in each: a single row's error is itself random."""
        format, limit = self.mixture.up.format, 2e-5 if self.kernels.dtype == torch.float32 else 1e-2
        overall, each = limit, (10 if format is WeightFormat.FP8_W8A8 else 3) * limit
        if len(x) == 1 and self.mixture.shared and self.mixture.shared[1].format is WeightFormat.FP8_W8A8:
            overall = each  # one hidden value that rounds to FP8 the other way moves its row by 1% or more
        if self.kernels.name.startswith("cpu") and format.dtype in (torch.int8, torch.uint8):  # 8-bit activations
            overall, each = 2e-2 if len(x) >= 16 else 8e-2, 8e-2
        expected = self.expected(x, ids)
        assert (result - expected).norm() <= overall * expected.norm()
        assert_near(result, expected, each)


def every_case(backend):
    """The interpreter takes a quarter of them."""
    cases = []
    for kind in KINDS:
        dtypes = [torch.bfloat16, torch.float16] if kind.format.quantized else [kind.format.dtype]
        crossed = list(itertools.product(dtypes, [(), ("bias",)]))
        few = backend == "triton" and not GPU
        cases += [(kind, *case) for case in ([crossed[len(cases) % len(crossed)]] if few else crossed)]
    marks = [pytest.mark.gpu] if backend == "triton" else []
    return [
        pytest.param(backend, *c, marks=marks, id="-".join([backend, str(c[0]), dtype_name(c[1]), *c[2]]))
        for c in cases
    ]


@pytest.mark.parametrize(
    ("backend", "kind", "dtype", "extras"),
    [case for name in ("reference", *ISAS, "triton") for case in every_case(name)],
)
def test_every_format_matches_a_loop_over_experts(backend, kind, dtype, extras):
    layer = Layer(shared_kernels(backend, dtype), kind, extras=extras)
    fast = backend in ISAS[:1] or layer.kernels.device.type == "cuda"
    for rows in (1, 4, 16, 8192 if fast else 70) if fast or backend != "triton" else (20,):
        layer.check(layer.run(x := layer.rows(rows)), x)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("renormalize", [False, True])
def test_odd_sizes_with_a_shared_expert_norm_gain_and_residual(backend, renormalize):
    kernels, extras = shared_kernels(backend), ("shared", "gain", "bias")
    layer = Layer(kernels, Kind(WeightFormat.FLOAT32), 5, 3, 43, 21, renormalize=renormalize, extras=extras)
    x, scale = 300 * layer.rows(21), torch.rand(43) + 0.5
    stream = x.to(kernels.device, copy=True)
    live = torch.tensor([19], dtype=torch.int32, device=kernels.device)
    kernels.fused_moe(stream, layer.mixture, live, norm=RMSNorm(scale.to(kernels.device), 1e-5), residual=stream)
    expected = layer.expected(torch.nn.functional.rms_norm(x, (43,), scale, 1e-5))
    assert_near((stream.cpu() - x)[:19], expected[:19], 1e-3)
    assert torch.equal(stream[19:].cpu(), x[19:])


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("rows", [1, 37])
def test_each_expert_may_order_its_columns(backend, rows):
    layer = Layer(shared_kernels(backend, torch.float16), Kind(WeightFormat.INT4_ZEROS, 64), extras=("order", "shared"))
    layer.check(layer.run(x := layer.rows(rows)), x)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_padding_gives_zeros_and_no_row_reads_an_expert_that_it_did_not_take(backend, kind):
    layer = Layer(shared_kernels(backend, torch.float16 if kind.format.quantized else kind.format.dtype), kind)
    first = torch.tensor([0.0, 1, 0, 1, 1, 0])
    x = torch.cat([layer.rows(8, first), layer.rows(8, 1 - first)])
    x[-1] = torch.nan
    for expert in (0, 2, 5):
        layer.poison(expert)
    half = layer.run(x, 8)
    layer.check(half[:8], x[:8])
    assert not half[8:].any() and not layer.run(x, 0).any()


@pytest.mark.parametrize("backend", ALL)
def test_ties_go_to_the_lowest_expert_and_nan_stays_in_its_row(backend):
    layer = Layer(shared_kernels(backend), Kind(WeightFormat.FLOAT32))
    x = layer.rows(4)
    x[0, :6], x[1, :6], x[2] = 0.5, torch.tensor([0.0, 1, 0, 2, 1, 1]), torch.nan
    layer.check(layer.run(x)[[0, 1, 3]], x[[0, 1, 3]])


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("favoured", [False, True])
def test_softplus_scores_with_favour_limits_and_a_shared_expert_without_a_gate(backend, renormalize, favoured):
    kernels, extras = shared_kernels(backend), ("ungated", "limit", "gain")
    layer = Layer(kernels, Kind(WeightFormat.FLOAT32), 7, 3, 48, 32, renormalize=renormalize, extras=extras)
    favour = torch.randn(7, device=kernels.device) if favoured else None
    layer.mixture = replace(layer.mixture, softplus=True, correction_bias=favour)
    x = torch.randn(21, 48)
    x[0, :7], x[1, :7], x[2, 3] = 0.5, x[1, :7] - 22, 120  # a tie, and both tails of softplus
    layer.check(layer.run(x), x)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("format", [WeightFormat.FLOAT32, WeightFormat.MXFP4], ids=lambda format: format.value)
@pytest.mark.parametrize("rows", [1, 4, 15, 45])
def test_a_table_chooses_by_token_and_may_name_an_expert_twice(backend, format, rows):
    kernels = shared_kernels(backend, torch.float16 if format.quantized else format.dtype)
    layer = Layer(kernels, Kind(format), 5, 3, extras=("ungated", "limit"))
    table = torch.tensor([[1, 1, 1], [4, 1, 4], [0, 4, 3], [3, 1, 1]], dtype=torch.int32, device=kernels.device)
    layer.mixture = replace(layer.mixture, softplus=True, hash_table=table)
    layer.poison(2)
    x, ids = layer.rows(rows + 1), (torch.arange(rows + 1, dtype=torch.int32, device=kernels.device) + 1) % 4
    result = layer.run(x, rows, ids=ids)
    layer.check(result[:rows], x[:rows], ids[:rows])
    assert not result[rows:].any()
    assert same_bits(layer.run(x[:1], ids=ids[:1]), result[:1]) or backend == "reference"


def popularities(experts, top):
    few = torch.zeros(experts).index_fill(0, torch.randperm(experts)[:top], 1)
    return {"even": torch.ones(experts), "long-tailed": 1 / (1.0 + torch.randperm(experts)) ** 1.2, "same": few}


@pytest.mark.parametrize("backend", ALL)
def test_any_routing(backend):
    kernels = shared_kernels(backend, torch.float16)
    experts, rows = (12, 40) if backend == "triton" and not GPU else (256, 300)
    layer = Layer(kernels, INT4, experts, 8, hidden=384 if experts > 128 else 128)
    for popularity in popularities(experts, 8).values():
        layer.check(layer.run(x := layer.rows(rows, popularity)), x)


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize("kind", [Kind(WeightFormat.BFLOAT16), *NARROW], ids=str)
def test_a_row_keeps_its_bits_whatever_else_is_routed(backend, kind):
    kernels = shared_kernels(backend, torch.bfloat16)
    hidden, width = (1024, 256) if backend == "triton" else (256, 128)
    layer = Layer(kernels, kind, 16, 4, hidden, width, extras=("shared",))
    norm = RMSNorm(torch.rand(hidden, device=kernels.device) + 0.5, 1e-6)
    x = layer.rows(1100, popularities(16, 4)["long-tailed"])
    whole = layer.run(x, norm=norm)
    for start, live, tier in [(0, 1, 1), (9, 2, 2), (5, 3, 4), (40, 13, 16), (77, 1, 64), (200, 200, 256)]:
        assert same_bits(layer.run(x[start : start + tier], live, norm=norm)[:live], whole[start : start + live])


@pytest.mark.parametrize("backend", [TRITON_ON_GPU])
def test_experts_of_deepseeks_size_keep_their_bits_in_each_of_their_tiles(backend):
    layer = Layer(
        shared_kernels(backend, torch.bfloat16), Kind(WeightFormat.MXFP4), 3, 2, 4096, 2048, extras=("ungated",)
    )
    whole = layer.run(x := layer.rows(100))
    assert_near(whole[:4], layer.expected(x[:4]), 0.1)  # the shared expert rounds its inputs to FP8
    assert all(same_bits(layer.run(x[:rows]), whole[:rows]) for rows in (1, 16, 20))


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize("tier", [4, 64])
def test_one_capture_serves_any_routing_and_batch(backend, tier):
    kernels = shared_kernels(backend, torch.bfloat16)
    layer = Layer(kernels, INT4, 16, 4, extras=("shared",))
    x = torch.zeros(tier, 128, dtype=kernels.activation_dtype, device=kernels.device)
    total, live = (
        torch.zeros(tier, 128, device=kernels.device),
        torch.zeros(1, dtype=torch.int32, device=kernels.device),
    )
    replay = kernels.capture(lambda: kernels.fused_moe(x, layer.mixture, live, residual=total))
    counts = torch.randint(tier + 1, (1000,)).tolist()
    batches = torch.stack([layer.rows(tier, torch.rand(16) ** (20 * torch.rand(())) + 1e-9) for _ in counts]).to(x)
    equal = []  # left on the device, which other tests may share
    for count, rows in zip(counts, batches, strict=True):
        x.copy_(rows)
        live.fill_(count)
        total.zero_()
        replay()
        equal.append((total == kernels.fused_moe(rows, layer.mixture, live)).all())
    assert torch.stack(equal).all()
