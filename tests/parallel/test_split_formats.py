"""Quantised weights, split among ranks."""

import numpy as np
import pytest

from tests.checkpoint.test_quantized_models import MODELS, only
from tests.checkpoint.writers import fp8_blocks, quantize_folder
from tests.checkpoints import write_checkpoint
from tests.engines import generate, new_engine
from tests.parallel.test_layouts import HYBRID, JOBS
from tests.parallel.threads import threaded_engine


def scores(engine, jobs=JOBS):
    """The log-probability of every prompt token, and of each first answer."""
    runs = generate(engine, jobs)
    return np.array([entry.logprob for r, updates in runs for entry in (*r.prompt_logprobs, updates[0].logprobs)])


@pytest.mark.parametrize("name", MODELS)
def test_every_stored_format(tmp_path, name):
    family, settings, writer, pattern = MODELS[name]
    sizes = {"head_dim": 32, "intermediate_size": 128} | ({"moe_intermediate_size": 128} if "_moe" in family else {})
    sizes |= HYBRID | {"linear_value_head_dim": 32} if "3_5" in family else {}
    write_checkpoint(folder := tmp_path / "model", family, **settings | sizes)
    quantize_folder(folder, writer.config, only(pattern, writer))
    whole = new_engine(folder, "reference", dtype="float32")
    with threaded_engine(folder, "reference", tp=2, dcp=2, dtype="float32") as engine:
        assert abs(scores(engine) - scores(whole)).max() < 2e-4
        assert "gptq" in name or engine.weight_bytes < 0.62 * whole.weight_bytes


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_quantising_while_loading(tmp_path, quantization):
    sizes = {"moe_intermediate_size": 64, "linear_value_head_dim": 32}
    write_checkpoint(tmp_path, "qwen3_5_moe", **HYBRID, **sizes)
    whole = scores(new_engine(tmp_path, "reference", quantization=quantization))
    with threaded_engine(tmp_path, "reference", tp=2, quantization=quantization) as engine:
        gap = abs(scores(engine) - whole)
    assert gap.mean() < 0.1 if quantization == "fp8" else gap.max() < 2e-4  # an FP8 row's scale is of its share


@pytest.mark.parametrize("tp", [2, 4, 8])
def test_fp8_experts_in_shares_narrower_than_a_scale_block(tmp_path, tp):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 512, "num_attention_heads": 8, "num_hidden_layers": 1}
    write_checkpoint(folder := tmp_path / "model", "qwen3_moe", **sizes)
    quantize_folder(folder, fp8_blocks().config, only(r"\.experts\.", fp8_blocks()))
    for dtype, limit in (("float32", 2e-4), ("bfloat16", 0.03)):  # 8-bit activations are grouped by the share
        with threaded_engine(folder, tp=tp, dtype=dtype) as engine:
            down = engine.model.layers[0][1].mixture.down
            assert (down.format.value[:3], down.in_features) == ("fp8", 512 // tp)
            assert abs(scores(engine) - scores(new_engine(folder, dtype=dtype))).mean() < limit
