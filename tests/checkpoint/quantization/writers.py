"""Writes quantized tensors with the formats' own packages, and gives the floats that they stand for."""

import functools
import importlib
import importlib.util
import re
import shutil
import sys
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

pytest.importorskip("compressed_tensors")  # `-m gpu` runs where only the engine's own packages are installed

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

from tests.checkpoint.helpers import read_tensors
from tests.checkpoints import edit_json


class Writer(NamedTuple):
    config: dict  # the quantization_config
    write: Callable  # takes a float matrix, and returns its tensors by their names in the module, and their floats

    def with_config(self, config):
        return self._replace(config=config)

    def with_settings(self, **changes):
        return self.with_config(self.config | changes)

    def with_tensors(self, convert):
        """Converts the tensors to other names, shapes or dtypes, for a layout that no package here writes."""

        def write(weight):
            tensors, floats = self.write(weight)
            return convert(tensors), floats

        return self._replace(write=write)


class _IntegerWeight(NamedTuple):
    linear: torch.nn.Linear  # a layer from which the packers recover the codes, with its columns in plain groups
    scales: torch.Tensor
    zeros: torch.Tensor
    g_idx: torch.Tensor
    floats: torch.Tensor


@functools.cache
def _import_auto_round(module):
    """Imports a packer without the `__init__` files above it, which import a dataset stack and patch transformers."""
    for package in ("auto_round", "auto_round.utils", "auto_round.export", "auto_round.export.export_to_awq"):
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    sys.modules["auto_round.utils"].get_packing_device = lambda device: torch.device("cpu")
    return importlib.import_module(module)


def _round_to_integers(weight, bits, group_size, *, sym, min_zero=0, order_seed=None):
    """Rounds with random scales and zero points. With `order_seed`, the inputs of each group are scattered."""
    out_features, in_features = weight.shape
    if group_size == -1:
        group_size = in_features
    plain_g_idx = torch.arange(in_features) // group_size
    g_idx = plain_g_idx
    if order_seed is not None:
        generator = torch.Generator().manual_seed(order_seed)
        g_idx = plain_g_idx[torch.randperm(in_features, generator=generator)]

    num_codes = 2**bits
    shape = (out_features, int(plain_g_idx[-1]) + 1)
    scales = weight.abs().max() / num_codes * (1 + torch.rand(shape))
    scales = scales.half().float()
    zeros = torch.full(shape, num_codes // 2) if sym else torch.randint(min_zero, num_codes, shape)
    codes = (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, num_codes - 1)

    def dequantize(groups):
        return (codes - zeros[:, groups]) * scales[:, groups]

    linear = torch.nn.Linear(in_features, out_features, bias=False)
    linear.weight.data = dequantize(plain_g_idx)
    return _IntegerWeight(linear, scales, zeros, g_idx.int(), dequantize(g_idx))


def gptq(bits=4, group_size=32, *, sym=False, v1=True, desc_act=False, seed=None, **settings):
    """With `desc_act`, each matrix has an order of its own, unless a `seed` gives all of them the same."""
    config = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group_size,
        "sym": sym,
        "desc_act": desc_act,
        "checkpoint_format": "gptq" if v1 else "gptq_v2",
        **settings,
    }
    packer_module = "auto_round_extension.torch.qlinear_torch"
    if v1:
        packer_module += "_zp"

    def write(weight):
        order_seed = seed
        if desc_act and seed is None:
            order_seed = int(torch.randint(2**20, ()))
        rounded = _round_to_integers(weight, bits, group_size, sym=sym, min_zero=int(v1), order_seed=order_seed)

        out_features, in_features = weight.shape
        packed = _import_auto_round(packer_module).QuantLinear(bits, group_size, in_features, out_features, bias=False)
        packed.device = "cpu"
        packed.pack(rounded.linear, rounded.scales, rounded.zeros)

        tensors = dict(packed.state_dict())
        if config["quant_method"] == "gptq":
            tensors["g_idx"] = rounded.g_idx
        return tensors, rounded.floats

    return Writer(config, write)


def awq(group_size=32, *, sym=False, **settings):
    def write(weight):
        rounded = _round_to_integers(weight, 4, group_size, sym=sym)
        packer = _import_auto_round("auto_round.export.export_to_awq.utils").WQLinear_GEMM
        packed = packer.from_linear(rounded.linear, 4, group_size, scales=rounded.scales.T, zeros=rounded.zeros.T)
        return packed.state_dict(), rounded.floats

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": not sym, "version": "GEMM"}
    return Writer(config | settings, write)


def auto_round(packing_format, bits=4, group_size=32, *, sym=False):
    settings = {"quant_method": "auto-round", "packing_format": packing_format, "data_type": "int"}
    if "awq" in packing_format:
        config = settings | {"bits": 4, "group_size": group_size, "sym": sym}
        return awq(group_size, sym=sym).with_config(config)
    is_v1 = packing_format == "auto_round:auto_gptq"
    return gptq(bits, group_size, sym=sym, v1=is_v1, checkpoint_format=None, **settings)


