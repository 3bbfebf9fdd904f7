import pytest
import torch
import torch.distributed as dist

from longstride.parallel.groups import distributed_groups
from tests.backends import new_kernels

pytestmark = [pytest.mark.gpu, pytest.mark.needs_gpu]


def test_an_exchange_through_nccl_is_captured(tmp_path, monkeypatch):
    """With one rank, which is all that one card allows."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    kernels = new_kernels("triton", torch.bfloat16)
    peers, _ = distributed_groups(dist.FileStore(str(tmp_path / "store"), 1), kernels.device, 0, 1, 1)
    x, total = torch.zeros(2, 8, 64, device=kernels.device)
    live = torch.tensor([5], dtype=torch.int32, device=kernels.device)
    replay = kernels.capture(lambda: kernels.sum_ranks(kernels.all_gather([x], peers, live)[0], live, total))
    for _ in range(3):
        x.normal_()
        total.fill_(1)
        replay()
        assert torch.equal(total[:5], x[:5] + 1) and (total[5:] == 1).all()
    del replay
    peers.close()
