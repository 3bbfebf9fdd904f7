import numpy as np
import pytest
import torch

from longstride.kernels.layout import Row
from longstride.kernels.weights import RMSNorm, WeightFormat, dequantize, quantize
from tests.backends import ALL, NATIVE, shared_kernels
from tests.kernels.harness import Stage, assert_near, same_bits
from tests.kernels.matrices import KINDS, Kind, as_multiplied, random_weight

kinds = pytest.mark.parametrize("kind", KINDS, ids=str)
FEW_KINDS = [
    Kind(WeightFormat.FLOAT32),
    Kind(WeightFormat.BFLOAT16),
    Kind(WeightFormat.INT4),
    Kind(WeightFormat.FP8_W8A8, 128),
]
few_kinds = pytest.mark.parametrize("kind", FEW_KINDS, ids=str)


def kernels_for(backend, format):
    return shared_kernels(backend, torch.bfloat16 if format.quantized else format.dtype)


def product(kernels, x, weight, padding=2, **options):
    dtype = torch.float32 if "norm" in options else kernels.activation_dtype
    padded = torch.cat([x, torch.full((padding, x.shape[1]), torch.nan)]).to(kernels.device, dtype)
    live = torch.tensor([len(x)], dtype=torch.int32, device=kernels.device)
    return kernels.linear(padded, weight, live, **options)[: len(x)].cpu()


@pytest.mark.parametrize("backend", ALL)
@kinds
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 200, 96), (5, 7, 32), (70, 83, 544)])
def test_product_matches_numpy(backend, kind, rows, outputs, inputs):
    kernels = kernels_for(backend, kind.format)
    inputs += -inputs % max(32, kind.group) if kind.format.quantized else 3
    weight, exact = random_weight(kernels, outputs, inputs, kind.format, group=kind.group)
    x = torch.randn(rows, weight.in_features).to(kernels.dtype)
    expected = torch.from_numpy(np.einsum("mk,nk->mn", as_multiplied(x, weight).numpy(), exact.numpy()))
    assert torch.equal(kernels.unpack(weight).cpu(), exact.float())
    assert_near(product(kernels, x.float(), weight), expected, kernels.dtype)


@pytest.mark.parametrize("backend", ALL)
@kinds
@pytest.mark.parametrize("rows", [1, 19])
def test_fused_norm_gate_bias_gain_and_residual(backend, kind, rows):
    kernels = kernels_for(backend, kind.format)
    x, scale, stream = torch.randn(rows, 128) * 300, torch.randn(128), torch.randn(rows + 2, 64)
    norm = RMSNorm(scale.to(kernels.device), 1e-5)
    normed = torch.nn.functional.rms_norm(x, (128,), scale, 1e-5).to(kernels.activation_dtype)

    weight, exact = random_weight(kernels, 2 * 44, 128, kind.format, True, kind.group)
    assert torch.equal(kernels.unpack(weight).cpu(), exact.float())
    weight.bias, seen = torch.randn(88, device=kernels.device), as_multiplied(normed, weight)
    gate, up = (seen @ exact.T + weight.bias.cpu()).chunk(2, 1)
    tolerance = 4e-2 if kind.format.quantized else kernels.dtype
    assert_near(product(kernels, x, weight, norm=norm), torch.nn.functional.silu(gate) * up, tolerance)

    weight, exact = random_weight(kernels, 64, 128, kind.format, group=kind.group)
    logits = product(kernels, x, weight, norm=norm, out_dtype=torch.float32)
    assert logits.dtype == torch.float32
    assert_near(logits, seen @ exact.T, kernels.dtype)

    weight.bias, weight.output_scale = torch.randn(64, device=kernels.device), 0.22
    total = stream.repeat(1, 2).to(kernels.device)[:, 64:]
    assert torch.equal(product(kernels, normed.float(), weight, residual=total), total[:rows].cpu())
    assert_near(total[:rows].cpu() - stream[:rows], 0.22 * (seen @ exact.T + weight.bias.cpu()), kernels.dtype)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("rows", [1, 19])
def test_columns_stored_in_another_order(backend, rows):
    kernels = kernels_for(backend, WeightFormat.INT4_ZEROS)
    weight, stored = random_weight(kernels, 40, 256, WeightFormat.INT4_ZEROS, group=128)
    order, x, scale = torch.randperm(256), torch.randn(rows, 256).bfloat16().float(), torch.randn(256)
    weight.input_permutation, exact = order[None].int().to(kernels.device), stored[:, order.argsort()]
    assert_near(product(kernels, x, weight), x.double() @ exact.T, kernels.dtype)
    normed = torch.nn.functional.rms_norm(x, (256,), scale, 1e-5).double()
    assert_near(
        product(kernels, x, weight, norm=RMSNorm(scale.to(kernels.device), 1e-5)), normed @ exact.T, kernels.dtype
    )


