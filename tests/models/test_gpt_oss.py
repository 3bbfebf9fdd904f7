"""gpt-oss as it is published, with its experts in MXFP4."""

import pytest
import torch

from longstride.kernels.weights import FP4_VALUES, WeightFormat
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoint.helpers import assert_refused, edit_tensors
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import generate, logprob_errors, new_engine, random_prompt
from tests.models.test_against_transformers import FLOAT32_TOLERANCE, WITH_LOGPROBS
from tests.parallel.threads import threaded_engine

JOB = (random_prompt(50), WITH_LOGPROBS)


def write_mxfp4_model(folder):
    """Saves random MXFP4 experts, and returns a model that has them as transformers itself decodes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = write_checkpoint(folder, "gpt_oss", hidden_size=96, intermediate_size=160)
    exponent = 127 + round(float((96**-0.5 / torch.tensor(FP4_VALUES).std()).log2()))
    with edit_tensors(folder) as tensors:
        for name, parameter in model.named_parameters():
            if not name.endswith(("gate_up_proj", "down_proj")):
                continue
            num_experts, in_features, out_features = tensors.pop(name).shape
            groups = (num_experts, out_features, in_features // 32)
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(exponent - 1, exponent + 1, groups, dtype=torch.uint8)
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return model


@pytest.mark.parametrize("backend", ["reference", *ISAS[:1], TRITON_ON_GPU])
def test_mxfp4_experts_stay_packed_and_match_transformers(tmp_path, backend):
    model = write_mxfp4_model(tmp_path)
    engine = new_engine(tmp_path, backend, dtype="float32")
    errors = logprob_errors(model, *generate(engine, [JOB])[0])

    assert engine.model.sublayers[1].weights.gate_up.format is WeightFormat.MXFP4
    if engine.runner.kernels.activation_bits(WeightFormat.MXFP4) == 32:
        assert errors.max() < FLOAT32_TOLERANCE
    assert errors.median() < 0.02


def test_ranks_split_mxfp4_experts_and_add_their_bias_once(tmp_path):
    model = write_mxfp4_model(tmp_path)
    with threaded_engine(tmp_path, "reference", tp=2, dtype="float32") as engine:
        [run] = generate(engine, [JOB])
    assert logprob_errors(model, *run).max() < FLOAT32_TOLERANCE


def test_another_gain_of_the_swiglu_is_refused(tmp_path):
    write_checkpoint(tmp_path, "gpt_oss", swiglu_alpha=1.0)
    assert_refused(tmp_path, "swiglu_alpha = 1.0")
