"""Quantised tensors as the formats' own packages write them, each with the floats that it stands for."""

import functools
import importlib
import importlib.util
import shutil
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_json


class Writer(NamedTuple):
    config: dict
    write: Callable  # from a float matrix to ({name under its module: tensor}, floats)


@functools.cache
def _auto_round(module):
    """A packer, without the `__init__` files above it, which import a dataset stack and patch transformers."""
    for name in ("auto_round", "auto_round.utils", "auto_round.export", "auto_round.export.export_to_awq"):
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    sys.modules["auto_round.utils"].get_packing_device = lambda _: torch.device("cpu")
    return importlib.import_module(module)


def _integers(weight, bits, group, sym, lowest_zero, seed):
    """A linear layer whose codes the packers will find, its scales and zeros, each input's group, and the floats."""
    outputs, inputs = weight.shape
    regular = torch.arange(inputs) // (inputs if group == -1 else group)
    groups = regular if seed is None else regular[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
    shape = (outputs, int(regular[-1]) + 1)
    scales = (weight.abs().max() / 2**bits * (1 + torch.rand(shape))).half().float()
    zeros = torch.full(shape, 2 ** (bits - 1)) if sym else torch.randint(lowest_zero, 2**bits, shape)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = (codes - zeros[:, regular]) * scales[:, regular]
    return linear, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def gptq(bits=4, group=32, *, sym=False, less_one=True, desc_act=False, seed=None, **settings):
    """With `desc_act`, each matrix has an order of its own, unless a `seed` gives all the same."""

    def write(weight):
        order = (int(torch.randint(2**20, ())) if seed is None else seed) if desc_act else None
        linear, scales, zeros, groups, floats = _integers(weight, bits, group, sym, int(less_one), order)
        module = _auto_round("auto_round_extension.torch.qlinear_torch" + "_zp" * less_one)
        packed = module.QuantLinear(bits, group, linear.in_features, linear.out_features, False)
        packed.device = "cpu"
        packed.pack(linear, scales, zeros)
        return packed.state_dict() | ({"g_idx": groups} if config["quant_method"] == "gptq" else {}), floats

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    config |= {"checkpoint_format": "gptq" if less_one else "gptq_v2"} | settings
    return Writer(config, write)


def awq(group=32, *, sym=False, **settings):
    def write(weight):
        linear, scales, zeros, _, floats = _integers(weight, 4, group, sym, 0, None)
        packer = _auto_round("auto_round.export.export_to_awq.utils").WQLinear_GEMM
        return packer.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T).state_dict(), floats

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": not sym, "version": "GEMM"}
    return Writer(config | settings, write)


def auto_round(packing, bits=4, group=32, *, sym=False):
    settings = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int", "sym": sym}
    if "awq" in packing:
        return awq(group, **settings)._replace(config=settings | {"bits": 4, "group_size": group})
    return gptq(bits, group, less_one=packing == "auto_round:auto_gptq", checkpoint_format=None, **settings)


def compressed(format, preset, scale_dtype=torch.bfloat16, **changes):
    """One of compressed-tensors' presets, with some of its weights' settings changed."""
    known = preset_name_to_scheme(preset, ["Linear"])
    args = QuantizationArgs(**known.weights.model_dump() | changes)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, input_activations=known.input_activations)
    compressor = BaseCompressor.get_value_from_registry(format)

    def write(weight):
        outputs, inputs = weight.shape
        span = {"tensor": weight.shape, "channel": (1, inputs), "block": args.block_structure}
        rows, columns = span.get(args.strategy, (1, args.group_size))
        blocks = torch.nn.functional.pad(weight, (0, -inputs % columns, 0, -outputs % rows))
        blocks = blocks.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        if args.strategy == "tensor":
            scales, zeros = scales.flatten(), zeros.flatten()
        scales = scales.to(scale_dtype).float()
        stored = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
        floats = compressor.decompress(stored, scheme)["weight"].float()
        if stored["weight_scale"].is_floating_point():
            stored["weight_scale"] = scales.to(scale_dtype)
        return stored | ({"input_scale": torch.ones(1)} if preset == "FP8" else {}), floats

    groups = {"group_0": scheme.model_dump(mode="json")}
    return Writer({"quant_method": "compressed-tensors", "format": format, "config_groups": groups}, write)


def changed(writer, config, change):
    """For layouts that no package here writes: the same tensors under other names, shapes or types."""

    def write(weight):
        tensors, floats = writer.write(weight)
        return change(tensors), floats

    return Writer(config, write)


def fp8_blocks(size=128, scale_dtype=torch.bfloat16):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [size, size]}
    writer = compressed("float-quantized", "FP8_BLOCK", scale_dtype, block_structure=[size, size])
    return changed(writer, config, lambda t: {"weight": t["weight"], "weight_scale_inv": t["weight_scale"]})


def write_weight(name, weight, writer):
    """Its tensors by their whole names, and its floats. Fused experts are written one by one and stacked."""
    if weight.dim() == 3:
        each, floats = zip(*(write_weight(name, matrix, writer) for matrix in weight), strict=True)
        return {key: torch.stack([tensors[key] for tensors in each]) for key in each[0]}, torch.stack(floats)
    tensors, floats = writer.write(weight.float())
    module = name.removesuffix(".weight")
    return {
        name + key.removeprefix("weight") if key.startswith("weight") else f"{module}.{key}": tensor.contiguous()
        for key, tensor in tensors.items()
    }, floats


def quantize_folder(folder, config, choose):
    """Packs each matrix for which `choose(name)` gives a writer. Returns a folder with the same weights as floats."""
    twin = shutil.copytree(folder, folder.with_name(folder.name + "-floats"))
    stored, floats = {}, {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, tensor in floats.items():
        if tensor.dim() > 1 and "conv1d" not in name and (writer := choose(name)):
            packed, floats[name] = write_weight(name, tensor, writer)
            stored |= packed
        else:
            stored[name] = tensor
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(floats, twin / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=config)
    return twin
