"""Tests the grouped GEMM's flat list of tiles, with an epilogue that counts its visits in place of storing."""

import pytest
import torch

from tests.backends import GPU, shared_kernels
from tests.kernels.ops.test_moe import INT4, MoECase

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = pytest.mark.gpu

NUM_EXPERTS = 48 if GPU else 5
TOP_K = 8 if GPU else 2
HIDDEN_SIZE = 2048 if GPU else 384
NUM_REPLAYS = 1000 if GPU else 2
ONE_VISIT = tl.constexpr(1024)  # a visit adds this and its expert's number


def count_visit(acc, w, expert, rows, n_start, out, ADD_RESIDUAL: tl.constexpr):
    offs_m = rows.start + tl.arange(0, acc.shape[1])
    mask_m = offs_m < rows.end
    if rows.indices is not None:
        offs_m = tl.load(rows.indices + offs_m * rows.indices_stride, mask_m, -1)
        mask_m = offs_m >= 0

    offs_n = n_start + tl.arange(0, acc.shape[0])[None, :]
    out_ptrs = out.data + offs_m[:, None] * out.stride + offs_n
    tl.atomic_add(out_ptrs, expert + ONE_VISIT, mask_m[:, None] & (offs_n < w.out_features))


@pytest.fixture
def grouped_gemm(monkeypatch):
    """Returns the module `grouped_gemm`, with `count_visit` as its epilogue."""
    from longstride.kernels.triton.moe import grouped_gemm
    from longstride.kernels.triton.primitives import device_function

    monkeypatch.setattr(grouped_gemm, "store_accumulator", device_function(count_visit))
    if GPU:  # a jit function remembers its callees, so the epilogue's callers are made anew
        for name in ("_compute_tile", "_compute_shared_tiles", "fused_moe_kernel"):
            caller = getattr(grouped_gemm, name)
            monkeypatch.setattr(grouped_gemm, name, triton.jit(caller.fn))
    return grouped_gemm


def check_visits(visits, experts):
    """Checks on the device that row i was visited once, by `experts[i]`, and that the other rows never were."""
    num_rows = len(experts)
    visited_once = visits[:num_rows] == experts.reshape(-1, 1) + ONE_VISIT.value
    return visited_once.all() & ~visits[num_rows:].any()


@pytest.mark.parametrize("tier", [4, 16, 64, 512] if GPU else [4, 40])
def test_every_tile_is_computed_once_in_each_replay(tier, grouped_gemm):
    from longstride.kernels.triton.moe.routing import route

    kernels = shared_kernels("triton", torch.bfloat16)
    device = kernels.device
    moe = MoECase(kernels, INT4, NUM_EXPERTS, TOP_K, HIDDEN_SIZE, extras=("shared",)).moe
    logits = torch.zeros(tier, NUM_EXPERTS + 1, device=device)
    num_tokens = torch.zeros(1, dtype=torch.int32, device=device)

    def new_gemm(num_rows, weight):
        x = torch.zeros(num_rows, weight.in_features, dtype=torch.bfloat16, device=device)
        visits = torch.zeros(num_rows, HIDDEN_SIZE, dtype=torch.int32, device=device)
        return grouped_gemm.ExpertGemm(x, weight, out=visits)

    routed = new_gemm(tier * TOP_K, moe.down)
    shared = new_gemm(tier, moe.shared_expert[1])

    def step():
        routing = route(kernels.gpu, logits.unsqueeze(0), moe, num_tokens)
        grouped_gemm.grouped_gemm(kernels.gpu, routing, num_tokens, routed, shared)

    replay = kernels.capture(step)
    checks = []  # read back only at the end, since other tests may share the GPU
    for count in torch.randint(tier + 1, (NUM_REPLAYS,)).tolist():
        skew = count % 7 * 2  # from even routing to nearly the same few experts for all tokens
        logits.uniform_()
        logits.add_(torch.rand_like(logits[0]), alpha=skew)
        num_tokens.fill_(count)
        routed.out.zero_()
        shared.out.zero_()

        replay()

        ranking = logits[:count, :NUM_EXPERTS].argsort(dim=1, descending=True, stable=True)
        checks.append(check_visits(routed.out, ranking[:, :TOP_K].flatten()))
        checks.append(check_visits(shared.out, ranking.new_zeros(count)))
    assert torch.stack(checks).all()
