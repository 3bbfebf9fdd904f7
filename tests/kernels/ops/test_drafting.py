"""The ops of speculative decoding, and the stand-alone RMSNorm that drafters use."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.layout import PADDING, UNKNOWN_ACCEPTED, Layout, Row
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.sampling import SAMPLE_RECORD_WORDS
from longstride.kernels.weights import RMSNorm
from tests.backends import ALL, shared_kernels
from tests.kernels.harness import OpHarness, assert_near, device_count, dtype_name

pytestmark = pytest.mark.parametrize("backend", ALL)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)


def strided(kernels, values, dtype=None):
    """Returns a matrix on the device as a view whose rows are not adjacent. It has the activations' type by default."""
    doubled = torch.cat([values, values], dim=1).to(kernels.device, dtype or kernels.activation_dtype)
    return doubled[:, : values.shape[1]]


class Verification(NamedTuple):
    row: Row
    sampled: list[int]  # for each of its outputs
    anchor_position: int | None


def test_verify_rows_move_to_their_anchors_and_take_their_draft_tokens(backend):
    stage = OpHarness(shared_kernels(backend), num_slots=8, max_model_len=64)
    sequences = stage.sequences
    tokens = sequences.tokens.tolist()
    sequences.anchors[:, 0] = 22
    samples = torch.zeros(12, SAMPLE_RECORD_WORDS, dtype=torch.int32, device=stage.kernels.device)
    samples[:, 0] = torch.arange(70, 82)

    def in_flight(slot, num_drafts):
        return Row(slot, 20, 1 + num_drafts, 9, 1 + num_drafts, num_drafts, UNKNOWN_ACCEPTED)

    # Each case has a row, its source, and the position and the ids of the draft tokens that it must get.
    cases = [
        (Row(5, 0, 4, 9, 0), [], 0, []),  # a prefill
        (Row(0, 10, 7, 9, 3, 2, 1), [0, 0, 1, tokens[0][14], 90, 91], 15, [90, 91]),  # recomputed, and seen
        (in_flight(7, 0), [], 0, []),
        (in_flight(2, 2), [3, 1, 4], 23, [71, 75]),  # no lookahead
        (in_flight(1, 3), [2, 6, 1, *tokens[1][20:23], 90, 91, 92], 23, [90, 91, 92]),  # the lookahead has held
        (in_flight(4, 3), [2, 6, 1, *tokens[4][20:22], 999, 90, 91, 92], 23, [76, 77, 92]),  # it fails at the anchor
        (in_flight(3, 2), [0, 0, 1, 999, 0, 0, 90, 91], 23, [90, 91]),  # it fails, and there is no draft model
        (Row(6, 30, 3, 9, 3, 2), [], 0, []),  # its tokens stay
    ]
    rows = [row for row, *_ in cases]
    layout = Layout(32, 32, sequences)
    stage.kernels.upload(layout.rows, layout.encode(rows))
    padded_sources = [source + [-1] * (10 - len(source)) for _, source, *_ in cases]
    sources = torch.tensor(padded_sources, dtype=torch.int32, device=stage.kernels.device)

    stage.kernels.prepare_verify_rows(sources, samples, layout)

    moved = [row._replace(position=22, num_accepted=2) if row.position == 20 else row for row in rows]
    assert [Row(*fields) for fields in layout.rows.T.tolist()] == moved
    for row, _, position, draft_ids in cases:
        tokens[row.slot][position : position + len(draft_ids)] = draft_ids
    assert sequences.tokens.tolist() == tokens


