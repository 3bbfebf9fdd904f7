"""Collectives through peer memory, between processes that share one GPU or that run Triton's interpreter."""

from functools import partial

import pytest
import torch

from tests.backends import GPU
from tests.parallel.hosts import run_processes
from tests.parallel.peer_scenarios import check_everything

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("num_ranks", "dtype"),
    [
        pytest.param(3 if GPU else 2, torch.bfloat16, id="bfloat16"),
        pytest.param(4, torch.float16, id="float16", marks=pytest.mark.needs_gpu),
    ],
)
def test_peers_give_the_librarys_bits_and_no_wait_is_endless(tmp_path, num_ranks, dtype):
    assert run_processes(tmp_path, num_ranks, partial(check_everything, tmp_path, dtype)) == [0] * num_ranks
