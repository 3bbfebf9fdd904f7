"""Single weights in every published scheme must reach a back end exactly."""

import json

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from safetensors.torch import save_file

from longstride.checkpoint import matrices
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader, open_checkpoint
from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError
from tests.backends import TRITON, shared_kernels
from tests.checkpoint.writers import auto_round, awq, changed, compressed, fp8_blocks, gptq, write_weight

BACKENDS = ["reference", "cpu", TRITON]
PACKED, FLOAT = "pack-quantized", "float-quantized"
FP8_TENSOR, MXFP4 = compressed(FLOAT, "FP8"), compressed("mxfp4-pack-quantized", "MXFP4A16")
INPUTS = 384


def with_actorder(writer):
    """As compressed-tensors wrote it until it dropped the option: each column keeps its place and names its group."""

    def write(weight):
        tensors, floats = writer.write(weight)
        places = torch.randperm(weight.shape[1])
        codes = unpack_from_int32(tensors["weight_packed"], 4, weight.shape)[:, places]
        return tensors | {"weight_packed": pack_to_int32(codes, 4), "weight_g_idx": (places // 128).int()}, floats[
            :, places
        ]

    config = json.loads(json.dumps(writer.config))
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    return writer._replace(config=config, write=write)


def as_gptqmodel_subtracts(tensors):
    return tensors | {"qzeros": tensors["qzeros"] - 0x11111111}


def as_blocks(tensors):
    return {"weight_blocks": tensors["weight_packed"].unflatten(1, (-1, 16)), "weight_scales": tensors["weight_scale"]}


# Each with the format and group that it must be held in.
SCHEMES = {
    "gptq": (gptq(), "int4-zeros", 32),
    "gptq-v2": (gptq(group=64, less_one=False), "int4-zeros", 64),
    "gptq-zeros-that-borrow": (changed(gptq(less_one=False), gptq().config, as_gptqmodel_subtracts), "int4-zeros", 32),
    "gptq-sym": (gptq(group=128, sym=True), "int4", 128),
    "gptq-sym-as-qwen-stores-it": (gptq(sym=True, less_one=False, checkpoint_format=None), "int4", 32),
    "gptq-2-bits": (gptq(2), "int4-zeros", 32),
    "gptq-8-bits": (gptq(8, 128), "int8-zeros", 128),
    "gptq-8-bits-sym-per-channel": (gptq(8, -1, sym=True), "int8", 128),
    "gptq-last-group-short": (gptq(group=256), "int4-zeros", 128),
    "gptq-desc-act": (gptq(group=64, desc_act=True), "int4-zeros", 64),
    "gptq-desc-act-last-group-short": (gptq(group=256, sym=True, desc_act=True), "int4", 128),
    "awq": (awq(128), "int4-zeros", 128),
    "awq-old-keys": (awq(96)._replace(config={"w_bit": 4, "q_group_size": 96, "zero_point": True}), "int4-zeros", 32),
    "auto-round": (auto_round("auto_round"), "int4-zeros", 32),
    "auto-round-gptq": (auto_round("auto_round:auto_gptq"), "int4-zeros", 32),
    "auto-round-gptq-sym": (auto_round("auto_round:auto_gptq", 8, sym=True), "int8", 32),
    "auto-round-gptqmodel": (auto_round("auto_round:gptqmodel", 8), "int8-zeros", 32),
    "auto-round-awq": (auto_round("auto_round:auto_awq", group=64), "int4-zeros", 64),
    "auto-round-awq-sym": (auto_round("auto_round:auto_awq", sym=True), "int4", 32),
    "packed": (compressed(PACKED, "W4A16"), "int4", 128),
    "packed-asym": (compressed(PACKED, "W4A16_ASYM", group_size=32), "int4-zeros", 32),
    "packed-actorder": (with_actorder(compressed(PACKED, "W4A16_ASYM")), "int4-zeros", 128),
    "packed-8-bits-asym": (compressed(PACKED, "W8A16", symmetric=False), "int8-zeros", 128),
    "int-per-channel": (compressed("int-quantized", "W8A8"), "int8", 128),
    "int-per-tensor-asym": (compressed("int-quantized", "W8A8", strategy="tensor", symmetric=False), "int8-zeros", 128),
    "int-4-bits-in-bytes": (compressed("int-quantized", "W4A8"), "int4", 128),
    "float-per-tensor": (FP8_TENSOR, "fp8", INPUTS),
    "float-per-channel": (compressed(FLOAT, "FP8_DYNAMIC", torch.float32), "fp8", INPUTS),
    "float-blocks": (compressed(FLOAT, "FP8_BLOCK"), "fp8-w8a8", 128),
    "fp8-per-tensor": (
        changed(FP8_TENSOR, {"quant_method": "fp8"}, lambda t: t | {"weight_scale": t["weight_scale"][0]}),
        "fp8",
        INPUTS,
    ),
    "fp8-blocks": (fp8_blocks(), "fp8-w8a8", 128),
    "fp8-blocks-float32": (fp8_blocks(256, torch.float32), "fp8-w8a8", 128),
    "fp8-blocks-e8m0": (fp8_blocks(32, torch.float8_e8m0fnu), "fp8-w8a8", 32),
    "mxfp4-packed": (MXFP4, "mxfp4", 32),
    "mxfp4-blocks": (changed(MXFP4, {"quant_method": "mxfp4"}, as_blocks), "mxfp4", 32),
}


def store(folder, writers, shape=(160, INPUTS), config=None, edit=lambda tensors: None):
    """Saves a weight for each {module: writer, or None for floats}. Returns the checkpoint and each one's floats."""
    tensors, floats = {}, []
    for module, writer in writers.items():
        weight, name = (torch.randn(shape) / 20).bfloat16(), f"{module}.weight"
        stored, exact = write_weight(name, weight, writer) if writer else ({name: weight}, weight.float())
        tensors, floats = tensors | stored, [*floats, exact]
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    config = next(filter(None, writers.values())).config if config is None else config
    return open_checkpoint(ModelSource(folder), ModelConfig({"quantization_config": config}), "auto"), floats


def new_loader(checkpoint, backend="reference", dtype=torch.bfloat16, **options):
    return Loader(shared_kernels(backend, dtype), checkpoint, **options)


def held(loader, weight):
    """[experts * outputs, inputs], with its columns put back in the order of the inputs."""
    rows = loader.kernels.unpack(weight).cpu().view(weight.num_experts, weight.out_features, -1)
    if weight.input_permutation is not None:
        rows = torch.empty_like(rows).scatter_(2, weight.input_permutation.cpu().long()[:, None].expand_as(rows), rows)
    return rows.flatten(0, 1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_stored_matrix_is_repacked_exactly(tmp_path, monkeypatch, backend, scheme):
    writer, format, group = SCHEMES[scheme]
    checkpoint, [floats] = store(tmp_path, {"a": writer})
    monkeypatch.setattr(matrices, "slices", lambda *_: [(0, 13), (13, 130), (130, 160)])  # inside words and blocks
    loader, dry = (new_loader(checkpoint, backend, quantization="int8", dry=dry) for dry in (False, True))
    weight = loader.linear({"a": 160}, INPUTS)
    loader.checkpoint.check()
    assert (weight.format.value, weight.group_size) == (format, group)
    assert torch.equal(held(loader, weight), floats)
    assert torch.equal(checkpoint.floats("a.weight", floats.shape), floats)
    dry.linear({"a": 160}, INPUTS)
    assert backend == "reference" or dry.nbytes == pytest.approx(weight.nbytes, rel=0.02)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_experts_are_repacked_exactly(tmp_path, scheme, fused):
    writer, format, _ = SCHEMES[scheme]
    modules = ["all"] if fused else ["0", "1", "2"]
    checkpoint, floats = store(tmp_path, dict.fromkeys(modules, writer), (3, 32, INPUTS) if fused else (32, INPUTS))
    loader = new_loader(checkpoint)
    weight = loader.experts([f"{module}.weight" for module in modules], 3, 32, INPUTS)
    loader.checkpoint.check()
    assert weight.format.value == format and torch.equal(held(loader, weight), torch.cat(floats).view(-1, INPUTS))


def test_block_fp8_keeps_its_inputs_in_float32(tmp_path):
    checkpoint, _ = store(tmp_path, {"a": fp8_blocks()})
    assert new_loader(checkpoint, dtype=torch.float32).linear({"a": 160}, INPUTS).format.value == "fp8"


def mixed(*writers):
    return writers[0].config | {"dynamic": {f"+:{i}": writer.config for i, writer in enumerate(writers)}}


def test_parts_that_differ_run_as_separate_products(tmp_path):
    first, second, wide = gptq(desc_act=True, seed=1), gptq(desc_act=True, seed=2), gptq(8, 128, sym=True)
    writers = {"a": first, "b": first, "c": second, "d": wide, "e": None, "f": None}
    checkpoint, floats = store(tmp_path, writers, config=mixed(first, wide))
    loader = new_loader(checkpoint)
    runs = loader.merged_linears(dict.fromkeys(writers, 160), INPUTS)
    assert [(weight.format.value, len(widths)) for weight, widths in runs] == [
        ("int4-zeros", 2),
        ("int4-zeros", 1),
        ("int8", 1),
        ("bfloat16", 2),
    ]
    assert torch.equal(torch.cat([held(loader, weight) for weight, _ in runs]), torch.cat(floats))


def test_one_weight_widens_its_parts_without_loss(tmp_path, caplog):
    writers = {"a": gptq(4, 64), "b": gptq(4, 128, sym=True), "c": None}
    checkpoint, floats = store(tmp_path, writers, config=mixed(writers["a"], writers["b"]))
    loader = new_loader(checkpoint, quantization="int8")
    weight = loader.experts([f"{module}.weight" for module in writers], 3, 160, INPUTS)
    assert (weight.format.value, weight.group_size) == ("int8-zeros", 32) and not caplog.text
    assert torch.equal(held(loader, weight)[:320], torch.cat(floats[:2]))
    assert torch.allclose(held(loader, weight)[320:], floats[2], atol=0.002)


@pytest.mark.parametrize(
    "writers",
    [
        {"a": gptq(desc_act=True), "b": gptq(desc_act=True)},
        {"a": fp8_blocks(), "b": None},
        {"a": gptq(group=16), "b": gptq(group=16)},
    ],
)
def test_parts_with_no_common_format_are_dequantised_with_a_notice(tmp_path, caplog, writers):
    checkpoint, floats = store(tmp_path, writers)
    loader = new_loader(checkpoint, dtype=torch.float32, quantization="int4")
    weight = loader.linear(dict.fromkeys(writers, 160), INPUTS, gated=True)
    assert weight.format.value == "float32" and torch.equal(held(loader, weight), torch.cat(floats))
    assert "a.weight" in caplog.text and "float32" in caplog.text


@pytest.mark.parametrize(
    ("file", "writer"), [("quantize_config.json", gptq(quant_method="gptq")), ("quant_config.json", awq())]
)
def test_the_config_may_lie_beside_config_json(tmp_path, file, writer):
    (tmp_path / file).write_text(json.dumps({key: v for key, v in writer.config.items() if key != "quant_method"}))
    checkpoint, [floats] = store(tmp_path, {"a": writer}, config={})
    assert torch.equal(checkpoint.floats("a.weight", floats.shape), floats)


def test_a_bias_of_zeros_beside_packed_tensors_may_go_unused(tmp_path):
    checkpoint, _ = store(tmp_path, {"a": gptq()}, edit=lambda t: t.update({"a.bias": torch.zeros(160)}))
    checkpoint.matrices(["a.weight"], 160, INPUTS)
    checkpoint.check()


def without(name):
    return lambda tensors: tensors.pop(name)


def altered(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name)).contiguous()})