def test_accept_drafts_finds_each_anchor(backend):
    stage = OpHarness(shared_kernels(backend), num_slots=8, max_model_len=64)
    sequences = stage.sequences
    tokens = sequences.tokens.tolist()
    sequences.anchors.fill_(-7)

    # Token ids from 90 on match no draft token.
    cases = [
        Verification(Row(5, 0, 4, 9, 2), tokens[5][3:5], None),  # in the middle of its prompt
        Verification(Row(0, 20, 4, 9, 4, 3), [tokens[0][21], 90, tokens[0][23], 91], 22),  # one of three is accepted
        Verification(Row(7, 9, 5, 9, 0), [], None),  # being recomputed
        Verification(Row(2, 30, 3, 9, 3, 2), [*tokens[2][31:33], 92], 33),  # all are accepted
        Verification(Row(1, 2, 7, 9, 3), [*tokens[1][7:9], 93], 9),  # at the end of its prompt
        Verification(Row(4, 11, 6, 9, 3, 2), [94, tokens[4][16], 95], 15),  # none is accepted
        Verification(Row(3, 40, 1, 9, 1), [96], 41),  # without drafts
        Verification(Row(6, 50, 4, 9, 4, 3), [*tokens[6][51:54], 97], 52),  # all are right, but it may accept one
    ]
    layout = stage.layout([case.row for case in cases])
    sampled = torch.tensor([token for case in cases for token in case.sampled])
    samples = torch.zeros(layout.max_outputs, SAMPLE_RECORD_WORDS, dtype=torch.int32, device=stage.kernels.device)
    samples[: len(sampled), 0] = sampled

    max_accepted = torch.tensor([9] * 7 + [1], dtype=torch.int32, device=stage.kernels.device)

    stage.kernels.accept_drafts(samples, max_accepted, layout)

    anchors = [[-7, -7]] * 8
    next_token_ids = []
    for row, row_sampled, anchor_position in cases:
        end = row.position + row.length
        if anchor_position is not None:
            num_rejected = end - anchor_position
            tokens[row.slot][anchor_position] = row_sampled[-1 - num_rejected]
            row_start = len(next_token_ids)
            anchors[row.slot] = [anchor_position, row_start + anchor_position - 1 - row.position]
        next_token_ids += tokens[row.slot][row.position + 1 : end + 1]

    assert sequences.tokens.tolist() == tokens
    assert sequences.anchors.tolist() == anchors
    assert layout.next_token_ids[: len(next_token_ids)].tolist() == next_token_ids


@pytest.mark.parametrize(
    ("offset", "length", "num_outputs", "fill_token"), [(0, 5, 4, 99), (-1, 1, 1, -1), (2, 3, 0, -1)]
)
def test_draft_rows_start_at_the_anchors(backend, offset, length, num_outputs, fill_token):
    stage = OpHarness(shared_kernels(backend), num_slots=5, max_model_len=64)
    sequences = stage.sequences
    tokens = sequences.tokens.tolist()
    sequences.anchors.copy_(torch.tensor([[10 + slot, 30 - slot] for slot in range(5)]))

    requests = Layout(3, 3, sequences)
    stage.kernels.upload(requests.rows, requests.encode([Row(4, 1, 9, 6, 9, 8, 2), Row(0, 1, 1, 7, 1)]))
    layout = Layout(3 * length, 3 * length, sequences)
    layout.rows.fill_(3)

    stage.kernels.prepare_draft_rows(requests.rows, layout, offset, length, num_outputs, fill_token)

    expected = [Row(4, 14 + offset, length, 6, num_outputs), Row(0, 10 + offset, length, 7, num_outputs)]
    rows = [Row(*fields) for fields in layout.rows.T.tolist()]
    assert rows == expected + [PADDING] * (layout.max_rows - 2)
    assert layout.anchor_indices[:2].tolist() == [26, 30]

    if fill_token >= 0:
        for row in expected:
            tokens[row.slot][row.position + 1 : row.position + length] = [fill_token] * (length - 1)
    assert sequences.tokens.tolist() == tokens


@dtypes
@pytest.mark.parametrize("float32_output", [False, True])
def test_rms_norm_writes_into_a_slice(backend, dtype, float32_output):
    kernels = shared_kernels(backend, dtype)
    x = torch.randn(5, 75) * 40
    weight = torch.randn(75)
    norm = RMSNorm(weight.to(kernels.device), 1e-3)
    out_dtype = torch.float32 if float32_output else kernels.activation_dtype
    out = torch.zeros(5, 100, dtype=out_dtype, device=kernels.device)

    kernels.rms_norm(strided(kernels, x, torch.float32), norm, device_count(kernels, 4), out[:, 9:84])

    assert_near(out[:4, 9:84], F.rms_norm(x[:4], [75], weight, 1e-3), dtype)
    assert not out[:, :9].any()
    assert not out[:, 84:].any()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


