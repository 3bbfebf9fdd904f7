import functools
import operator

import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm

from longstride.kernels.layout import Row
from longstride.kernels.ops.hyper_connections import HyperConnection, NgramHash
from tests.backends import ALL, NATIVE, shared_kernels
from tests.kernels.harness import DTYPES, Stage, assert_near, dtype_name, same_bits

shapes = pytest.mark.parametrize(("count", "width"), [(1, 16), (2, 48), (3, 1040), (4, 64)])


def placed(kernels, x, padding=2, dtype=torch.float32):
    """A strided view on the device, followed by rows of NaN."""
    wider = torch.full((len(x) + padding, *x.shape[1:-1], x.shape[-1] + 16), torch.nan)
    wider[: len(x), ..., 16:] = x
    return wider.to(kernels.device, dtype)[..., 16:]


def counted(kernels, x):
    return torch.tensor([len(x)], dtype=torch.int32, device=kernels.device)


def random_mixer(kernels, count, width, mixes=True, rounds=20):
    gates = count * (2 + count) if mixes else count
    parts = (torch.randn(gates, count * width) / (count * width) ** 0.5, 1 + torch.rand(gates), torch.randn(gates))
    return HyperConnection(*(part.to(kernels.device) for part in parts), 1e-2, 1e-3, rounds)


def expected_gates(streams, mixer):
    """Of one token, in float64."""
    count, x = len(streams), streams.double().numpy().ravel()
    weight, scales, biases = (part.double().cpu().numpy() for part in (mixer.weight, mixer.scales, mixer.biases))
    odds = np.exp(biases + scales * (weight @ x) / np.sqrt(x @ x / x.size + mixer.norm_eps))
    read, write, mix = np.split(odds, [count, 2 * count])
    if mix.size:
        mix = mix.reshape(count, count)
        mix = np.diag(1 / mix.sum(1)) @ mix + mixer.eps
        for round in range(mixer.sinkhorn_iterations):
            mix = np.diag(1 / (mix.sum(1) + mixer.eps)) @ mix if round else mix
            mix = mix @ np.diag(1 / (mix.sum(0) + mixer.eps))
    return torch.from_numpy(np.concatenate([read / (1 + read) + mixer.eps, 2 * write / (1 + write), mix.ravel()]))


@pytest.mark.parametrize("backend", ALL)
@shapes
@pytest.mark.parametrize(("tokens", "mixes", "rounds"), [(1, True, 20), (37, True, 2), (5, True, 1), (3, False, 0)])
def test_gates_and_the_weighted_sum(backend, count, width, tokens, mixes, rounds):
    kernels = shared_kernels(backend, torch.bfloat16)
    x = torch.randn(tokens, count, width) * torch.logspace(-1, 5, tokens)[:, None, None]
    mixer, live = random_mixer(kernels, count, width, mixes, rounds), counted(kernels, x)
    total, gates = kernels.mhc_pre(placed(kernels, x), mixer, live)
    expected = torch.stack([expected_gates(token, mixer) for token in x])
    assert total.dtype == gates.dtype == torch.float32
    torch.testing.assert_close(gates[:tokens].cpu().double(), expected, rtol=1e-4, atol=1e-7)
    assert_near(total[:tokens], torch.einsum("ts,tsw->tw", expected[:, :count], x.double()), torch.float32)


