"""Weights that are NaN or infinite."""

import math

import pytest
import torch

from longstride.checkpoint.weights.finite import first_non_finite_row
from tests.checkpoint.helpers import assert_refused, edit_tensors
from tests.checkpoints import write_checkpoint


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("layers.1.mlp.experts.4.up_proj.weight", torch.nan, {}),
        ("layers.1.mlp.experts.4.up_proj.weight", torch.inf, {"quantization": "int4"}),
        ("layers.0.mlp.gate.weight", torch.nan, {}),
        ("layers.0.self_attn.k_proj.weight", torch.nan, {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}),
        ("layers.0.self_attn.k_norm.weight", torch.nan, {}),
        ("embed_tokens.weight", -torch.inf, {"quantization": "int8"}),
    ],
)
def test_a_weight_that_is_not_finite_is_named(tmp_path, name, value, options):
    write_checkpoint(tmp_path, "qwen3_moe", dtype=torch.bfloat16)
    with edit_tensors(tmp_path) as tensors:
        tensors[f"model.{name}"].view(-1)[-3] = value
    assert_refused(tmp_path, f"tensor model.{name} holds .*NaN", **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_finite_weights_are_not_taken_for_nan(dtype, sign):
    matrix = torch.full((5, 64), sign * torch.finfo(dtype).max)
    assert first_non_finite_row(matrix.to(dtype)) is None

    matrix[3, 7] = math.copysign(math.nan, sign)
    assert first_non_finite_row(matrix.to(dtype)) == 3
