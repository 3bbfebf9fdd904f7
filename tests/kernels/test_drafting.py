import numpy as np
import pytest
import torch

from longstride.kernels.layout import PADDING, Layout, Row
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.sampling import SAMPLE_RECORD_WORDS
from longstride.kernels.weights import RMSNorm
from tests.backends import ALL, shared_kernels
from tests.kernels.harness import Stage, assert_near, dtype_name

pytestmark = pytest.mark.parametrize("backend", ALL)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)


def live(kernels, count):
    return torch.tensor([count], dtype=torch.int32, device=kernels.device)


def strided(kernels, values, dtype=None):
    return torch.cat([values, values], dim=1).to(kernels.device, dtype or kernels.activation_dtype)[
        :, : values.shape[1]
    ]


def test_accept_finds_each_anchor(backend):
    stage = Stage(shared_kernels(backend), slots=8, context=64)
    sequences = stage.sequences
    tokens = sequences.tokens.tolist()
    sequences.anchors.fill_(-7)
    cases = [  # a row, its outputs' choices, and the anchor's position
        (Row(5, 0, 4, 9, 2), tokens[5][3:5], None),  # in the middle of its prompt
        (Row(0, 20, 4, 9, 4, 3), [tokens[0][21], 90, tokens[0][23], 91], 22),
        (Row(7, 9, 5, 9, 0), [], None),  # being recomputed
        (Row(2, 30, 3, 9, 3, 2), [*tokens[2][31:33], 92], 33),
        (Row(1, 2, 7, 9, 3), [*tokens[1][7:9], 93], 9),
        (Row(4, 11, 6, 9, 3, 2), [94, tokens[4][16], 95], 15),
        (Row(3, 40, 1, 9, 1), [96], 41),
    ]
    layout = stage.layout([row for row, _, _ in cases])
    choices = torch.tensor([choice for _, chosen, _ in cases for choice in chosen])
    samples = torch.zeros(layout.max_outputs, SAMPLE_RECORD_WORDS, dtype=torch.int32, device=stage.kernels.device)
    samples[: len(choices), 0] = choices
    stage.kernels.accept_drafts(samples, layout)

    anchors, following = [[-7, -7]] * 8, []
    for row, chosen, anchor in cases:
        end = row.position + row.length
        if anchor:
            tokens[row.slot][anchor] = chosen[anchor - end - 1]
            anchors[row.slot] = [anchor, len(following) + anchor - 1 - row.position]
        following += tokens[row.slot][row.position + 1 : end + 1]
    assert sequences.tokens.tolist() == tokens
    assert sequences.anchors.tolist() == anchors
    assert layout.next_token_ids[: len(following)].tolist() == following


@pytest.mark.parametrize(("shift", "length", "outputs", "fill"), [(0, 5, 4, 99), (-1, 1, 1, -1), (2, 3, 0, -1)])
def test_follow_starts_rows_at_the_anchors(backend, shift, length, outputs, fill):
    stage = Stage(shared_kernels(backend), slots=5, context=64)
    sequences = stage.sequences
    tokens = sequences.tokens.tolist()
    sequences.anchors.copy_(torch.tensor([[10 + slot, 30 - slot] for slot in range(5)]))
    requests, layout = Layout(3, 3, sequences), Layout(3 * length, 3 * length, sequences)
    stage.kernels.upload(requests.rows, requests.encode([Row(4, 1, 9, 6, 9, 8, 2), Row(0, 1, 1, 7, 1)]))
    layout.rows.fill_(3)
    stage.kernels.prepare_draft_rows(requests.rows, layout, shift, length, outputs, fill)

    expected = [Row(4, 14 + shift, length, 6, outputs), Row(0, 10 + shift, length, 7, outputs)]
    assert [Row(*row) for row in layout.rows.T.tolist()] == expected + [PADDING] * (layout.max_rows - 2)
    assert layout.anchor_indices[:2].tolist() == [26, 30]
    for row in expected if fill >= 0 else []:
        tokens[row.slot][row.position + 1 : row.position + length] = [fill] * (length - 1)
    assert sequences.tokens.tolist() == tokens


