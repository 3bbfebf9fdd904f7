"""Hyper-connections (mHC) and Engram, against NumPy and Python integers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.layout import Row
from longstride.kernels.ops.hyper_connections import HyperConnection, NgramHash
from longstride.kernels.weights import RMSNorm
from tests.backends import ALL, NATIVE, shared_kernels
from tests.kernels.harness import DTYPES, EXTRA_COLUMNS, OpHarness, assert_near, device_count, dtype_name, same_bits

shapes = pytest.mark.parametrize(("num_streams", "hidden_size"), [(1, 16), (2, 48), (3, 1040), (4, 64)])


def padded(kernels, x, padding=2, dtype=torch.float32):
    """Returns `x` as a strided view on the device, followed by rows of NaN."""
    num_tokens, *middle, width = x.shape
    wider = torch.full((num_tokens + padding, *middle, EXTRA_COLUMNS + width), torch.nan)
    wider[:num_tokens, ..., EXTRA_COLUMNS:] = x
    return wider.to(kernels.device, dtype)[..., EXTRA_COLUMNS:]


def random_connection(kernels, num_streams, hidden_size, only_pre_gates=False, sinkhorn_iterations=20):
    num_gates = num_streams if only_pre_gates else num_streams * (2 + num_streams)
    in_features = num_streams * hidden_size
    weight = torch.randn(num_gates, in_features) / in_features**0.5
    return HyperConnection(
        weight=weight.to(kernels.device),
        scales=(1 + torch.rand(num_gates)).to(kernels.device),
        biases=torch.randn(num_gates).to(kernels.device),
        norm_eps=1e-2,
        eps=1e-3,
        sinkhorn_iterations=sinkhorn_iterations,
    )


def expected_gates(streams, connection):
    """Returns every token's gates in float64."""
    return torch.stack([_token_gates(token, connection) for token in streams])


def _token_gates(streams, connection):
    num_streams = len(streams)
    eps = connection.eps
    x = streams.double().numpy().ravel()
    weight = connection.weight.double().cpu().numpy()
    scales = connection.scales.double().cpu().numpy()
    biases = connection.biases.double().cpu().numpy()

    rms = np.sqrt(x @ x / x.size + connection.norm_eps)
    odds = np.exp(biases + scales * (weight @ x) / rms)
    pre_odds, post_odds, comb = np.split(odds, [num_streams, 2 * num_streams])
    pre = pre_odds / (1 + pre_odds) + eps
    post = 2 * post_odds / (1 + post_odds)

    if comb.size:
        comb = comb.reshape(num_streams, num_streams)
        comb = np.diag(1 / comb.sum(1)) @ comb + eps
        for iteration in range(connection.sinkhorn_iterations):
            if iteration > 0:
                comb = np.diag(1 / (comb.sum(1) + eps)) @ comb
            comb = comb @ np.diag(1 / (comb.sum(0) + eps))
    return torch.from_numpy(np.concatenate([pre, post, comb.ravel()]))


@pytest.mark.parametrize("backend", ALL)
@shapes
@pytest.mark.parametrize(
    ("num_tokens", "only_pre_gates", "iterations"), [(1, False, 20), (37, False, 2), (5, False, 1), (3, True, 0)]
)
def test_mhc_pre_gives_the_gates_and_the_gated_sum(
    backend, num_streams, hidden_size, num_tokens, only_pre_gates, iterations
):
    kernels = shared_kernels(backend, torch.bfloat16)
    magnitudes = torch.logspace(-1, 5, num_tokens)
    x = torch.randn(num_tokens, num_streams, hidden_size) * magnitudes[:, None, None]
    connection = random_connection(kernels, num_streams, hidden_size, only_pre_gates, iterations)

    reduced, gates = kernels.mhc_pre(padded(kernels, x), connection, device_count(kernels, num_tokens))

    expected = expected_gates(x, connection)
    expected_sum = torch.einsum("ts,tsh->th", expected[:, :num_streams], x.double())
    assert reduced.dtype == gates.dtype == torch.float32
    torch.testing.assert_close(gates[:num_tokens].cpu().double(), expected, rtol=1e-4, atol=1e-7)
    assert_near(reduced[:num_tokens], expected_sum, torch.float32)


