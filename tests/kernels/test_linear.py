import numpy as np
import pytest
import torch

from longstride.kernels.interface import Norm
from longstride.kernels.layout import Row
from longstride.kernels.weights import Format, dequantize, quantize
from tests.backends import ALL, NATIVE, shared_kernels
from tests.kernels.harness import Stage, assert_near, same_bits

formats = pytest.mark.parametrize("format", Format, ids=lambda format: format.value)


def kernels_for(backend, format):
    return shared_kernels(backend, torch.bfloat16 if format.quantized else format.dtype)


def random_weight(kernels, outputs, inputs, format, gated=False):
    """A weight, packed in uneven slices out of order, and its exact values."""
    weight = kernels.new_weight(outputs, inputs, format, gated)
    if format.quantized:
        limit = 2 ** (format.bits - 1)
        values = torch.randint(max(-limit, -127), limit, (outputs, inputs), dtype=torch.int8)
        scales = (torch.randn(outputs, inputs // 32) / limit / inputs**0.5).half()
        exact = values.double() * scales.double().repeat_interleave(32, dim=1)
    else:
        values, scales = (torch.randn(outputs, inputs) / inputs**0.5).to(format.dtype), None
        exact = values.double()
    for part in (slice(outputs // 3, outputs), slice(0, outputs // 3)):
        on_device = [x[part].to(kernels.device) for x in (values, scales) if x is not None]
        kernels.pack(weight, part.start, *on_device)
    return weight, exact


def product(kernels, x, weight, padding=2, **options):
    dtype = torch.float32 if "norm" in options else kernels.activations
    padded = torch.cat([x, torch.full((padding, x.shape[1]), torch.nan)]).to(kernels.device, dtype)
    live = torch.tensor([len(x)], dtype=torch.int32, device=kernels.device)
    return kernels.linear(padded, weight, live, **options)[: len(x)].cpu()


@pytest.mark.parametrize("backend", ALL)
@formats
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 200, 96), (5, 7, 32), (70, 83, 544)])
def test_product_matches_numpy(backend, format, rows, outputs, inputs):
    kernels = kernels_for(backend, format)
    weight, exact = random_weight(kernels, outputs, inputs if format.quantized else inputs + 3, format)
    x = torch.randn(rows, weight.inputs).to(kernels.dtype)
    expected = torch.from_numpy(np.einsum("mk,nk->mn", x.double().numpy(), exact.numpy()))
    assert torch.equal(kernels.unpack(weight).cpu(), exact.float())
    assert_near(product(kernels, x.float(), weight), expected, kernels.dtype)


@pytest.mark.parametrize("backend", ALL)
@formats
@pytest.mark.parametrize("rows", [1, 19])
def test_fused_norm_gate_bias_and_residual(backend, format, rows):
    kernels = kernels_for(backend, format)
    x, scale, bias, stream = torch.randn(rows, 64) * 300, torch.randn(64), torch.randn(64), torch.randn(rows + 2, 64)
    norm = Norm(scale.to(kernels.device), 1e-5)
    normed = torch.nn.functional.rms_norm(x, (64,), scale, 1e-5).double()

    weight, exact = random_weight(kernels, 2 * 44, 64, format, gated=True)
    assert torch.equal(kernels.unpack(weight).cpu(), exact.float())
    gated = torch.nn.functional.silu(normed @ exact[:44].T) * (normed @ exact[44:].T)
    assert_near(product(kernels, x, weight, norm=norm), gated, 4e-2 if format.quantized else kernels.dtype)

    weight, exact = random_weight(kernels, 64, 64, format)
    logits = product(kernels, x, weight, norm=norm, logits=True)
    assert logits.dtype == torch.float32
    assert_near(logits, normed @ exact.T, kernels.dtype)

    weight.bias = bias.to(kernels.device)
    total = stream.repeat(1, 2).to(kernels.device)[:, 64:]
    assert torch.equal(product(kernels, normed.float(), weight, add_to=total), total[:rows].cpu())
    assert_near(total[:rows], stream[:rows] + normed @ exact.T + bias, kernels.dtype)


@pytest.mark.parametrize("backend", NATIVE)
@formats
def test_a_row_keeps_its_bits_in_any_batch(backend, format):
    kernels = kernels_for(backend, format)
    if backend == "triton" and kernels.device.type == "cpu":
        pytest.skip("the interpreter's products are NumPy's, whose sums depend on the tile")
    weight, _ = random_weight(kernels, 2 * 200, 1184, format, gated=True)
    norm = Norm(torch.randn(1184, device=kernels.device), 1e-6)
    x = torch.randn(2050, 1184)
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
@formats
def test_embedding_reads_the_packed_rows(backend, format):
    stage = Stage(kernels_for(backend, format), vocabulary=77)
    table, exact = random_weight(stage.kernels, 77, 96, format)
    layout = stage.layout([Row(1, 4, 30, 50, 0)])
    stream = stage.kernels.embed(table, layout.token_id, layout.live_tokens)
    assert torch.equal(stream[:30].cpu(), exact.float()[stage.sequences.tokens[1, 4:34].cpu()])


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("format", [Format.INT8, Format.INT6, Format.INT4], ids=lambda format: format.value)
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