@pytest.mark.parametrize("backend", ALL)
@shapes
def test_reading_by_other_gates(backend, count, width):
    kernels, x, reads = shared_kernels(backend), torch.randn(7, count, width), torch.rand(7, count)
    streams, mixer, live = placed(kernels, x), random_mixer(kernels, count, width), counted(kernels, x)
    expected = torch.einsum("ts,tsw->tw", reads.double(), x.double())
    assert_near(kernels.mhc_reduce(streams, placed(kernels, reads), live)[:7], expected, torch.float32)
    total, gates = kernels.mhc_pre(streams, mixer, live, placed(kernels, reads))
    assert_near(total[:7], expected, torch.float32)
    torch.testing.assert_close(gates[:7], kernels.mhc_pre(streams, mixer, live)[1][:7], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("backend", ALL)
@shapes
@pytest.mark.parametrize("copies", [False, True])
def test_writing_mixes_the_streams(backend, count, width, copies):
    """The first layer's streams are one embedding, with a stride of 0."""
    kernels, x, y = shared_kernels(backend), torch.randn(6, 1 if copies else count, width), torch.randn(6, width)
    streams, mixer = placed(kernels, x).expand(-1, count, -1), random_mixer(kernels, count, width)
    x, live = x.expand(-1, count, -1).double(), counted(kernels, x)
    _, gates = kernels.mhc_pre(streams, mixer, live)
    result = kernels.mhc_post(streams, placed(kernels, y), gates, live)
    _, write, mix = torch.stack([expected_gates(token, mixer) for token in x]).split([count, count, count**2], 1)
    expected = torch.einsum("tj,tw->tjw", write, y.double()) + torch.einsum("tij,tiw->tjw", mix.view(6, count, -1), x)
    assert result.shape == streams.shape and result.dtype == torch.float32
    assert_near(result[:6], expected, torch.float32)
    assert torch.equal(streams[:6].cpu().double(), x)


@pytest.mark.parametrize("backend", ALL)
@shapes
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_an_offer_enters_as_far_as_it_agrees(backend, count, width, dtype):
    kernels, x, weight = shared_kernels(backend, dtype), torch.randn(9, count, width), torch.randn(count, width)
    offer = torch.randn(9, count + 1, width).to(dtype).double()
    x[0] = 0  # where the floor decides
    inputs = (placed(kernels, x), placed(kernels, offer, dtype=kernels.activation_dtype), weight.to(kernels.device))
    result = kernels.engram_gate(*inputs, 1e-2, counted(kernels, x))[:9].cpu()
    pair = (rms_norm(part, (width,), eps=1e-2) for part in (x.double(), offer[:, :count]))
    agreement = torch.einsum("tsw,tsw,sw->ts", *pair, weight.double()) / width**0.5
    share = (torch.where(agreement < 0, -1, 1) * agreement.abs().clamp(min=1e-6) ** 0.5).sigmoid()
    assert result.dtype == torch.float32
    assert_near(result - x, torch.einsum("ts,tw->tsw", share, offer[:, count]), 1e-4)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(("longest", "heads"), [(2, 1), (3, 3), (4, 8)])
def test_ngrams_hash_as_whole_numbers_do(backend, longest, heads):
    stage, columns = Stage(shared_kernels(backend)), (longest - 1) * heads
    codes, multipliers = torch.randint(100_000, (50,)).int(), torch.randint(2**63 // 100_000, (longest,)) | 1
    primes, offsets = torch.randint(2, 2**24, (columns,)).int(), torch.randint(2**30, (columns,)).int()
    on_device = [part.to(stage.kernels.device) for part in (codes, multipliers, primes, offsets)]
    rows = [Row(2, 0, 21, 30, 0), Row(0, 1, 2, 1, 2), Row(3, 300, 1, 9, 1)]
    result = stage.kernels.hash_ngrams(NgramHash(on_device[0], 77, *on_device[1:]), stage.layout(rows))

    def column(row, position, index):
        history = [*codes[stage.sequences.tokens[row.slot, : position + 1].cpu()].tolist()[::-1], *[77] * longest]
        terms = map(operator.mul, history, multipliers[: 2 + index // heads].tolist())
        return int(offsets[index]) + functools.reduce(operator.xor, terms) % int(primes[index])

    expected = [[column(row, row.position + i, c) for c in range(columns)] for row in rows for i in range(row.length)]
    assert result.dtype == torch.int32 and result.is_contiguous()
    assert result[:24].tolist() == expected


@pytest.mark.parametrize("backend", NATIVE)
def test_a_token_keeps_its_bits_in_any_batch(backend):
    kernels = shared_kernels(backend, torch.bfloat16)
    tokens, width = (150, 272) if kernels.device.type == "cpu" else (2100, 4096)
    x, y, offer = torch.randn(tokens, 4, width), torch.randn(tokens, width), torch.randn(tokens, 5, width)
    mixer, weight = random_mixer(kernels, 4, width), torch.randn(4, width, device=kernels.device)

    def run(rows, padding):
        streams, live = placed(kernels, x[rows], padding), counted(kernels, x[rows])
        total, gates = kernels.mhc_pre(streams, mixer, live)
        written = kernels.mhc_post(streams, placed(kernels, y[rows], padding), gates, live)
        offered = placed(kernels, offer[rows], padding, kernels.activation_dtype)
        results = (total, gates, written, kernels.engram_gate(streams, offered, weight, 1e-6, live))
        return torch.cat([part[: len(x[rows])].flatten(1) for part in results], dim=1)

    whole = run(slice(None), 0)
    for start, length, padding in [(0, 1, 0), (149, 1, 300), (5, 2, 0), (11, 3, 1), (70, 7, 9), (99, 33, 0)]:
        assert same_bits(run(rows := slice(start, start + length), padding), whole[rows])
