"""A quantized weight that cannot be loaded is refused, with the tensor or the setting at fault."""

import pytest
import torch

from longstride.errors import LongstrideError
from tests.checkpoint.quantization.single_weights import (
    FP8_PER_TENSOR,
    IN_FEATURES,
    INT4_ASYM,
    INT4_IN_BYTES,
    INT4_SYM,
    MXFP4,
    OUT_FEATURES,
    load_linear,
    load_three_experts,
    new_loader,
    store_weights,
)
from tests.checkpoint.quantization.writers import auto_round, awq, fp8_blocks, gptq, modelopt_nvfp4, nvfp4

WIDE_NVFP4_GROUP = {"weights": {"type": "float", "num_bits": 4, "group_size": 64, "strategy": "tensor_group"}}


def assert_dry_run_refuses(folder, writer, cause, edit=None):
    with pytest.raises(LongstrideError, match=cause) as caught:
        checkpoint, _ = store_weights(folder, {"a": writer}, edit=edit)
        loader = new_loader(checkpoint, is_dry_run=True)
        load_linear(loader)
        loader.checkpoint.check_all_used()
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("writer", "name"),
    [
        (gptq(), "a.scales"),
        (gptq(), "a.qzeros"),
        (gptq(), "a.qweight"),
        (gptq(desc_act=True), "a.g_idx"),
        (INT4_ASYM, "a.weight_zero_point"),
        (fp8_blocks(), "a.weight_scale_inv"),
        (FP8_PER_TENSOR, "a.weight_scale"),
        (MXFP4, "a.weight_scale"),
        (nvfp4(), "a.weight_global_scale"),
        (modelopt_nvfp4(), "a.weight_scale_2"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, writer, name):
    assert_dry_run_refuses(tmp_path, writer, f"{name} is missing", edit=lambda tensors: tensors.pop(name))


@pytest.mark.parametrize(
    ("writer", "name", "change", "problem"),
    [
        (fp8_blocks(), "a.weight_scale_inv", torch.t, r"is \[3, 2\], not \[2, 3\]"),
        (fp8_blocks(), "a.weight", torch.Tensor.bfloat16, "is BF16, not F8_E4M3"),
        (fp8_blocks(), "a.weight", lambda weight: weight.view(torch.float8_e5m2), "is F8_E5M2, not F8_E4M3"),
        (gptq(), "a.g_idx", lambda g_idx: g_idx % 5, "does not give each group"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, writer, name, change, problem):
    def edit(tensors):
        tensors[name] = change(tensors[name]).contiguous()

    assert_dry_run_refuses(tmp_path, writer, f"{name} {problem}", edit)


@pytest.mark.parametrize(
    ("writer", "name", "shape"),
    [
        (gptq(), "a.weight", (OUT_FEATURES, IN_FEATURES)),
        (gptq(), "a.bias", (OUT_FEATURES,)),
        (FP8_PER_TENSOR, "a.weight_global_scale", (1,)),
    ],
)
def test_an_extra_tensor_is_named(tmp_path, writer, name, shape):
    def edit(tensors):
        tensors[name] = torch.ones(shape)

    assert_dry_run_refuses(tmp_path, writer, f"{name} is not used", edit)


@pytest.mark.parametrize(
    ("writer", "cause"),
    [
        (INT4_ASYM.with_config(INT4_SYM.config), "a.weight_zero_point is not used"),
        (gptq(8).with_settings(bits=4), r"a.qweight is \[96, 160\], not \[48, 160\].*contradicts"),
        (gptq().with_settings(group_size=128), r"a.scales is \[12, 160\], not \[3, 160\].*contradicts"),
        (awq().with_settings(quant_method="gptq"), "a.qweight is.*contradicts"),
        (gptq().with_config({}), "a.qweight is I32, but no quantization_config"),
        (fp8_blocks().with_config({}), "a.weight is F8_E4M3, but no quantization_config"),
    ],
)
def test_a_config_that_contradicts_the_tensors_is_refused(tmp_path, writer, cause):
    assert_dry_run_refuses(tmp_path, writer, cause)


@pytest.mark.parametrize(
    ("writer", "cause"),
    [
        (gptq().with_settings(bits=3), "a.qweight is quantized by gptq with bits 3, which is not supported"),
        (gptq().with_settings(checkpoint_format="marlin"), "a.qweight.*checkpoint_format marlin"),
        (awq().with_settings(version="gemv"), "a.qweight.*version gemv"),
        (auto_round("auto_round").with_settings(data_type="nv_fp"), "a.qweight.*data_type nv_fp"),
        (auto_round("auto_round").with_settings(packing_format="mlx"), "a.qweight.*packing_format mlx"),
        (
            MXFP4.with_settings(config_groups={"0": WIDE_NVFP4_GROUP}),
            "a.weight_packed.*group_size 64, which is not supported",
        ),
        (INT4_ASYM.with_settings(transform_config={"config_groups": {}}), "a.weight_packed.*transform_config"),
        (modelopt_nvfp4().with_settings(quant_algo="NVFP4_AWQ"), "a.weight .*modelopt with quant_algo nvfp4_awq"),
    ],
)
def test_an_unsupported_scheme_is_named_with_its_tensor(tmp_path, writer, cause):
    assert_dry_run_refuses(tmp_path, writer, cause)


@pytest.mark.parametrize(
    ("writer", "cause"),
    [
        (gptq().with_settings(group_size="all"), "quantization_config.*group_size = 'all'"),
        (gptq().with_settings(dynamic=["a"]), r"quantization_config.*dynamic = \['a'\]"),
        (fp8_blocks().with_settings(weight_block_size=[128]), r"weight_block_size = \[128\]"),
    ],
)
def test_a_malformed_setting_is_named(tmp_path, writer, cause):
    assert_dry_run_refuses(tmp_path, writer, cause)


def store_experts_with_one_changed_element(folder, writer, name, value):
    def edit(tensors):
        tensors[name].view(-1)[5] = value

    checkpoint, _ = store_weights(folder, dict.fromkeys("abc", writer), edit=edit)
    return checkpoint


def test_a_scale_that_underflows_float16_loads_with_a_warning(tmp_path, caplog):
    checkpoint = store_experts_with_one_changed_element(tmp_path, INT4_ASYM, "b.weight_scale", 1e-9)

    weight = load_three_experts(new_loader(checkpoint))

    assert (weight.scales == 0).sum() == 1
    assert "b.weight_scale has scales below" in caplog.text


@pytest.mark.parametrize(
    ("writer", "name", "value", "problem"),
    [
        (INT4_ASYM, "b.weight_scale", 1e5, "outside the range of float16"),
        (fp8_blocks(), "b.weight_scale_inv", torch.nan, "not finite"),
        (MXFP4, "b.weight_scale", 255, "not finite"),
        (nvfp4(), "b.weight_scale", -1.0, "negative or not finite"),
        (modelopt_nvfp4(), "b.weight_scale", torch.nan, "negative or not finite"),
        (gptq(sym=True), "b.qzeros", 0x12345678, "not symmetric"),
        (INT4_IN_BYTES, "b.weight", 100, "more bits"),
    ],
)
def test_a_value_that_cannot_be_held_is_named_with_its_expert(tmp_path, writer, name, value, problem):
    checkpoint = store_experts_with_one_changed_element(tmp_path, writer, name, value)
    with pytest.raises(LongstrideError, match=f"tensor {name} .*{problem}"):
        load_three_experts(new_loader(checkpoint))
