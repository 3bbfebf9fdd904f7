import pytest
import torch

from longstride.kernels.layout import Layout, Row
from tests.backends import ALL, shared_kernels
from tests.kernels.harness import Stage

pytestmark = pytest.mark.parametrize("backend", ALL)


def test_rows_are_packed_and_the_rest_is_padding(backend):
    stage = Stage(shared_kernels(backend))
    page = stage.kernels.page_size
    layout = stage.layout([Row(2, page - 1, 3, 200, 2), Row(3, 0, 1, 9, 0), Row(0, 70, 4, 5, 1)], tier=12)

    places = [(2, page - 1), (2, page), (2, page + 1), (3, 0), (0, 70), (0, 71), (0, 72), (0, 73)]
    pages, tokens = stage.sequences.page_table.tolist(), stage.sequences.tokens.tolist()
    assert (int(layout.num_rows), int(layout.num_tokens), int(layout.num_outputs)) == (3, 8, 3)
    assert layout.query_start_loc.tolist() == [0, 3, 4, 8]
    assert layout.token_row.tolist() == [0, 0, 0, 1, 2, 2, 2, 2] + [-1] * 4
    assert layout.positions.tolist() == [position for _, position in places] + [0] * 4
    assert layout.input_ids.tolist() == [tokens[slot][position] for slot, position in places] + [0] * 4
    assert layout.slot_mapping.tolist() == [pages[s][p // page] * page + p % page for s, p in places] + [-1] * 4
    assert layout.logits_indices.tolist() == [1, 2, 7, -1, -1]


def test_a_smaller_step_leaves_nothing_of_the_one_before(backend):
    stage = Stage(shared_kernels(backend))
    layout = Layout(4, 4, stage.sequences)
    for rows in ([Row(slot, 9, 1, 3, 1) for slot in range(4)], []):
        stage.kernels.upload(layout.rows, layout.encode(rows))
        stage.kernels.prepare_metadata(layout)
    assert int(layout.num_rows) == int(layout.num_tokens) == int(layout.num_outputs) == 0
    assert layout.token_row.tolist() == layout.slot_mapping.tolist() == layout.logits_indices.tolist() == [-1] * 4


def test_select_takes_the_tokens_that_need_logits(backend):
    stage = Stage(shared_kernels(backend))
    layout = stage.layout([Row(1, 0, 5, 9, 0), Row(0, 0, 4, 4, 2), Row(3, 7, 1, 2, 1)])
    stream = torch.randn(layout.max_tokens, 72, device=stage.kernels.device)
    selected = stage.kernels.gather_rows(stream, layout.logits_indices, layout.num_outputs)
    assert len(selected) == layout.max_outputs
    assert torch.equal(selected[:3], stream[7:10])