@pytest.mark.parametrize("backend", ALL)
@shapes
def test_streams_can_be_reduced_by_given_pre_gates(backend, num_streams, hidden_size):
    kernels = shared_kernels(backend)
    x = torch.randn(7, num_streams, hidden_size)
    pre_gates = torch.rand(7, num_streams)
    connection = random_connection(kernels, num_streams, hidden_size)
    streams = padded(kernels, x)
    num_tokens = device_count(kernels, 7)
    expected = torch.einsum("ts,tsh->th", pre_gates.double(), x.double())

    reduced = kernels.mhc_reduce(streams, padded(kernels, pre_gates), num_tokens)
    assert_near(reduced[:7], expected, torch.float32)

    reduced, gates = kernels.mhc_pre(streams, connection, num_tokens, padded(kernels, pre_gates))
    _, usual_gates = kernels.mhc_pre(streams, connection, num_tokens)
    assert_near(reduced[:7], expected, torch.float32)
    torch.testing.assert_close(gates[:7], usual_gates[:7], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("backend", ALL)
@shapes
@pytest.mark.parametrize("is_first_layer", [False, True])
def test_mhc_post_mixes_the_streams_and_adds_the_output(backend, num_streams, hidden_size, is_first_layer):
    """The first layer's streams are all one embedding, with a stride of 0."""
    kernels = shared_kernels(backend)
    x = torch.randn(6, 1 if is_first_layer else num_streams, hidden_size)
    layer_output = torch.randn(6, hidden_size)
    connection = random_connection(kernels, num_streams, hidden_size)
    streams = padded(kernels, x).expand(-1, num_streams, -1)
    x = x.expand(-1, num_streams, -1).double()
    num_tokens = device_count(kernels, 6)

    _, gates = kernels.mhc_pre(streams, connection, num_tokens)
    new_streams = kernels.mhc_post(streams, padded(kernels, layer_output), gates, num_tokens)

    _, post, comb = expected_gates(x, connection).split([num_streams, num_streams, num_streams**2], 1)
    added = torch.einsum("tj,th->tjh", post, layer_output.double())
    mixed = torch.einsum("tij,tih->tjh", comb.view(6, num_streams, num_streams), x)
    assert new_streams.shape == streams.shape
    assert new_streams.dtype == torch.float32
    assert_near(new_streams[:6], added + mixed, torch.float32)
    assert torch.equal(streams[:6].cpu().double(), x)


@pytest.mark.parametrize("backend", ALL)
@shapes
@pytest.mark.parametrize(("dtype", "has_pre_gates"), [(torch.float32, False), (torch.bfloat16, True)], ids=dtype_name)
def test_mhc_post_pre_gives_the_new_streams_their_gates_and_the_normalized_input(
    backend, num_streams, hidden_size, dtype, has_pre_gates
):
    kernels = shared_kernels(backend, dtype)
    x = torch.randn(6, num_streams, hidden_size)
    layer_output = torch.randn(6, hidden_size)
    old_gates = torch.rand(6, num_streams * (2 + num_streams))
    connection = random_connection(kernels, num_streams, hidden_size, sinkhorn_iterations=2)
    norm = RMSNorm((1 + torch.rand(hidden_size)).to(kernels.device), 1e-2)
    inputs = [padded(kernels, tensor) for tensor in (x, layer_output, old_gates)]
    pre_gates = inputs[2][:, :num_streams] if has_pre_gates else None

    result = kernels.mhc_post_pre(*inputs, connection, norm, device_count(kernels, 6), pre_gates)

    old_pre, post, comb = old_gates.double().split([num_streams, num_streams, num_streams**2], 1)
    streams = post[:, :, None] * layer_output[:, None] + comb.view(6, num_streams, num_streams).mT @ x.double()
    gates = expected_gates(streams, connection)
    hidden_states = torch.einsum("ts,tsh->th", old_pre if has_pre_gates else gates[:, :num_streams], streams)
    if result.norm is None:
        hidden_states = F.rms_norm(hidden_states, [hidden_size], norm.weight.cpu().double(), norm.eps)
    assert_near(result.streams[:6], streams, torch.float32)
    torch.testing.assert_close(result.gates.join()[:6].cpu().double(), gates, rtol=1e-4, atol=1e-7)
    assert_near(result.hidden_states[:6], hidden_states, result.hidden_states.dtype)


@pytest.mark.parametrize("backend", ALL)
@shapes
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_engram_gates_the_value_by_how_well_a_stream_matches_its_key(backend, num_streams, hidden_size, dtype):
    kernels = shared_kernels(backend, dtype)
    eps = 1e-2
    x = torch.randn(9, num_streams, hidden_size)
    x[0] = 0  # where the floor on the score decides
    weight = torch.randn(num_streams, hidden_size)
    kv = torch.randn(9, num_streams + 1, hidden_size).to(dtype).double()

    device_kv = padded(kernels, kv, dtype=kernels.activation_dtype)
    output = kernels.engram_gate(
        padded(kernels, x), device_kv, weight.to(kernels.device), eps, device_count(kernels, 9)
    )

    q = F.rms_norm(x.double(), [hidden_size], eps=eps)
    k = F.rms_norm(kv[:, :num_streams], [hidden_size], eps=eps)
    scores = torch.einsum("tsh,tsh,sh->ts", q, k, weight.double()) / hidden_size**0.5
    signs = torch.where(scores < 0, -1, 1)
    gates = (signs * scores.abs().clamp(min=1e-6) ** 0.5).sigmoid()
    assert output.dtype == torch.float32
    assert_near(output[:9].cpu() - x, torch.einsum("ts,th->tsh", gates, kv[:, num_streams]), 1e-4)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(("max_ngram_size", "num_heads"), [(2, 1), (3, 3), (4, 8)])
def test_ngram_hashes_match_python_integers(backend, max_ngram_size, num_heads):
    stage = OpHarness(shared_kernels(backend))
    device = stage.kernels.device
    num_columns = (max_ngram_size - 1) * num_heads
    pad_id = 77
    token_map = torch.randint(100_000, (50,)).int()
    multipliers = torch.randint(2**63 // 100_000, (max_ngram_size,)) | 1
    primes = torch.randint(2, 2**24, (num_columns,)).int()
    offsets = torch.randint(2**30, (num_columns,)).int()
    ngram_hash = NgramHash(token_map.to(device), pad_id, multipliers.to(device), primes.to(device), offsets.to(device))
    rows = [Row(2, 0, 21, 30, 0), Row(0, 1, 2, 1, 2), Row(3, 300, 1, 9, 1)]

    indices = stage.kernels.hash_ngrams(ngram_hash, stage.layout(rows))

    def expected_index(newest_first, column):
        value = 0
        for back in range(2 + column // num_heads):
            value ^= newest_first[back] * int(multipliers[back])
        return int(offsets[column]) + value % int(primes[column])

    expected = []
    for row in rows:
        for position in range(row.position, row.position + row.length):
            history = token_map[stage.sequences.tokens[row.slot, : position + 1].cpu()].tolist()
            newest_first = history[::-1] + [pad_id] * max_ngram_size
            expected.append([expected_index(newest_first, column) for column in range(num_columns)])

    assert indices.dtype == torch.int32
    assert indices.is_contiguous()
    assert indices[:24].tolist() == expected


@pytest.mark.parametrize("backend", NATIVE)
def test_a_token_keeps_its_bits_in_any_batch(backend):
    kernels = shared_kernels(backend, torch.bfloat16)
    is_on_gpu = kernels.device.type != "cpu"
    total_tokens = 2100 if is_on_gpu else 150
    hidden_size = 4096 if is_on_gpu else 272
    x = torch.randn(total_tokens, 4, hidden_size)
    layer_output = torch.randn(total_tokens, hidden_size)
    kv = torch.randn(total_tokens, 5, hidden_size)
    connection = random_connection(kernels, 4, hidden_size)
    weight = torch.randn(4, hidden_size, device=kernels.device)

    def run_every_op(start, length, padding):
        tokens = slice(start, start + length)
        num_tokens = device_count(kernels, length)
        streams = padded(kernels, x[tokens], padding)

        reduced, gates = kernels.mhc_pre(streams, connection, num_tokens)
        device_output = padded(kernels, layer_output[tokens], padding)
        mixed = kernels.mhc_post(streams, device_output, gates, num_tokens)
        fused = kernels.mhc_post_pre(streams, device_output, gates, connection, RMSNorm(weight[0], 1e-6), num_tokens)
        device_kv = padded(kernels, kv[tokens], padding, kernels.activation_dtype)
        gated = kernels.engram_gate(streams, device_kv, weight, 1e-6, num_tokens)
        outputs = (reduced, gates, mixed, gated, fused.streams, fused.gates.join(), fused.hidden_states)
        return torch.cat([output[:length].flatten(1) for output in outputs], dim=1)

    whole = run_every_op(0, total_tokens, padding=0)
    for start, length, padding in [(0, 1, 0), (149, 1, 300), (5, 2, 0), (11, 3, 1), (70, 7, 9), (99, 33, 0)]:
        assert same_bits(run_every_op(start, length, padding), whole[start : start + length])
