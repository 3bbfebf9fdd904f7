"""Collectives through NCCL, with one rank. `test_hosts` has several."""

import pytest
import torch
import torch.distributed as dist

from longstride.parallel.groups import create_distributed_groups
from tests.backends import new_kernels

pytestmark = [pytest.mark.gpu, pytest.mark.needs_gpu]


def test_an_all_gather_through_nccl_is_captured(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    kernels = new_kernels("triton", torch.bfloat16)
    store = dist.FileStore(str(tmp_path / "store"), 1)
    group = create_distributed_groups(store, kernels.device, rank=0, world_size=1, dcp_size=1).tp
    partial = torch.zeros(8, 64, device=kernels.device)
    residual = torch.zeros(8, 64, device=kernels.device)
    num_tokens = torch.tensor([5], dtype=torch.int32, device=kernels.device)

    def all_reduce():
        [partials] = kernels.all_gather([partial], group, num_tokens)
        return kernels.sum_ranks(partials, num_tokens, residual)

    replay = kernels.capture(all_reduce)
    for _ in range(3):
        partial.normal_()
        residual.fill_(1)
        replay()
        assert torch.equal(residual[:5], partial[:5] + 1)
        assert (residual[5:] == 1).all()

    del replay  # NCCL cannot close while a graph holds one of its collectives
    group.close()
