"""The edges of the CPU's own arithmetic, which random data does not reach."""

import pytest
import torch

from longstride.kernels.cpu import available_isas
from longstride.kernels.layout import Row
from longstride.kernels.weights import WeightFormat, dequantize, quantize
from tests.backends import shared_kernels
from tests.kernels.harness import Stage, assert_near, same_bits
from tests.kernels.matrices import as_multiplied, random_weight
from tests.kernels.test_linear import product
from tests.kernels.test_sample import sample

pytestmark = pytest.mark.parametrize("isa", available_isas())
integers = pytest.mark.parametrize(
    "format", [WeightFormat.INT8, WeightFormat.INT6, WeightFormat.INT4], ids=lambda format: format.value
)


@pytest.mark.parametrize(
    "format", [f for f in WeightFormat if f.dtype in (torch.int8, torch.uint8)], ids=lambda f: f.value
)
@pytest.mark.parametrize("rows", [1, 4, 30])
def test_the_largest_codes_times_the_largest_activations_do_not_overflow(isa, format, rows):
    kernels, limit = shared_kernels(isa), 2 ** (format.bits - 1)
    signs = torch.tensor([[1 - 2 * (i // run % 2) for i in range(32)] for run in (32, 16, 8, 4, 1)])
    signs = torch.cat([signs, -signs])
    highest, lowest, one = (7, 15, 127) if format is WeightFormat.MXFP4 else (limit - 1, -limit, 1)
    highest, lowest = (2 * limit - 1, 0) if format.has_minima else (highest, lowest)
    codes = torch.where(signs > 0, highest, lowest).to(format.dtype)
    _, scales, *zeros = format.shapes(*codes.shape, 32)
    parts = [codes, torch.full(scales, one, dtype=format.scale_dtype)]
    parts += [torch.full(shape, 63).char() if format.has_factors else ~codes[:, :1] for shape in zeros]
    weight = kernels.new_weight(*codes.shape, format)
    kernels.pack(weight, 0, *parts)
    for x in signs.float():
        assert_near(product(kernels, x.repeat(rows, 1), weight), (x @ dequantize(*parts).T).repeat(rows, 1), 1e-6)


@integers
def test_an_outlier_costs_precision_only_in_its_own_group(isa, format):
    kernels = shared_kernels(isa)
    codes, scales = quantize(torch.randn(40, 128), format)
    codes[:, :32] = 0
    weight = kernels.new_weight(40, 128, format)
    kernels.pack(weight, 0, codes, scales)
    x = torch.randn(9, 128)
    x[:, 5], x[:, 96:] = 1e7, 0
    assert_near(product(kernels, x, weight), x @ dequantize(codes, scales).T, 1e-2)


@pytest.mark.parametrize("format", WeightFormat, ids=lambda format: format.value)
def test_huge_rows_stay_finite_and_nan_stays_in_its_row(isa, format):
    kernels = shared_kernels(isa, torch.float16)
    weight, exact = random_weight(kernels, 40, 256, format)
    x = torch.randn(7, 256) * 1e20  # with fewer groups, the rounding of one may exceed the tolerance
    x[6, 40] = torch.nan
    result = product(kernels, x, weight)
    assert_near(result[:6], as_multiplied(x[:6], weight) @ exact.T, 2e-2)
    assert result[6].isnan().all()


def test_a_product_may_be_added_to_its_own_input(isa):
    kernels = shared_kernels(isa)
    weight, exact = random_weight(kernels, 512, 512, WeightFormat.FLOAT32)
    x = torch.randn(1, 512)
    expected = x + x.double() @ exact.T
    assert_near(kernels.linear(x, weight, torch.ones(1, dtype=torch.int32), residual=x), expected, torch.float32)


def test_every_finite_float16_widens_exactly(isa):
    kernels = shared_kernels(isa)
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    values = values[values.isfinite()].view(-1, 64)
    weight = kernels.new_weight(*values.shape, WeightFormat.FLOAT16)
    kernels.pack(weight, 0, values)
    assert same_bits(kernels.unpack(weight), values.float())


def test_every_finite_e4m3_is_multiplied_exactly(isa):
    kernels, values = shared_kernels(isa), torch.arange(256).byte().view(8, 32)
    values = values.where(values & 127 < 127, 0).view(torch.float8_e4m3fn)
    weight = kernels.new_weight(8, 32, WeightFormat.FP8)
    kernels.pack(weight, 0, values, torch.ones(8, 1))
    assert torch.equal(product(kernels, torch.eye(32), weight), values.float().T)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_the_cache_rounds_as_pytorch_does(isa, dtype):
    """A first token attends to itself alone, so its result is its stored value."""
    fp8 = dtype.itemsize == 1
    kernels = shared_kernels(isa, torch.float16 if fp8 else dtype)
    stage, heads = Stage(kernels, slots=1, context=32), 16
    layout = stage.layout([Row(0, 0, 1, 1, 0)], tier=1)
    cache = kernels.new_kv_cache(stage.pages, heads, 256, (1.0, 1.0) if fp8 else None)
    v = torch.randn(1, heads, 256) * torch.logspace(-9, 5, 256)
    v[0, 0] = torch.arange(1, 513, 2) * torch.finfo(dtype).eps / 2 + 1  # ties
    v[0, 1] = torch.arange(1, 513, 2) * torch.finfo(dtype).eps / 128  # and between e4m3's subnormal numbers
    zeros, rotary = torch.zeros_like(v), kernels.rope_cos_sin(torch.ones(1), 1, layout)
    q = kernels.rope_and_cache(zeros, zeros, v, None, rotary, cache, layout)
    expected = (v.clamp(-448, 448) if fp8 else v).to(dtype).float()
    assert torch.equal(kernels.paged_attention(q, cache, 1, layout), expected.flatten(1))


def test_a_forbidden_token_loses_even_to_scores_that_overflow(isa):
    logits = torch.full((1, 50), -torch.inf)
    logits[0, [7, 30]] = torch.tensor([-9e3, -8e3])
    samples = sample(Stage(shared_kernels(isa)), logits, [Row(0, 4, 1, 2, 1)], {0: {"temperature": 1e-36}})
    assert samples["token"].tolist() == [30]


def test_silu_is_accurate_over_its_whole_range(isa):
    kernels = shared_kernels(isa)
    layout = Stage(kernels, slots=1).layout([Row(0, 0, 1, 1, 0)], tier=1)
    x = torch.cat([torch.linspace(-80, 80, 20001), torch.tensor([-1e4, -100, 100, 1e30])])[None]
    result = kernels.causal_conv1d(x, torch.ones(4, x.shape[1]), torch.empty(1, 3, x.shape[1]), layout)
    torch.testing.assert_close(result.double(), torch.nn.functional.silu(x.double()), rtol=5e-7, atol=1e-30)
