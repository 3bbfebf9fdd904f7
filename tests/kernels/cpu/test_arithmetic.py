"""The edge cases of the CPU's own arithmetic, which random data does not reach."""

import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.cpu import available_isas
from longstride.kernels.layout import Row
from longstride.kernels.weights import WeightFormat, dequantize, quantize
from tests.backends import shared_kernels
from tests.kernels.harness import OpHarness, assert_near, device_count, same_bits
from tests.kernels.matrices import as_multiplied, random_weight
from tests.kernels.ops.test_linear import run_linear
from tests.kernels.ops.test_sampling import sample

pytestmark = pytest.mark.parametrize("isa", available_isas())

INTEGER_FORMATS = [format for format in WeightFormat if format.dtype in (torch.int8, torch.uint8, torch.int32)]
FIRST_TOKEN = Row(slot=0, position=0, length=1, prompt_length=1, num_outputs=0)


def for_formats(formats):
    return pytest.mark.parametrize("format", formats, ids=lambda format: format.value)


def sign_patterns():
    """Returns rows of 32 signs, which alternate in runs of several lengths."""
    run_lengths = torch.tensor([[32], [16], [8], [4], [1]])
    signs = 1 - 2 * (torch.arange(32) // run_lengths % 2)
    return torch.cat([signs, -signs])


def extreme_grid_tensors(format, signs):
    """Gives every 8 weights the largest of the grid's first 256 points, with the sign of the first of them."""
    shapes = format.shapes(*signs.shape, 32)
    largest = format.grid(signs.device)[:256].sum(1).argmax()
    octet_bytes = torch.full((*shapes[0], 4), int(largest), dtype=torch.uint8)
    octet_bytes[:, 0, -1] = torch.where(signs[:, ::8] > 0, 0xFF, 0)

    tensors = [octet_bytes.view(torch.int32).squeeze(3), torch.ones(shapes[1], dtype=format.scale_dtype)]
    return tensors + [torch.zeros(shape, dtype=torch.int8) for shape in shapes[2:]]


def extreme_weight_tensors(format, signs):
    """Returns what `pack` takes for weights that are each the format's highest or lowest, as `signs` say."""
    if format.has_grid:
        return extreme_grid_tensors(format, signs)
    highest = 2 ** (format.bits - 1) - 1
    lowest = -highest - 1
    unit_scale = 1
    if format is WeightFormat.MXFP4:
        highest = 7
        lowest = 15
        unit_scale = 127
    elif format is WeightFormat.INT4_AFFINE:
        unit_scale = 0x3C1F  # 1, with the highest zero point
    elif format.codebook:
        highest = format.codebook.index(max(format.codebook))
        lowest = format.codebook.index(min(format.codebook))
    elif format.has_mins:
        highest = 2**format.bits - 1
        lowest = 0

    codes = torch.where(signs > 0, highest, lowest).to(format.dtype)
    shapes = format.shapes(*codes.shape, 32)
    tensors = [codes, torch.full(shapes[1], unit_scale, dtype=format.scale_dtype)]
    if format.has_sub_scales:
        tensors.append(torch.full(shapes[2], 63, dtype=torch.int8))
    elif format.has_zeros:
        tensors.append(~codes[:, :1])  # the other extreme
    return tensors


@for_formats(INTEGER_FORMATS)
@pytest.mark.parametrize("num_tokens", [1, 4, 30])
def test_the_largest_codes_times_the_largest_activations_do_not_overflow(isa, format, num_tokens):
    kernels = shared_kernels(isa)
    signs = sign_patterns()
    tensors = extreme_weight_tensors(format, signs)
    weight = kernels.new_weight(*signs.shape, format)
    kernels.pack(weight, 0, *tensors)

    for row in signs.float():
        x = row.repeat(num_tokens, 1)
        expected = (row @ dequantize(*tensors, format=format).T).repeat(num_tokens, 1)
        assert_near(run_linear(kernels, x, weight), expected, 1e-6)


@for_formats([WeightFormat.INT8, WeightFormat.INT6, WeightFormat.INT4])
def test_an_outlier_costs_precision_only_in_its_own_group(isa, format):
    kernels = shared_kernels(isa)
    codes, scales = quantize(torch.randn(40, 128), format)
    codes[:, :32] = 0  # the outlier's group adds nothing
    weight = kernels.new_weight(40, 128, format)
    kernels.pack(weight, 0, codes, scales)

    x = torch.randn(9, 128)
    x[:, 5] = 1e7
    x[:, 96:] = 0
    assert_near(run_linear(kernels, x, weight), x @ dequantize(codes, scales).T, 1e-2)


@for_formats(WeightFormat)
def test_huge_rows_stay_finite_and_nan_stays_in_its_row(isa, format):
    kernels = shared_kernels(isa, torch.float16)
    weight, exact = random_weight(kernels, 40, 256, format)
    x = torch.randn(7, 256) * 1e20  # with fewer groups, the rounding of one may exceed the tolerance
    x[6, 40] = torch.nan

    output = run_linear(kernels, x, weight)
    assert_near(output[:6], as_multiplied(x[:6], weight) @ exact.T, 2e-2)
    assert output[6].isnan().all()


def test_the_residual_may_be_the_gemms_own_input(isa):
    kernels = shared_kernels(isa)
    weight, exact = random_weight(kernels, 512, 512, WeightFormat.FLOAT32)
    x = torch.randn(1, 512)
    expected = x + x.double() @ exact.T

    output = kernels.linear(x, weight, device_count(kernels, 1), residual=x)
    assert_near(output, expected, torch.float32)


def test_every_finite_float16_widens_exactly(isa):
    kernels = shared_kernels(isa)
    all_values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    values = all_values[all_values.isfinite()].view(-1, 64)

    weight = kernels.new_weight(*values.shape, WeightFormat.FLOAT16)
    kernels.pack(weight, 0, values)
    assert same_bits(kernels.unpack(weight), values.float())


def test_every_finite_e4m3_is_multiplied_exactly(isa):
    kernels = shared_kernels(isa)
    codes = torch.arange(256).byte().view(8, 32)
    is_finite = codes & 127 < 127
    values = codes.where(is_finite, 0).view(torch.float8_e4m3fn)

    weight = kernels.new_weight(8, 32, WeightFormat.FP8)
    kernels.pack(weight, 0, values, torch.ones(8, 1))
    assert torch.equal(run_linear(kernels, torch.eye(32), weight), values.float().T)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_the_kv_cache_rounds_as_pytorch_does(isa, dtype):
    """A first token attends to itself alone, so its output is its stored value."""
    is_fp8 = dtype == torch.float8_e4m3fn
    kernels = shared_kernels(isa, torch.float16 if is_fp8 else dtype)
    stage = OpHarness(kernels, num_slots=1, max_model_len=32)
    layout = stage.layout([FIRST_TOKEN], tier=1)
    num_heads = 16
    kv_cache = kernels.new_kv_cache(stage.num_pages, num_heads, 256, (1.0, 1.0) if is_fp8 else None)

    v = torch.randn(1, num_heads, 256) * torch.logspace(-9, 5, 256)
    odd_numbers = torch.arange(1, 513, 2)
    eps = torch.finfo(dtype).eps
    v[0, 0] = odd_numbers * eps / 2 + 1  # ties
    v[0, 1] = odd_numbers * eps / 128  # ties between e4m3's subnormal numbers

    zeros = torch.zeros_like(v)
    cos_sin = kernels.rope_cos_sin(torch.ones(1), 1, layout)
    q = kernels.rope_and_cache(zeros, zeros, v, None, cos_sin, kv_cache, layout)
    output = kernels.paged_attention(q, kv_cache, 1, layout)

    saturated = v.clamp(-448, 448) if is_fp8 else v
    assert torch.equal(output, saturated.to(dtype).float().flatten(1))


def test_a_masked_token_loses_even_to_scores_that_overflow(isa):
    logits = torch.full((1, 50), -torch.inf)
    logits[0, 7] = -9e3
    logits[0, 30] = -8e3
    row = Row(slot=0, position=4, length=1, prompt_length=2, num_outputs=1)

    samples = sample(OpHarness(shared_kernels(isa)), logits, [row], {0: {"temperature": 1e-36}})
    assert samples["token"].tolist() == [30]


def test_silu_is_accurate_over_its_whole_range(isa):
    """With weights of 1 and no history, the convolution is SiLU alone."""
    kernels = shared_kernels(isa)
    layout = OpHarness(kernels, num_slots=1).layout([FIRST_TOKEN], tier=1)
    extremes = torch.tensor([-1e4, -100, 100, 1e30])
    x = torch.cat([torch.linspace(-80, 80, 20001), extremes])[None]
    num_channels = x.shape[1]

    output = kernels.causal_conv1d(x, torch.ones(4, num_channels), torch.empty(1, 3, num_channels), layout)
    torch.testing.assert_close(output.double(), F.silu(x.double()), rtol=5e-7, atol=1e-30)
