"""What the conformance tests' short contexts do not reach: split keys, several passes, and choices of many tiles."""

from dataclasses import replace

import pytest
import torch

from longstride.kernels.layout import Row
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks
from tests.backends import new_kernels
from tests.kernels.harness import rows_of, same_bits
from tests.kernels.test_latent import Attention, Indexer, check

pytestmark = pytest.mark.gpu


def with_processors(dtype, processors):
    kernels = new_kernels("triton", dtype)
    kernels.gpu = replace(kernels.gpu, processors=processors)
    return kernels


@pytest.mark.parametrize(("top", "most_splits"), [(0, 16), (0, 3), (260, 16)])
def test_a_generated_token_merges_its_splits_in_any_company(top, most_splits, monkeypatch):
    monkeypatch.setattr("longstride.kernels.triton.deepseek_v4.sparse_mla.MOST_SPLITS", most_splits)
    case = Attention(with_processors(torch.float16, 2), 2, top, slots=2, context=264, size=16, ratio=1)
    first, second, third = rows_of(1, 254, [254, 257, 262])
    alone = check(case, [[first], [second], [third]])[1]
    others = rows_of(0, 9, [5, 9, 10, 12])
    steps = [[a, b] for a, b in zip(others, rows_of(1, 254, [254, 255, 259, 262]), strict=True)]
    assert same_bits(check(case, steps)[1], alone)


def test_picks_in_several_passes_splits_and_tiles(monkeypatch):
    monkeypatch.setattr("longstride.kernels.triton.deepseek_v4.indexer.SCRATCH_BYTES", 2**16)
    monkeypatch.setattr("longstride.kernels.triton.deepseek_v4.indexer.CHOICE_TILE", 32)
    case = Indexer(
        with_processors(torch.bfloat16, 2), 2, 20, CandidateBlocks(3, 35), slots=2, context=150, size=16, ratio=1
    )
    check(case, [[Row(0, 0, 3, 3, 0), Row(1, 0, 140, 140, 0)], [Row(1, 140, 3, 140, 0), Row(0, 3, 2, 3, 0)]])
