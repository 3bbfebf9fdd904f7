"""A rank's shard of the inputs stays packed, and exact, where it is not made of whole groups."""

import pytest
import torch

pytest.importorskip("compressed_tensors")  # `-m gpu` runs where only the engine's own packages are installed

from longstride.kernels.ops.moe import MoEWeights, Router
from longstride.kernels.weights import WeightFormat
from longstride.parallel.state import ShardRange
from tests.backends import TRITON
from tests.checkpoint.quantization.single_weights import IN_FEATURES, new_loader, store_weights, unpack
from tests.checkpoint.quantization.writers import fp8_blocks, gptq
from tests.kernels.harness import assert_near, device_count
from tests.kernels.matrices import random_weight

OUT_FEATURES = 32
SHAPE = (OUT_FEATURES, IN_FEATURES)
backends = pytest.mark.parametrize("backend", ["reference", "cpu", TRITON])


def shard(inputs):
    return ShardRange(IN_FEATURES, (inputs,))


@backends
@pytest.mark.parametrize(
    ("writer", "inputs"),
    [(gptq(4, 128, desc_act=True), range(128, 256)), (gptq(8, 64), range(16, 96)), (fp8_blocks(), range(120, 270))],
    ids=["desc_act", "int8", "fp8"],
)
def test_a_linear_layer_multiplies_its_own_inputs_alone(tmp_path, backend, writer, inputs):
    checkpoint, [floats] = store_weights(tmp_path, {"a": writer}, shape=SHAPE)
    loader = new_loader(checkpoint, backend, dtype=torch.float32)
    kernels = loader.kernels
    own_floats = floats[:, inputs.start : inputs.stop]

    weight = loader.linear({"a": OUT_FEATURES}, shard(inputs))
    x = torch.randn(3, len(inputs))
    output = kernels.linear(x.to(kernels.device), weight, device_count(kernels, 3))

    assert weight.format.quantized
    assert torch.equal(unpack(loader, weight), own_floats)
    assert_near(output, x.double() @ own_floats.double().T, 0.01)  # a CPU rounds the inputs of integer weights


@backends
def test_each_expert_has_its_own_padding(tmp_path, backend):
    writers = {name: gptq(4, 128, desc_act=True, seed=seed) for seed, name in enumerate("abc")}
    checkpoint, floats = store_weights(tmp_path, writers, shape=SHAPE)
    loader = new_loader(checkpoint, backend, dtype=torch.float32)
    kernels = loader.kernels
    inputs = range(192, 288)

    down = loader.experts([f"{name}.weight" for name in writers], 3, OUT_FEATURES, shard(inputs))
    gate_up, exact = random_weight(kernels, 2 * len(inputs), OUT_FEATURES, WeightFormat.FLOAT32, True, 32, 3)
    router, _ = random_weight(kernels, 3, OUT_FEATURES, WeightFormat.FLOAT32)
    moe = MoEWeights(Router(router, top_k=1), gate_up, down)
    x = torch.randn(3, OUT_FEATURES)
    logits = torch.eye(3, 16, device=kernels.device)[:, :3]  # token i takes expert i
    output = kernels.fused_moe(x.to(kernels.device), moe, device_count(kernels, 3), router_logits=logits)

    gate, up = torch.einsum("eoi,ei->eo", exact.view(3, -1, OUT_FEATURES), x.double()).chunk(2, dim=1)
    own_floats = torch.stack(floats)[..., inputs.start : inputs.stop].double()
    assert down.format.quantized
    assert_near(output, torch.einsum("eoi,ei->eo", own_floats, gate * gate.sigmoid() * up), 0.01)


def test_a_shard_is_dequantized_if_padding_would_take_more_memory(tmp_path):
    checkpoint, [floats] = store_weights(tmp_path, {"a": gptq(8, 32, desc_act=True)}, shape=SHAPE)
    loader = new_loader(checkpoint, dtype=torch.float32)

    weight = loader.linear({"a": OUT_FEATURES}, shard(range(32, 64)))

    assert weight.format is WeightFormat.FLOAT32
    assert torch.equal(unpack(loader, weight), floats[:, 32:64])