def reconfigured(writer, **changes):
    return writer._replace(config=writer.config | changes)


NVFP4 = {"weights": {"type": "float", "num_bits": 4, "group_size": 16, "strategy": "tensor_group"}}
ASYM = compressed(PACKED, "W4A16_ASYM")
FOUND_BY_THE_DRY_RUN = [
    (gptq(), without("a.scales"), "a.scales is missing"),
    (gptq(), without("a.qzeros"), "a.qzeros is missing"),
    (gptq(), without("a.qweight"), "a.qweight is missing"),
    (gptq(desc_act=True), without("a.g_idx"), "a.g_idx is missing"),
    (ASYM, without("a.weight_zero_point"), "a.weight_zero_point is missing"),
    (fp8_blocks(), without("a.weight_scale_inv"), "a.weight_scale_inv is missing"),
    (FP8_TENSOR, without("a.weight_scale"), "a.weight_scale is missing"),
    (MXFP4, without("a.weight_scale"), "a.weight_scale is missing"),
    (fp8_blocks(), altered("a.weight_scale_inv", torch.t), r"a.weight_scale_inv is \[3, 2\], not \[2, 3\]"),
    (fp8_blocks(), altered("a.weight", torch.Tensor.bfloat16), "a.weight is BF16, not F8_E4M3"),
    (fp8_blocks(), altered("a.weight", lambda x: x.view(torch.float8_e5m2)), "a.weight is F8_E5M2, not F8_E4M3"),
    (gptq(), altered("a.g_idx", lambda x: x % 5), "a.g_idx does not give each group"),
    (gptq(), altered("a.weight", lambda _: torch.ones(160, INPUTS)), "a.weight is not used"),
    (gptq(), altered("a.bias", lambda _: torch.ones(160)), "a.bias is not used"),
    (FP8_TENSOR, altered("a.weight_global_scale", lambda _: torch.ones(1)), "a.weight_global_scale is not used"),
    (ASYM._replace(config=compressed(PACKED, "W4A16").config), None, "a.weight_zero_point is not used"),
    (reconfigured(gptq(8), bits=4), None, r"a.qweight is \[96, 160\], not \[48, 160\].*contradicts"),
    (reconfigured(gptq(), group_size=128), None, r"a.scales is \[12, 160\], not \[3, 160\].*contradicts"),
    (reconfigured(awq(), quant_method="gptq"), None, "a.qweight is.*contradicts"),
    (gptq()._replace(config={}), None, "a.qweight is I32, but no quantization_config"),
    (fp8_blocks()._replace(config={}), None, "a.weight is F8_E4M3, but no quantization_config"),
    (reconfigured(gptq(), bits=3), None, "a.qweight is quantised by gptq with bits 3, which is not supported"),
    (reconfigured(gptq(), checkpoint_format="marlin"), None, "a.qweight.*checkpoint_format marlin"),
    (reconfigured(awq(), version="gemv"), None, "a.qweight.*version gemv"),
    (reconfigured(auto_round("auto_round"), data_type="nv_fp"), None, "a.qweight.*data_type nv_fp"),
    (reconfigured(auto_round("auto_round"), packing_format="mlx"), None, "a.qweight.*packing_format mlx"),
    (reconfigured(MXFP4, config_groups={"0": NVFP4}), None, "a.weight_packed.*NVFP4, which is not supported"),
    (reconfigured(ASYM, transform_config={"config_groups": {}}), None, "a.weight_packed.*transform_config"),
    (FP8_TENSOR._replace(config={"quant_method": "modelopt", "quant_algo": "NVFP4"}), None, r"a.weight .*\(NVFP4\)"),
    (reconfigured(gptq(), group_size="all"), None, "quantization_config.*group_size = 'all'"),
    (reconfigured(gptq(), dynamic=["a"]), None, r"quantization_config.*dynamic = \['a'\]"),
    (reconfigured(fp8_blocks(), weight_block_size=[128]), None, r"weight_block_size = \[128\]"),
]