def compressed_tensors(format, preset, scale_dtype=torch.bfloat16, **weight_changes):
    """Writes one of compressed-tensors' presets, with some settings of its weights changed."""
    preset_scheme = preset_name_to_scheme(preset, ["Linear"])
    args = QuantizationArgs(**preset_scheme.weights.model_dump() | weight_changes)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, input_activations=preset_scheme.input_activations)
    compressor = BaseCompressor.get_value_from_registry(format)

    def write(weight):
        scales, zeros = _calibrate(weight, args)
        scales = scales.to(scale_dtype).float()
        tensors = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
        floats = compressor.decompress(tensors, scheme)["weight"].float()

        if tensors["weight_scale"].is_floating_point():
            tensors["weight_scale"] = scales.to(scale_dtype)
        if preset == "FP8":
            tensors["input_scale"] = torch.ones(1)
        return tensors, floats

    config_groups = {"group_0": scheme.model_dump(mode="json")}
    return Writer({"quant_method": "compressed-tensors", "format": format, "config_groups": config_groups}, write)


def _calibrate(weight, args, global_scale=None):
    """Returns scales and zero points from the minimum and maximum of each block."""
    out_features, in_features = weight.shape
    block_shapes = {"tensor": weight.shape, "channel": (1, in_features), "block": args.block_structure}
    block_rows, block_columns = block_shapes.get(args.strategy, (1, args.group_size))

    padded = torch.nn.functional.pad(weight, (0, -in_features % block_columns, 0, -out_features % block_rows))
    blocks = padded.unflatten(1, (-1, block_columns)).unflatten(0, (-1, block_rows))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale=global_scale)
    if args.strategy == "tensor":
        return scales.flatten(), zeros.flatten()
    return scales, zeros


def fp8_blocks(block_size=128, scale_dtype=torch.bfloat16):
    """Writes block FP8 as DeepSeek and Qwen publish it."""
    block_shape = [block_size, block_size]
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block_shape}

    def rename(tensors):
        return {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"]}

    writer = compressed_tensors("float-quantized", "FP8_BLOCK", scale_dtype, block_structure=block_shape)
    return writer.with_tensors(rename).with_config(config)


def static_fp8():
    """Mistral's layout: a scalar scale for each weight, and another for its input."""

    def convert(tensors):
        scale = tensors["weight_scale"][0]
        return {"weight": tensors["weight"], "weight_scale_inv": scale, "activation_scale": torch.ones_like(scale)}

    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False}
    return compressed_tensors("float-quantized", "FP8").with_tensors(convert).with_config(config)


def nvfp4():
    """Writes NVFP4 in compressed-tensors' layout, whose global scale is a divisor."""
    format = "nvfp4-pack-quantized"
    scheme = preset_name_to_scheme("NVFP4", ["Linear"])
    compressor = BaseCompressor.get_value_from_registry(format)

    def write(weight):
        global_scale = generate_gparam(weight.min(), weight.max())
        scales, _ = _calibrate(weight, scheme.weights, global_scale)
        state = {"weight": weight, "weight_scale": scales, "weight_global_scale": global_scale}
        tensors = compressor.compress(state, scheme) | {"input_global_scale": torch.ones(1)}

        # The compressor's own decompression would round to bfloat16.
        values = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, dtype=torch.float32)
        floats = dequantize(values, tensors["weight_scale"].float(), args=scheme.weights, global_scale=global_scale)
        return tensors, floats

    config_groups = {"group_0": scheme.model_dump(mode="json")}
    return Writer({"quant_method": "compressed-tensors", "format": format, "config_groups": config_groups}, write)


def modelopt_nvfp4():
    """Gives the same tensors ModelOpt's names, and its global scale, which is a factor."""

    def convert(tensors):
        return {
            "weight": tensors["weight_packed"],
            "weight_scale": tensors["weight_scale"],
            "weight_scale_2": 1 / tensors["weight_global_scale"][0],
            "input_scale": torch.tensor(1.0),
        }

    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    return nvfp4().with_tensors(convert).with_config(config)


def modelopt_fp8():
    def convert(tensors):
        return {name: tensor if name == "weight" else tensor[0] for name, tensor in tensors.items()}

    writer = compressed_tensors("float-quantized", "FP8", torch.float32)
    return writer.with_tensors(convert).with_config({"quant_method": "modelopt", "quant_algo": "FP8"})


def write_weight(name, weight, writer):
    """Returns a weight's tensors by their full names, and its floats. Fused experts are written singly and stacked."""
    if weight.dim() == 3:
        tensors_by_expert, floats = zip(*(write_weight(name, matrix, writer) for matrix in weight), strict=True)
        stacked = {}
        for tensor_name in tensors_by_expert[0]:
            stacked[tensor_name] = torch.stack([tensors[tensor_name] for tensors in tensors_by_expert])
        return stacked, torch.stack(floats)

    tensors, floats = writer.write(weight.float())
    return {_full_name(name, key): tensor.contiguous() for key, tensor in tensors.items()}, floats


def _full_name(weight_name, key):
    if key.startswith("weight"):
        return weight_name + key.removeprefix("weight")
    return f"{weight_name.removesuffix('.weight')}.{key}"


def matching(pattern, writer):
    """Returns a `choose_writer` that quantizes the weights whose names match the pattern."""
    return lambda name: writer if re.search(pattern, name) else None


def quantize_folder(folder, config, choose_writer):
    """Quantizes each matrix for which `choose_writer(name)` gives a writer.

    Returns a second folder, which has the same weights as floats.
    """
    float_folder = shutil.copytree(folder, folder.with_name(folder.name + "-floats"))
    stored = {}
    floats = {}
    for name, tensor in read_tensors(folder).items():
        is_matrix = tensor.dim() > 1 and "conv1d" not in name
        writer = choose_writer(name) if is_matrix else None
        if writer:
            tensors, floats[name] = write_weight(name, tensor, writer)
            stored |= tensors
        else:
            stored[name] = tensor
            floats[name] = tensor

    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(floats, float_folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=config)
    return float_folder
