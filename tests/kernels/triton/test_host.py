"""Host work in the middle of a step: on a card if there is one, and otherwise on a simulated one of each maker."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from longstride.kernels.offload import HostWeight
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.ops.hyper_connections import HostTable
from longstride.kernels.weights import RMSNorm, WeightFormat
from longstride.platform.gpus import GPUS
from tests.backends import GPU, ISAS, new_kernels, shared_kernels
from tests.kernels.harness import assert_near, same_bits
from tests.kernels.matrices import Kind
from tests.kernels.test_experts import Layer

pytestmark = pytest.mark.gpu
needs_host = pytest.mark.skipif(not ISAS, reason="needs the C++ kernels")


@pytest.fixture(params=[GPU.kind] if GPU else GPUS)
def gpu(request, monkeypatch):
    if GPU:
        real = {"finish": GPU.api.synchronize, "later": lambda task: task(), "watched_by": nullcontext}
        return SimpleNamespace(kernels=new_kernels("triton"), **real)
    from tests.kernels.triton.late_card import LateCard

    return LateCard(monkeypatch, request.param)


def count_of(gpu, rows=0):
    return torch.tensor([rows], dtype=torch.int32, device=gpu.kernels.device)


@pytest.mark.parametrize("eager", [False, True])
def test_steps_of_several_tiers_look_up_one_behind_another(gpu, eager):
    """The second look-up's buffers lie over the first's, and nothing waits between steps."""
    kernels, device, live = gpu.kernels, gpu.kernels.device, count_of(gpu)
    codes, powers = torch.randn(50, 64).to(torch.float8_e4m3fn), torch.randint(120, 130, (50, 2), dtype=torch.uint8)
    tables = [HostTable(codes, powers), HostTable(torch.randn(50, 64).bfloat16())]
    exact = codes.float() * (2.0 ** (powers - 127.0)).repeat_interleave(32, 1), tables[1].values.float()
    rows, out = torch.zeros(9, 3, dtype=torch.int32, device=device), torch.zeros(9, 192, device=device)

    def step(tier):
        found = tuple(kernels.host_embedding(table, rows[:tier], live) for table in tables)
        kernels.elementwise(ElementwiseOp.PRODUCT, found, live, out[:tier])

    runs = {tier: (lambda tier=tier: step(tier)) for tier in (4, 9, 1)}  # the shared block has to grow
    runs = runs if eager else {tier: kernels.capture(run) for tier, run in runs.items()}
    results, expected = [], []
    for tier, count in ((9, 7), (1, 1), (4, 0), (4, 4), (9, 9)):
        wanted = torch.randint(50, (9, 3), dtype=torch.int32)
        expected.append((exact[0][wanted] * exact[1][wanted]).flatten(1)[:count])
        wanted[count:] = 2**30
        gpu.later(lambda wanted=wanted: kernels.upload(rows, wanted.numpy()))
        gpu.later(lambda count=count: kernels.upload(live, np.array([count], np.int32)))
        runs[tier]()
        gpu.later(lambda count=count: results.append(out[:count].clone()))
    gpu.finish()
    assert all(torch.equal(a.cpu(), b) for a, b in zip(results, expected, strict=True))


def test_threads_share_a_large_look_up(gpu, monkeypatch):
    monkeypatch.setattr("longstride.kernels.triton.offload.host_embedding._LEAST", 7)
    table, rows = HostTable(torch.randn(500, 16)), torch.randint(500, (40, 3), dtype=torch.int32)
    found = gpu.kernels.host_embedding(table, rows.to(gpu.kernels.device), count_of(gpu, 37))
    gpu.finish()
    assert torch.equal(found[:37].cpu(), table.values[rows[:37]].flatten(1))


def test_a_capture_that_fails_after_a_crossing_leaves_the_next_one_whole(gpu):
    kernels, table, live, passes = gpu.kernels, HostTable(torch.randn(5, 16)), count_of(gpu, 1), []
    rows, out = count_of(gpu, 3)[None], torch.zeros(1, 16, device=kernels.device)

    def step():
        kernels.elementwise(ElementwiseOp.COPY, (kernels.host_embedding(table, rows, live),), live, out)
        passes.append(gc.isenabled())
        if len(passes) == 3:
            raise MemoryError

    with pytest.raises(MemoryError):
        kernels.capture(step)
    assert passes == [True, True, False] and gc.isenabled()
    replay = kernels.capture(step)
    out.zero_()
    replay()
    gpu.finish()
    assert torch.equal(out[0].cpu(), table.values[3])


def host_layer(kernels, host, extras):
    layer, routed = Layer(kernels, Kind(WeightFormat.FLOAT32), hidden=48, width=32, extras=extras), {}
    layer.kernels = host
    for name, weight in zip(("up", "down"), layer._pair(Kind(WeightFormat.FLOAT32), 6, 32, extras), strict=True):
        routed[name] = HostWeight(**vars(weight), kernels=host)
        layer.exact[id(routed[name])] = layer.exact[id(weight)]
    if "table" in extras:
        routed |= {"softplus": True, "table": torch.randint(6, (9, 2), dtype=torch.int32, device=kernels.device)}
    layer.mixture = replace(layer.mixture, **routed)
    return layer


@needs_host
@pytest.mark.parametrize("extras", [("gain",), ("shared", "order"), ("ungated", "limit", "table")])
def test_experts_on_the_host_in_two_layers_and_tiers(gpu, extras):
    kernels, host, live = gpu.kernels, shared_kernels("cpu"), count_of(gpu)
    layers = [host_layer(kernels, host, extras) for _ in range(2)]
    ids = torch.randint(9, (5,), dtype=torch.int32, device=kernels.device) if "table" in extras else None
    x, total = layers[0].rows(5).to(kernels.device), torch.zeros(5, 48, device=kernels.device)

    def step(tier):
        rows = {"ids": None if ids is None else ids[:tier]}
        first = kernels.fused_moe(x[:tier], layers[0].mixture, live, **rows)
        kernels.fused_moe(first, layers[1].mixture, live, residual=total[:tier], **rows)

    with gpu.watched_by(host):
        runs, results = {tier: kernels.capture(lambda tier=tier: step(tier)) for tier in (5, 2)}, []
    for tier, count in ((5, 4), (2, 1)):
        gpu.later(lambda count=count: (live.fill_(count), total.fill_(1)))
        runs[tier]()
        gpu.later(lambda: results.append(total.clone()))
    gpu.finish()
    expected = layers[1].expected(layers[0].expected(x.cpu(), ids), ids)
    assert_near(results[0][:4], 1 + expected[:4], 1e-4)
    assert same_bits(results[0][0], results[1][0]) and (results[0][4:] == 1).all() and (results[1][1:] == 1).all()


@needs_host
@pytest.mark.parametrize("rows", [2, 33])
def test_a_step_is_cut_for_tables_and_for_many_rows_of_experts(gpu, rows):
    """The experts' turns come before the table's and after it."""
    kernels, host, live = gpu.kernels, shared_kernels("cpu"), count_of(gpu, 2)
    layer, table = host_layer(kernels, host, ()), HostTable(torch.randn(5, 16))
    ids, x = torch.randint(5, (rows, 3), dtype=torch.int32, device=kernels.device), layer.rows(rows).to(kernels.device)
    out = torch.zeros_like(x)

    def step():
        kernels.fused_moe(x, layer.mixture, live, residual=out)
        kernels.fused_moe(kernels.host_embedding(table, ids, live), layer.mixture, live, residual=out)

    with mock.patch.object(kernels._graphs, "_begin", wraps=kernels._graphs._begin) as begin:
        replay = kernels.capture(step)
    assert begin.call_count == (2 if rows == 2 and kernels._graphs._gpus.waits_for_host else 4)
    gpu.later(out.zero_)
    replay()
    gpu.finish()
    assert_near(out[:2], (layer.expected(x.cpu()) + layer.expected(table.values[ids.cpu()].flatten(1)))[:2], 1e-4)


@needs_host
def test_the_host_awaits_the_experts_that_the_next_router_gives_this_input(gpu):
    kernels, host, live = gpu.kernels, shared_kernels("cpu"), count_of(gpu, 2)
    first, second = (host_layer(kernels, host, ()).mixture for _ in range(2))
    x, norm = torch.randn(2, 48, device=kernels.device), RMSNorm(torch.rand(48, device=kernels.device), 1e-6)
    with mock.patch.object(host, "mix_scored", wraps=host.mix_scored) as mix:
        kernels.capture(lambda: kernels.fused_moe(kernels.fused_moe(x, first, live), second, live, norm=norm))()
    expected = kernels.linear(x, second.router, live, norm=norm, out_dtype=torch.float32)
    gpu.finish()
    none, guesses = (call.kwargs["guesses"] for call in mix.call_args_list)
    _, _, mixture, rows, _ = mix.call_args.args
    assert none is None and rows == 2 and mixture.up is second.up and same_bits(guesses, expected.cpu())


@needs_host
@pytest.mark.parametrize("eager", [False, True])
def test_an_interrupted_step_leaves_no_card_waiting_and_the_next_one_right(gpu, eager):
    kernels, host, live = gpu.kernels, shared_kernels("cpu"), count_of(gpu, 1)
    layer, out = host_layer(kernels, host, ()), torch.zeros(1, 48, device=kernels.device)
    x = layer.rows(1).to(kernels.device)

    def step():
        for _ in range(2):
            kernels.fused_moe(x, layer.mixture, live, residual=out)

    replay = step if eager else kernels.capture(step)
    interrupt = mock.patch("longstride.kernels.cpu.recording.Recording.run", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        replay()
    gpu.finish()
    assert eager or kernels._crossings.flag == 0  # an eager step does not trust the flag
    x.copy_(layer.rows(1))
    out.zero_()
    replay()
    gpu.finish()
    assert_near(out, 2 * layer.expected(x.cpu()), 1e-4)


@needs_host
@pytest.mark.skipif(not GPU, reason="needs a driver")
def test_another_thread_may_wait_for_the_card_while_a_graph_waits_for_the_host(gpu):
    kernels, live = gpu.kernels, count_of(gpu, 1)
    layer, out = host_layer(kernels, shared_kernels("cpu"), ()), torch.zeros(1, 48, device=kernels.device)
    x, large = layer.rows(1).to(kernels.device), torch.randn(4096, 4096, device=kernels.device)
    replay = kernels.capture(lambda: [kernels.fused_moe(x, layer.mixture, live, residual=out) for _ in range(4)])

    def meddle():
        for _ in range(100):
            (large @ large).sum().item()
            GPU.api.empty_cache()

    out.zero_()
    with ThreadPoolExecutor(1) as pool:
        meddling, replays = pool.submit(meddle), 0
        while not (replays and meddling.done()):
            replay()
            replays += 1
        meddling.result()
    assert_near(out / (4 * replays), layer.expected(x.cpu()), 1e-2)