@pytest.mark.parametrize(("writer", "edit", "cause"), FOUND_BY_THE_DRY_RUN)
def test_the_dry_run_names_what_is_wrong(tmp_path, writer, edit, cause):
    with pytest.raises(LongstrideError, match=cause) as caught:
        loader = new_loader(store(tmp_path, {"a": writer}, edit=edit or len)[0], dry=True)
        loader.linear({"a": 160}, INPUTS)
        loader.checkpoint.check()
    assert "\n" not in str(caught.value)


def one_set_to(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor([5]), value).view_as(tensor)


def test_a_vanishing_scale_loads_with_a_notice(tmp_path, caplog):
    checkpoint, _ = store(tmp_path, dict.fromkeys("abc", ASYM), edit=altered("b.weight_scale", one_set_to(1e-9)))
    weight = new_loader(checkpoint).experts(["a.weight", "b.weight", "c.weight"], 3, 160, INPUTS)
    assert (weight.scales == 0).sum() == 1 and "b.weight_scale has scales below" in caplog.text


@pytest.mark.parametrize(
    ("writer", "name", "value", "cause"),
    [
        (ASYM, "b.weight_scale", 1e5, "outside the range of float16"),
        (fp8_blocks(), "b.weight_scale_inv", torch.nan, "not finite"),
        (MXFP4, "b.weight_scale", 255, "not finite"),
        (gptq(sym=True), "b.qzeros", 0x12345678, "not symmetric"),
        (SCHEMES["int-4-bits-in-bytes"][0], "b.weight", 100, "more bits"),
    ],
)
def test_a_value_that_cannot_be_held_is_named(tmp_path, writer, name, value, cause):
    checkpoint, _ = store(tmp_path, dict.fromkeys("abc", writer), edit=altered(name, one_set_to(value)))
    with pytest.raises(LongstrideError, match=f"tensor {name} .*{cause}"):
        new_loader(checkpoint).experts(["a.weight", "b.weight", "c.weight"], 3, 160, INPUTS)