@dtypes
@pytest.mark.parametrize("wide", [False, True])
def test_normalize_writes_into_a_slice(backend, dtype, wide):
    kernels = shared_kernels(backend, dtype)
    x, weight = torch.randn(5, 75) * 40, torch.randn(75)
    out = torch.zeros(5, 100, dtype=torch.float32 if wide else kernels.activation_dtype, device=kernels.device)
    norm = RMSNorm(weight.to(kernels.device), 1e-3)
    kernels.rms_norm(strided(kernels, x, torch.float32), norm, live(kernels, 4), out[:, 9:84])
    assert_near(out[:4, 9:84], torch.nn.functional.rms_norm(x[:4], (75,), weight, 1e-3), dtype)
    assert not out[:, :9].any() and not out[:, 84:].any()


@dtypes
@pytest.mark.parametrize("formula", ElementwiseOp, ids=lambda formula: formula.name)
@pytest.mark.parametrize("width", [1, 1100])
def test_pointwise_formulas(backend, dtype, formula, width):
    kernels = shared_kernels(backend, dtype)
    values = (torch.randn(3, 4, width) * 3).to(dtype)
    values[:, 0, 0] = torch.tensor([200, -200, -200])
    a, b, c = values.double().numpy()
    gate = 1 / (1 + np.exp(-a))
    count, expected = [(1, a), (1, np.tanh(a)), (2, a * b), (2, gate * b), (3, gate * b + (1 - gate) * np.tanh(c))][
        formula
    ]
    inputs = [strided(kernels, x, kind) for x, kind in zip(values, [None, torch.float32, None], strict=True)]
    out = torch.zeros(4, width + 2, device=kernels.device)
    kernels.elementwise(formula, tuple(inputs[:count]), live(kernels, 3), out[:, 1:-1])
    np.testing.assert_allclose(out[:3, 1:-1].cpu(), expected[:3], rtol=1e-4, atol=1e-5)
    assert not out[:, 0].any() and not out[:, -1].any()


@dtypes
@pytest.mark.parametrize(("taps", "group", "add"), [(2, 16, False), (3, 5, True)])
def test_convolve_rows_stays_inside_each_row(backend, dtype, taps, group, add):
    stage = Stage(shared_kernels(backend, dtype))
    kernels, layout = stage.kernels, stage.layout([Row(2, 9, 4, 3, 0), Row(0, 5, 1, 3, 0), Row(1, 7, 5, 3, 0)])
    x, dynamic, base, before = (
        stage.random(13, 80),
        stage.random(13, taps * 80 // group),
        torch.randn(taps, 80),
        torch.randn(13, 80),
    )
    out = strided(kernels, before, torch.float32 if add else None)
    kernels.dynamic_conv1d(strided(kernels, x), base.to(kernels.device), strided(kernels, dynamic), layout, out, add)

    same_row = torch.block_diag(torch.ones(4, 4), torch.ones(1, 1), torch.ones(5, 5))
    shifts = torch.stack([torch.diag(torch.ones(10 - i), -i) * same_row for i in range(taps)])
    weights = base + dynamic[:10].view(10, taps, -1)[..., torch.arange(80) // group]
    assert_near(out[:10], torch.einsum("its,tic,sc->tc", shifts, weights, x[:10]) + add * before[:10], dtype)


@pytest.mark.parametrize("count", [3, 2500])
def test_scatter_leaves_other_tokens_impossible(backend, count):
    kernels = shared_kernels(backend)
    scores, ids = torch.randn(3, count), torch.stack([torch.randperm(5003)[:count] for _ in range(3)])
    ids[2] = 10**9
    on_device = strided(kernels, ids, torch.int32)
    for rows, given in ((ids, on_device), (ids[:1].expand(3, -1), on_device[:1].expand(3, -1))):
        logits = kernels.scatter_logits(strided(kernels, scores, torch.float32), given, live(kernels, 2), 5003).cpu()
        for row in range(2):
            assert torch.equal(logits[row, rows[row]], scores[row])
            assert (logits[row] == -torch.inf).sum() == 5003 - count
