"""The metadata that a back end derives from a step's rows."""

import pytest
import torch

from longstride.kernels.layout import Layout, Row
from tests.backends import ALL, shared_kernels
from tests.kernels.harness import OpHarness

pytestmark = pytest.mark.parametrize("backend", ALL)


def test_rows_are_packed_and_the_rest_is_padding(backend):
    stage = OpHarness(shared_kernels(backend))
    page_size = stage.kernels.page_size
    rows = [Row(2, page_size - 1, 3, 200, 2), Row(3, 0, 1, 9, 0), Row(0, 70, 4, 5, 1)]
    layout = stage.layout(rows, tier=12)

    slots = [2, 2, 2, 3, 0, 0, 0, 0]
    positions = [page_size - 1, page_size, page_size + 1, 0, 70, 71, 72, 73]
    input_ids = []
    slot_mapping = []
    for slot, position in zip(slots, positions, strict=True):
        page = int(stage.sequences.page_table[slot, position // page_size])
        input_ids.append(int(stage.sequences.tokens[slot, position]))
        slot_mapping.append(page * page_size + position % page_size)

    assert int(layout.num_rows) == 3
    assert int(layout.num_tokens) == 8
    assert int(layout.num_outputs) == 3
    assert layout.query_start_loc.tolist() == [0, 3, 4, 8]
    assert layout.token_row.tolist() == [0, 0, 0, 1, 2, 2, 2, 2] + [-1] * 4
    assert layout.positions.tolist() == positions + [0] * 4
    assert layout.input_ids.tolist() == input_ids + [0] * 4
    assert layout.slot_mapping.tolist() == slot_mapping + [-1] * 4
    assert layout.logits_indices.tolist() == [1, 2, 7, -1, -1]


def test_an_empty_step_leaves_nothing_of_the_one_before(backend):
    stage = OpHarness(shared_kernels(backend))
    layout = Layout(4, 4, stage.sequences)
    full_step = [Row(slot, 9, 1, 3, 1) for slot in range(4)]
    for rows in (full_step, []):
        stage.kernels.upload(layout.rows, layout.encode(rows))
        stage.kernels.prepare_metadata(layout)

    for count in (layout.num_rows, layout.num_tokens, layout.num_outputs):
        assert int(count) == 0
    for indices in (layout.token_row, layout.slot_mapping, layout.logits_indices):
        assert indices.tolist() == [-1] * 4


def test_gather_rows_takes_the_tokens_that_need_logits(backend):
    stage = OpHarness(shared_kernels(backend))
    layout = stage.layout([Row(1, 0, 5, 9, 0), Row(0, 0, 4, 4, 2), Row(3, 7, 1, 2, 1)])
    hidden_states = torch.randn(layout.max_tokens, 72, device=stage.kernels.device)

    gathered = stage.kernels.gather_rows(hidden_states, layout.logits_indices, layout.num_outputs)

    assert len(gathered) == layout.max_outputs
    assert torch.equal(gathered[:3], hidden_states[7:10])
