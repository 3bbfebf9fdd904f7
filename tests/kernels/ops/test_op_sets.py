"""A back end needs only the core ops, and a model that needs more says so when it is built."""

import pytest
import torch

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.kernels.ops.deepseek_v4 import SparseMlaOps
from longstride.kernels.ops.drafting import DraftingOps
from longstride.kernels.ops.gdn import GdnOps
from longstride.kernels.ops.hyper_connections import HyperConnectionOps
from longstride.kernels.ops.lora import LoraOps
from longstride.kernels.ops.mamba2 import Mamba2Ops
from longstride.kernels.ops.qwen4 import Qwen4Ops
from longstride.kernels.reference.core import ReferenceCoreOps
from longstride.kernels.reference.deepseek_v4 import ReferenceSparseMlaOps
from longstride.startup.build import build_engine
from tests.backends import ALL, shared_kernels
from tests.checkpoints import write_checkpoint
from tests.deepseek import write_deepseek
from tests.engines import generate, logprob_errors, random_prompt

OP_SETS = [GdnOps, Mamba2Ops, DraftingOps, LoraOps, SparseMlaOps, HyperConnectionOps, Qwen4Ops]


class WithoutHyperConnections(ReferenceCoreOps, ReferenceSparseMlaOps):
    pass


def build_with(kernels_class, folder):
    options = EngineOptions(max_running_requests=1, speculative_algorithm="NONE")
    return build_engine(ModelSource(folder), options, backend=kernels_class)


@pytest.mark.parametrize("backend", ALL)
def test_every_back_end_has_every_op_set(backend):
    kernels = shared_kernels(backend)
    for op_set in OP_SETS:
        assert kernels.require(op_set) is kernels


@pytest.mark.parametrize("op_set", OP_SETS)
def test_a_missing_op_set_is_an_error_that_names_it_and_the_back_end(op_set):
    with pytest.raises(LongstrideError, match=f"the reference back end does not implement {op_set.__name__}"):
        ReferenceCoreOps(torch.float32).require(op_set)


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4v"])
def test_the_core_ops_alone_run_an_attention_model(tmp_path, family):
    model = write_checkpoint(tmp_path, family)
    engine = build_with(ReferenceCoreOps, tmp_path)

    [run] = generate(engine, [(random_prompt(9), SamplingParams(max_tokens=3, seed=0, logprobs=2))])

    assert logprob_errors(model, *run).max() < 2e-4


def test_a_hybrid_model_asks_for_the_gdn_ops(tmp_path):
    write_checkpoint(tmp_path, "qwen3_5")
    with pytest.raises(LongstrideError, match="does not implement GdnOps"):
        build_with(ReferenceCoreOps, tmp_path)


@pytest.mark.parametrize(
    ("kernels_class", "missing"), [(ReferenceCoreOps, "SparseMlaOps"), (WithoutHyperConnections, "HyperConnectionOps")]
)
def test_deepseek_asks_for_both_of_its_op_sets(tmp_path, kernels_class, missing):
    write_deepseek(tmp_path, "v4")
    with pytest.raises(LongstrideError, match=f"does not implement {missing}"):
        build_with(kernels_class, tmp_path)
