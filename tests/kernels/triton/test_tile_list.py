"""The experts' flat list of tiles, with an epilogue that counts its visits in place of storing."""

import pytest
import torch

from tests.backends import GPU, shared_kernels
from tests.kernels.test_experts import INT4, Layer

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = pytest.mark.gpu


def count_visits(total, w, expert, rows, first_output, out, ADD: tl.constexpr):
    row = rows[2] + tl.arange(0, total.shape[1])
    present = row < rows[3]
    if rows[0] is not None:
        row = tl.load(rows[0] + row * rows[1], present, -1)
        present = row >= 0
    column = first_output + tl.arange(0, total.shape[0])[None, :]
    tl.atomic_add(out[0] + row[:, None] * out[1] + column, 1024 + expert, present[:, None] & (column < w.outputs))


@pytest.mark.parametrize("tier", [4, 16, 64, 512] if GPU else [4, 40])
def test_every_tile_is_computed_once_in_each_replay(tier, monkeypatch):
    from longstride.kernels.triton.moe import fused_moe as experts
    from longstride.kernels.triton.moe import routing
    from longstride.kernels.triton.primitives import device_function

    monkeypatch.setattr(experts, "finish", device_function(count_visits))
    for name in ("_compute", "_multiply_experts") if GPU else ():  # a compiled function keeps its callees
        monkeypatch.setattr(experts, name, triton.jit(getattr(experts, name).fn))
    kernels, (count, top, hidden) = shared_kernels("triton", torch.bfloat16), (48, 8, 2048) if GPU else (5, 2, 384)
    mixture = Layer(kernels, INT4, count, top, hidden, extras=("shared",)).mixture
    scores, live = torch.zeros(tier, count + 1, device=kernels.device), torch.zeros(1, device=kernels.device).int()
    jobs = [
        experts.Job(scores.new_zeros(rows, weight.in_features).bfloat16(), weight, live.new_zeros(rows, hidden))
        for rows, weight in ((tier * top, mixture.down), (tier, mixture.shared[1]))
    ]
    gpu, parts = kernels.gpu, scores[None]
    replay = kernels.capture(
        lambda: experts.multiply_experts(gpu, routing.route(gpu, parts, mixture, live), live, *jobs)
    )
    right = []  # left on the device, which other tests may share
    for rows in torch.randint(tier + 1, (1000 if GPU else 2,)).tolist():
        scores.uniform_().add_(torch.rand_like(scores[0]), alpha=rows % 7 * 2)  # from even to nearly the same few
        live.fill_(rows)
        for job in jobs:
            job.out.zero_()
        replay()
        taken = scores[:rows, :count].argsort(dim=1, descending=True, stable=True)[:, :top].reshape(-1, 1)
        for job, visits in zip(jobs, (1024 + taken, taken.new_full((rows, 1), 1024)), strict=True):
            right += [(job.out[: len(visits)] == visits).all(), ~job.out[len(visits) :].any()]
    assert torch.stack(right).all()
