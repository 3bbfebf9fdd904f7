"""Tests MoE layers whose routed experts run on the host, and through them the callbacks that a GPU waits for."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch

from longstride.kernels.ops.hyper_connections import HostTable
from longstride.kernels.ops.moe import Scoring
from longstride.kernels.weights import RMSNorm, WeightFormat
from tests.backends import GPU, ISAS, shared_kernels
from tests.kernels.harness import assert_near, device_count, same_bits
from tests.kernels.matrices import Kind
from tests.kernels.ops.test_moe import MoECase, with_router

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not ISAS, reason="needs the C++ kernels")]

FLOAT32 = Kind(WeightFormat.FLOAT32)
NUM_EXPERTS = 6
HIDDEN_SIZE = 48
INTERMEDIATE_SIZE = 32
VOCAB_SIZE = 9


def offloaded_layer(kernels, layer_id=0, extras=()):
    """Returns a layer on the GPU whose routed experts are replaced by ones on the host."""
    cpu_kernels = shared_kernels("cpu")
    layer = MoECase(
        kernels, FLOAT32, NUM_EXPERTS, hidden_size=HIDDEN_SIZE, intermediate_size=INTERMEDIATE_SIZE, extras=extras
    )
    layer.offload(cpu_kernels, layer_id)
    layer.kernels = cpu_kernels
    if "table" in extras:
        hash_table = torch.randint(NUM_EXPERTS, (VOCAB_SIZE, 2), dtype=torch.int32, device=kernels.device)
        layer.moe = with_router(layer.moe, scoring=Scoring.SQRT_SOFTPLUS, hash_table=hash_table)
    return layer


@pytest.mark.parametrize("extras", [("gain",), ("shared", "order"), ("ungated", "limit", "table")])
def test_two_layers_give_the_same_bits_in_two_tiers(gpu, extras):
    kernels = gpu.kernels
    first = offloaded_layer(kernels, 0, extras)
    second = offloaded_layer(kernels, 1, extras)
    token_ids = None
    if "table" in extras:
        token_ids = torch.randint(VOCAB_SIZE, (5,), dtype=torch.int32, device=kernels.device)
    x = first.random_tokens(5).to(kernels.device)
    residual = torch.zeros_like(x)
    num_tokens = device_count(kernels, 0)

    def step(tier):
        ids = None if token_ids is None else token_ids[:tier]
        hidden_states = kernels.fused_moe(x[:tier], first.moe, num_tokens, token_ids=ids)
        kernels.fused_moe(hidden_states, second.moe, num_tokens, residual=residual[:tier], token_ids=ids)

    with gpu.polled_by(shared_kernels("cpu")):
        replays = {tier: kernels.capture(partial(step, tier)) for tier in (5, 2)}

    results = []

    def run(tier, count):
        gpu.enqueue(lambda: num_tokens.fill_(count))
        gpu.enqueue(lambda: residual.fill_(1))
        replays[tier]()
        gpu.enqueue(lambda: results.append(residual.clone()))

    run(tier=5, count=4)
    run(tier=2, count=1)
    gpu.synchronize()

    four_tokens, one_token = results
    expected = second.expected(first.expected(x.cpu(), token_ids), token_ids)
    assert_near(four_tokens[:4], 1 + expected[:4], 1e-4)
    assert same_bits(four_tokens[0], one_token[0])
    assert (four_tokens[4:] == 1).all()
    assert (one_token[1:] == 1).all()


@pytest.mark.parametrize("tier", [2, 33])
def test_a_graph_is_split_for_a_table_and_for_the_experts_of_a_large_step(gpu, tier):
    """The experts run both before the table's look-up and after it."""
    kernels = gpu.kernels
    layer = offloaded_layer(kernels)
    table = HostTable(torch.randn(5, 16))
    indices = torch.randint(5, (tier, 3), dtype=torch.int32, device=kernels.device)
    x = layer.random_tokens(tier).to(kernels.device)
    out = torch.zeros_like(x)
    num_tokens = device_count(kernels, 2)

    def step():
        kernels.fused_moe(x, layer.moe, num_tokens, residual=out)
        embeddings = kernels.host_embedding(table, indices, num_tokens)
        kernels.fused_moe(embeddings, layer.moe, num_tokens, residual=out)

    platform = kernels.graphs.platform
    with mock.patch.object(platform, "begin_graph", wraps=platform.begin_graph) as begin_graph:
        replay = kernels.capture(step)
    gpu_waits_for_experts = tier == 2 and platform.can_wait_for_host
    assert begin_graph.call_count == (2 if gpu_waits_for_experts else 4)

    gpu.enqueue(out.zero_)
    replay()
    gpu.synchronize()
    embeddings = table.values[indices.cpu()].flatten(1)
    expected = layer.expected(x.cpu()) + layer.expected(embeddings)
    assert_near(out[:2], expected[:2], 1e-4)