# Each op's number of inputs, and its formula.
ELEMENTWISE_FORMULAS = {
    ElementwiseOp.COPY: (1, lambda a: a),
    ElementwiseOp.TANH: (1, np.tanh),
    ElementwiseOp.PRODUCT: (2, lambda a, b: a * b),
    ElementwiseOp.GATE: (2, lambda a, b: sigmoid(a) * b),
    ElementwiseOp.BLEND: (3, lambda a, b, c: sigmoid(a) * b + (1 - sigmoid(a)) * np.tanh(c)),
    ElementwiseOp.SWIGLU: (2, lambda a, b: a * sigmoid(a) * b),
}


@dtypes
@pytest.mark.parametrize("op", ElementwiseOp, ids=lambda op: op.name)
@pytest.mark.parametrize("width", [1, 1100])
def test_elementwise_ops_match_numpy(backend, dtype, op, width):
    kernels = shared_kernels(backend, dtype)
    num_inputs, formula = ELEMENTWISE_FORMULAS[op]
    values = (torch.randn(3, 4, width) * 3).to(dtype)
    values[:, 0, 0] = torch.tensor([200, -200, -200])  # where an exponential overflows
    a, b, c = values
    inputs = (strided(kernels, a), strided(kernels, b, torch.float32), strided(kernels, c))
    out = torch.zeros(4, width + 2, device=kernels.device)

    kernels.elementwise(op, inputs[:num_inputs], device_count(kernels, 3), out[:, 1:-1])

    expected = formula(*values[:num_inputs].double().numpy())
    np.testing.assert_allclose(out[:3, 1:-1].cpu(), expected[:3], rtol=1e-4, atol=1e-5)
    assert not out[:, 0].any()
    assert not out[:, -1].any()


@dtypes
@pytest.mark.parametrize(("kernel_size", "group_size", "accumulate"), [(2, 16, False), (3, 5, True)])
def test_dynamic_conv1d_stays_inside_each_row(backend, dtype, kernel_size, group_size, accumulate):
    kernels = shared_kernels(backend, dtype)
    stage = OpHarness(kernels)
    layout = stage.layout([Row(2, 9, 4, 3, 0), Row(0, 5, 1, 3, 0), Row(1, 7, 5, 3, 0)])
    num_tokens = 10
    num_channels = 80
    x = stage.random(layout.max_tokens, num_channels)
    dynamic_weight = stage.random(layout.max_tokens, kernel_size * num_channels // group_size)
    base_weight = torch.randn(kernel_size, num_channels)
    before = torch.randn(layout.max_tokens, num_channels)
    out = strided(kernels, before, torch.float32 if accumulate else None)

    kernels.dynamic_conv1d(
        strided(kernels, x), base_weight.to(kernels.device), strided(kernels, dynamic_weight), layout, out, accumulate
    )

    # shifts[i, t, s] is 1 where token s is i places before token t, in the same row.
    same_row = torch.block_diag(torch.ones(4, 4), torch.ones(1, 1), torch.ones(5, 5))
    shifts = torch.stack([torch.diag(torch.ones(num_tokens - i), -i) * same_row for i in range(kernel_size)])
    by_group = dynamic_weight[:num_tokens].view(num_tokens, kernel_size, -1)
    weights = base_weight + by_group[..., torch.arange(num_channels) // group_size]
    expected = torch.einsum("its,tic,sc->tc", shifts, weights, x[:num_tokens])
    if accumulate:
        expected += before[:num_tokens]
    assert_near(out[:num_tokens], expected, dtype)


@pytest.mark.parametrize("num_scores", [3, 2500])
@pytest.mark.parametrize("same_ids_in_every_row", [False, True])
def test_scatter_logits_leaves_other_tokens_impossible(backend, num_scores, same_ids_in_every_row):
    kernels = shared_kernels(backend)
    vocab_size = 5003
    scores = torch.randn(3, num_scores)
    token_ids = torch.stack([torch.randperm(vocab_size)[:num_scores] for _ in range(3)])
    token_ids[2] = 10**9  # padding
    device_ids = strided(kernels, token_ids, torch.int32)
    if same_ids_in_every_row:
        token_ids = token_ids[:1].expand(3, -1)
        device_ids = device_ids[:1].expand(3, -1)

    device_scores = strided(kernels, scores, torch.float32)
    logits = kernels.scatter_logits(device_scores, device_ids, device_count(kernels, 2), vocab_size).cpu()

    for row in range(2):
        assert torch.equal(logits[row, token_ids[row]], scores[row])
        assert (logits[row] == -torch.inf).sum() == vocab_size - num_scores
