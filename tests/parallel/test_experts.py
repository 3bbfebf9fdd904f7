"""Expert parallelism: each group of ranks holds only some of a layer's routed experts."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.kernels.offload import HostWeight
from longstride.kernels.ops.moe import ExpertShard, Scoring
from longstride.kernels.weights import WeightFormat
from longstride.parallel import links
from tests.backends import ALL, ISAS, TRITON, new_kernels, shared_kernels
from tests.checkpoint.quantization.writers import fp8_blocks, matching, quantize_folder
from tests.checkpoints import write_checkpoint
from tests.engines import completions, generate, logprob_errors, new_engine, random_prompt, submit, without_ids
from tests.kernels.harness import assert_near, same_bits
from tests.kernels.matrices import Kind
from tests.kernels.ops.test_moe import MoECase
from tests.parallel.test_sharded_formats import logprob_differences
from tests.parallel.threads import SHARDABLE_GDN, threaded_engine

PARAMS = SamplingParams(max_tokens=5, seed=0, logprobs=3, prompt_logprobs=3)
JOBS = [(random_prompt(length, seed=length), PARAMS) for length in (1, 2, 70)]
HELD = range(2, 4)  # of six experts


class ShardCase(MoECase):
    """A layer whose weights hold only the experts in `HELD`."""

    def __init__(self, kernels, extras, expert_kernels=None, **routing):
        kind = Kind(WeightFormat.BFLOAT16)
        super().__init__(kernels, kind, extras=extras)
        self.routed = self.random_experts(expert_kernels or kernels, kind, len(HELD), self.intermediate_size, extras)
        gate_up, down = self.routed.weights
        if expert_kernels:
            gate_up, down = (
                HostWeight(**vars(weight), kernels=expert_kernels, layer_id=0) for weight in (gate_up, down)
            )
        router = replace(self.moe.router, shard=ExpertShard(HELD.start, self.num_experts), **routing)
        self.moe = replace(self.moe, router=router, gate_up=gate_up, down=down)

    def _routing_weights(self, x, token_ids):
        return super()._routing_weights(x, token_ids)[:, HELD]


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("extras", [("shared",), ("bias", "order")], ids="-".join)
def test_only_held_experts_add_to_a_token_and_it_keeps_its_bits(backend, extras):
    case = ShardCase(shared_kernels(backend, torch.bfloat16), extras)
    elsewhere = case.random_tokens(1, popularity=torch.tensor([1.0, 1, 0, 0, 1, 1]))
    x = torch.cat([elsewhere, case.random_tokens(39)])

    output = case.run(x)

    assert_near(output, case.expected(x), torch.bfloat16)
    if backend != "reference":
        for num_tokens in (1, 4):
            assert same_bits(case.run(x[:4], num_tokens)[:num_tokens], output[:num_tokens])


@pytest.mark.parametrize("backend", ALL)
def test_a_hash_table_may_name_any_expert_twice(backend):
    kernels = shared_kernels(backend, torch.bfloat16)
    table = torch.tensor([[2, 2], [5, 5], [0, 3], [3, 2]], dtype=torch.int32, device=kernels.device)
    case = ShardCase(kernels, ("order",), scoring=Scoring.SIGMOID, hash_table=table)
    x = case.random_tokens(4)
    token_ids = torch.arange(4, dtype=torch.int32, device=kernels.device)
    case.moe.router.log.experts = torch.zeros_like(table)

    assert_near(case.run(x, token_ids=token_ids), case.expected(x, token_ids), torch.bfloat16)
    assert torch.equal(case.moe.router.log.experts, table)


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("isa", ISAS[:1])
def test_held_experts_may_be_on_the_host(backend, isa):
    case = ShardCase(new_kernels(backend, torch.bfloat16), ("shared",), shared_kernels(isa, torch.bfloat16))
    x = case.random_tokens(4)

    assert_near(case.run(x), case.expected(x), torch.bfloat16)


@pytest.mark.parametrize(
    ("family", "overrides", "tp", "ep"),
    [
        ("qwen3_5_moe", SHARDABLE_GDN, 4, 4),  # one or two experts each
        ("qwen3_5_moe", SHARDABLE_GDN | {"fused": True}, 4, 2),
        ("gpt_oss", {}, 4, 2),
        ("nemotron_h", {"moe_latent_size": 32}, 2, 2),
    ],
    ids=lambda value: "" if isinstance(value, dict) else None,
)
def test_logprobs_match_transformers_and_keep_their_bits_alone(tmp_path, family, overrides, tp, ep):
    model = write_checkpoint(tmp_path, family, **overrides)

    with threaded_engine(tmp_path, tp=tp, ep_size=ep) as engine:
        runs = generate(engine, JOBS)
        alone = [completions(engine, [job])[0] for job in JOBS]

    assert alone == [(request.prompt_logprobs, without_ids(updates)) for request, updates in runs]
    for request, updates in runs:
        assert logprob_errors(model, request, updates).max() < 2e-3


def test_a_request_gets_the_routed_experts_of_all_ranks(tmp_path):
    write_checkpoint(tmp_path, "qwen3_moe")

    def routed_experts(engine):
        submit(engine, random_prompt(9), replace(PARAMS, return_routed_experts=True))
        outputs = []
        while engine.busy:
            outputs += engine.step()
        return b"".join(output.routed_experts for output in outputs)

    expected = routed_experts(new_engine(tmp_path, enable_return_routed_experts=True))
    with threaded_engine(tmp_path, tp=2, ep_size=2, enable_return_routed_experts=True) as engine:
        assert routed_experts(engine) == expected != b""


def test_quantized_experts_stay_whole(tmp_path):
    folder = tmp_path / "model"
    write_checkpoint(folder, "qwen3_moe", hidden_size=128, moe_intermediate_size=128, num_hidden_layers=1)
    writer = fp8_blocks()
    quantize_folder(folder, writer.config, matching(r"\.experts\.", writer))

    with threaded_engine(folder, tp=2, ep_size=2, dtype="float32") as engine:
        down = engine.model.layers[0].sublayers[1].weights.down
        assert (down.num_experts, down.in_features, down.format) == (3, 128, WeightFormat.FP8)
        assert logprob_differences(engine, new_engine(folder, dtype="float32")).max() < 2e-4


def test_an_ep_size_that_cannot_be_honoured_is_refused_or_lowered(tmp_path, monkeypatch, caplog):
    write_checkpoint(tmp_path, "qwen3_moe", num_experts=2)
    monkeypatch.delattr(links, "spawn_worker")

    with pytest.raises(LongstrideError, match="--ep-size 4 is more than a layer's 2 experts"):
        new_engine(tmp_path, tp_size=4, ep_size=4)
    with closing(new_engine(tmp_path, ep_size=8)):
        assert "--ep-size lowered to 1, which divides --tp-size 1" in caplog.text