def test_the_host_prefetches_by_the_logits_that_the_next_router_gives_this_input(gpu):
    kernels = gpu.kernels
    cpu_kernels = shared_kernels("cpu")
    first = offloaded_layer(kernels, layer_id=3).moe
    second = offloaded_layer(kernels, layer_id=7).moe
    x = torch.randn(2, HIDDEN_SIZE, device=kernels.device)
    norm = RMSNorm(torch.rand(HIDDEN_SIZE, device=kernels.device), 1e-6)
    num_tokens = device_count(kernels, 2)

    def step():
        hidden_states = kernels.fused_moe(x, first, num_tokens)
        kernels.fused_moe(hidden_states, second, num_tokens, norm=norm)

    with mock.patch.object(cpu_kernels, "fused_experts", wraps=cpu_kernels.fused_experts) as run_experts:
        replay = kernels.capture(step)
        replay()
    expected_logits = kernels.linear(x, second.router.weight, num_tokens, norm=norm, out_dtype=torch.float32)
    gpu.synchronize()

    first_call, second_call = run_experts.call_args_list
    assert first_call.kwargs["predicted_logits"] is None
    assert same_bits(second_call.kwargs["predicted_logits"], expected_logits.cpu())
    _, _, host_moe, host_num_tokens, _ = second_call.args
    assert host_moe.gate_up is second.gate_up
    assert host_num_tokens == 2


def test_two_layers_with_one_id_are_refused(gpu):
    kernels = gpu.kernels
    x = torch.randn(1, HIDDEN_SIZE, device=kernels.device)
    num_tokens = device_count(kernels, 1)
    kernels.fused_moe(x, offloaded_layer(kernels, layer_id=4).moe, num_tokens)

    with pytest.raises(ValueError, match="have the id 4"):
        kernels.fused_moe(x, offloaded_layer(kernels, layer_id=4).moe, num_tokens)


@pytest.mark.parametrize("eager", [False, True])
def test_an_interrupted_step_leaves_no_gpu_waiting_and_the_next_step_right(gpu, eager):
    kernels = gpu.kernels
    layer = offloaded_layer(kernels)
    x = layer.random_tokens(1).to(kernels.device)
    out = torch.zeros_like(x)
    num_tokens = device_count(kernels, 1)

    def step():
        for _ in range(2):
            kernels.fused_moe(x, layer.moe, num_tokens, residual=out)

    cpu_kernels = shared_kernels("cpu")
    capture_on_host = cpu_kernels.capture
    interrupt = mock.Mock()

    def capture_with_interrupt(host_step):
        host_replay = capture_on_host(host_step)

        def run():
            interrupt()
            host_replay()

        return run

    with mock.patch.object(cpu_kernels, "capture", capture_with_interrupt):
        replay = step if eager else kernels.capture(step)
        interrupt.side_effect = KeyboardInterrupt
        with pytest.raises(KeyboardInterrupt):
            replay()
    interrupt.side_effect = None
    gpu.synchronize()
    if not eager:  # an eager step does not trust the flag
        assert kernels.host_callbacks.flag == 0

    x.copy_(layer.random_tokens(1))
    out.zero_()
    replay()
    gpu.synchronize()
    assert_near(out, 2 * layer.expected(x.cpu()), 1e-4)


@pytest.mark.skipif(not GPU, reason="needs a driver")
def test_another_thread_may_wait_for_the_gpu_while_a_graph_waits_for_the_host(gpu):
    kernels = gpu.kernels
    layer = offloaded_layer(kernels)
    x = layer.random_tokens(1).to(kernels.device)
    out = torch.zeros_like(x)
    num_tokens = device_count(kernels, 1)
    large_matrix = torch.randn(4096, 4096, device=kernels.device)
    calls_per_step = 4

    def step():
        for _ in range(calls_per_step):
            kernels.fused_moe(x, layer.moe, num_tokens, residual=out)

    def synchronize_repeatedly():
        for _ in range(100):
            (large_matrix @ large_matrix).sum().item()
            GPU.api.empty_cache()

    replay = kernels.capture(step)
    out.zero_()
    num_replays = 0
    with ThreadPoolExecutor(1) as pool:
        other_thread = pool.submit(synchronize_repeatedly)
        while num_replays == 0 or not other_thread.done():
            replay()
            num_replays += 1
        other_thread.result()
    assert_near(out / (calls_per_step * num_replays), layer.expected(x.cpu()), 1e-2)