@pytest.mark.parametrize("backend", ALL)
@few_kinds
def test_a_limit_holds_the_gate_from_above_and_the_up_projection_from_both_sides(backend, kind):
    kernels = kernels_for(backend, kind.format)
    weight, exact = random_weight(kernels, 2 * 44, 128, kind.format, True, kind.group)
    x, weight.swiglu_limit, weight.bias = (
        3 * torch.randn(19, 128).to(kernels.dtype),
        1.5,
        torch.randn(88).to(kernels.device),
    )
    gate, up = (as_multiplied(x, weight) @ exact.T + weight.bias.cpu()).chunk(2, 1)
    expected = torch.nn.functional.silu(gate.clamp(max=1.5)) * up.clamp(-1.5, 1.5)
    assert_near(product(kernels, x.float(), weight), expected, 4e-2 if kind.format.quantized else kernels.dtype)


@pytest.mark.parametrize("backend", ALL)
@few_kinds
@pytest.mark.parametrize(("matrices", "outputs", "inputs"), [(3, 24, 128), (2, 80, 2048)])
def test_several_matrices_each_take_their_part_of_a_row(backend, kind, matrices, outputs, inputs):
    kernels = kernels_for(backend, kind.format)
    weight, exact = random_weight(kernels, outputs, inputs, kind.format, group=kind.group, experts=matrices)
    x, weight.output_scale = torch.randn(37, matrices * inputs).to(kernels.dtype), 0.5
    seen = as_multiplied(x, weight).view(37, matrices, inputs)
    expected = 0.5 * torch.einsum("rmk,mnk->rmn", seen, exact.view(matrices, outputs, inputs)).flatten(1)
    assert_near(whole := product(kernels, x.float(), weight), expected, kernels.dtype)
    assert same_bits(product(kernels, x[5:6].float(), weight, 0), whole[5:6]) or backend == "reference"
    total = torch.ones(5, matrices * outputs, device=kernels.device)
    assert_near(product(kernels, x[:3].float(), weight, residual=total) - 1, expected[:3], kernels.dtype)


@pytest.mark.parametrize("backend", NATIVE)
@kinds
def test_a_row_keeps_its_bits_in_any_batch(backend, kind):
    kernels = kernels_for(backend, kind.format)
    if backend == "triton" and kernels.device.type == "cpu":
        pytest.skip("the interpreter's products are NumPy's, whose sums depend on the tile")
    inputs = 1184 if kind.group <= 32 else 1152
    weight, _ = random_weight(kernels, 2 * 200, inputs, kind.format, True, kind.group)
    norm = RMSNorm(torch.randn(inputs, device=kernels.device), 1e-6)
    x = torch.randn(2050, inputs)
    whole = product(kernels, x, weight, norm=norm)
    for start, rows, padding in [
        (0, 1, 0),
        (2049, 1, 300),
        (5, 2, 0),
        (11, 3, 1),
        (700, 7, 9),
        (99, 33, 0),
        (3, 130, 5),
    ]:
        part = product(kernels, x[start : start + rows], weight, padding, norm=norm)
        assert same_bits(part, whole[start : start + rows])


@pytest.mark.parametrize("backend", ALL)
@kinds
def test_embedding_reads_the_packed_rows(backend, kind):
    stage = Stage(kernels_for(backend, kind.format), vocabulary=77)
    table, exact = random_weight(stage.kernels, 77, 96 if kind.group <= 32 else 384, kind.format, group=kind.group)
    table.output_scale = 12.0
    layout = stage.layout([Row(1, 4, 30, 50, 0)])
    stream = stage.kernels.embed(table, layout.input_ids, layout.num_tokens)
    assert torch.equal(stream[:30].cpu(), 12 * exact.float()[stage.sequences.tokens[1, 4:34].cpu()])


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    "format", [WeightFormat.INT8, WeightFormat.INT6, WeightFormat.INT4], ids=lambda format: format.value
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_quantising_loses_no_more_than_rounding_to_the_peak(backend, format, dtype):
    kernels = kernels_for(backend, format)
    rows = (torch.randn(67, 160) * torch.logspace(-2, 1, 67)[:, None]).to(dtype)
    rows[3, :32] = 0
    codes, scales = (x.cpu() for x in kernels.quantize(rows.to(kernels.device), format))
    limit = 2 ** (format.bits - 1)
    assert max(-limit, -127) <= int(codes.min()) and int(codes.max()) < limit
    restored = dequantize(codes, scales)
    assert not restored[3, :32].any()

    groups = rows.float().view(67, 5, 32)
    step = groups.abs().amax(2, keepdim=True).clamp_min(1e-9) / (limit - 1)
    rounded = ((groups / step).round() * step).view(67, 160)
    assert ((restored - rows).norm(dim=1) / (rounded - rows).norm(dim=1)).mean() < 1.02
    assert (codes == quantize(rows, format)[0]).float().mean() > 0.97


@pytest.mark.parametrize("backend", ALL)
def test_quantising_to_fp8_keeps_each_weight_to_four_bits(backend):
    kernels = kernels_for(backend, WeightFormat.FP8)
    rows = (torch.randn(67, 160) * torch.logspace(-4, 1, 67)[:, None]).bfloat16()
    rows[3] = 0
    values, scales = (x.cpu() for x in kernels.quantize(rows.to(kernels.device), WeightFormat.FP8))
    assert scales.shape == (67, 1)
    assert ((values.float() * scales - rows).abs() <= rows.abs() / 16 + scales / 1000).all()
