"""The tests of offloading run on a GPU if there is one, and otherwise on a simulated one of each maker."""

from contextlib import nullcontext

import pytest

from longstride.platform.gpus import GPU_PLATFORMS
from tests.backends import GPU, new_kernels


class RealGpu:
    """Gives this machine's GPU the interface of `LazyGpu`."""

    def __init__(self):
        self.kernels = new_kernels("triton")

    def enqueue(self, task):
        task()

    def synchronize(self):
        GPU.api.synchronize()

    def polled_by(self, cpu_kernels):
        return nullcontext()


@pytest.fixture(params=[GPU.device_type] if GPU else GPU_PLATFORMS)
def gpu(request, monkeypatch):
    if GPU:
        return RealGpu()
    from tests.kernels.triton.offload.lazy_gpu import LazyGpu  # it needs Triton

    return LazyGpu(monkeypatch, request.param)
