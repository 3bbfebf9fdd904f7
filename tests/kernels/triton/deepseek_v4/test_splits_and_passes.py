"""What the ops' own tests are too short to reach: sparse MLA's splits, and the indexer's passes and tiles."""

from dataclasses import replace

import pytest
import torch

from longstride.kernels.ops.deepseek_v4 import CandidateBlocks
from tests.backends import new_kernels
from tests.kernels.harness import rows_of, same_bits
from tests.kernels.ops.test_deepseek_v4 import IndexerCase, SparseMlaCase, run_and_check

pytestmark = pytest.mark.gpu

PACKAGE = "longstride.kernels.triton.deepseek_v4"
NUM_HEADS = 2


def kernels_on_two_sms(dtype):
    """Returns a back end whose persistent kernels have several programs, each of which takes several items."""
    kernels = new_kernels("triton", dtype)
    kernels.gpu = replace(kernels.gpu, num_sms=2)
    return kernels


@pytest.mark.parametrize(("top_k", "max_splits"), [(0, 16), (0, 3), (260, 16)])
def test_a_split_decode_token_keeps_its_bits_in_any_batch(top_k, max_splits, monkeypatch):
    monkeypatch.setattr(f"{PACKAGE}.sparse_mla.MAX_SPLITS", max_splits)
    kernels = kernels_on_two_sms(torch.float16)
    case = SparseMlaCase(kernels, NUM_HEADS, top_k, num_slots=2, max_model_len=264, head_dim=16, ratio=1)
    slot = 1

    steps_alone = [[row] for row in rows_of(slot, 254, [254, 257, 262])]
    alone = run_and_check(case, steps_alone)[slot]

    other_rows = rows_of(0, 9, [5, 9, 10, 12])
    own_rows = rows_of(slot, 254, [254, 255, 259, 262])
    steps_batched = [list(rows) for rows in zip(other_rows, own_rows, strict=True)]
    batched = run_and_check(case, steps_batched)[slot]
    assert same_bits(batched, alone)


def test_the_indexer_is_right_over_several_passes_splits_and_tiles(monkeypatch):
    monkeypatch.setattr(f"{PACKAGE}.indexer.SCRATCH_BYTES", 2**16)
    monkeypatch.setattr(f"{PACKAGE}.indexer.MAX_TOP_K_TILE", 32)
    kernels = kernels_on_two_sms(torch.bfloat16)
    top_k = 20
    case = IndexerCase(
        kernels, NUM_HEADS, top_k, CandidateBlocks(3, 35), num_slots=2, max_model_len=150, head_dim=16, ratio=1
    )

    short_prefill, short_decode = rows_of(0, 3, [3, 5])
    long_prefill, long_decode = rows_of(1, 140, [140, 143])
    run_and_check(case, [[short_prefill, long_prefill], [long_decode, short_decode]])
