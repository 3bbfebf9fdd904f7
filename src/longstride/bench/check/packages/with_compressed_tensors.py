"""Decodes matrices with compressed-tensors: its own, and those of ModelOpt, FP8 and MXFP4, which have the same bits."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from longstride.bench.check.packages.sample import NUM_ROWS, Sample, one_of_each_kind
from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.quantization.compressed_tensors import CompressedTensors

_MAX_STORED_NUMEL = 2**27  # the package decodes a whole matrix, so larger ones are left out
_SCALE_SUFFIXES = ("_scale", "_scale_inv", "_scales", ".scale")
_VALUE_SUFFIXES = ("_packed", "_blocks", "")
_PRESETS = {
    "NVFP4": "nvfp4-pack-quantized",
    "MXFP4A16": "mxfp4-pack-quantized",
    "FP8": "float-quantized",
    "FP8_DYNAMIC": "float-quantized",
    "FP8_BLOCK": "float-quantized",
}


def decode(checkpoint: Checkpoint) -> Iterator[Sample]:
    entries = checkpoint.tensors.entries
    parts = _find_values_and_scales(checkpoint)
    types = {
        name: f"{entries[values].dtype} {entries[values].shape} {entries[scales].shape}"
        for name, (values, scales) in parts.items()
    }

    decoders = _list_decoders(checkpoint)
    for name in one_of_each_kind(types):
        values_name, scales_name = parts[name]
        experts_dim = entries[scales_name].shape[:-2]
        if math.prod(entries[values_name].shape[len(experts_dim) :]) > _MAX_STORED_NUMEL:
            continue

        state = _read_module_tensors(checkpoint, name, values_name, scales_name)
        for compressor, scheme in decoders:
            with suppress(Exception):  # most often, the weight belongs to another scheme
                matrix = compressor.decompress(state, scheme)["weight"]
                checkpoint.open_matrix(name, *matrix.shape, *experts_dim)
                yield Sample(name, (*experts_dim, *matrix.shape), matrix[:NUM_ROWS].clone())


def _find_values_and_scales(checkpoint: Checkpoint) -> dict[str, tuple[str, str]]:
    """Returns the names of those two tensors for each quantized weight."""
    entries = checkpoint.tensors.entries
    parts = {}
    for scales_name in entries:
        for suffix in filter(scales_name.endswith, _SCALE_SUFFIXES):
            name = scales_name.removesuffix(suffix) + (".weight" if suffix == ".scale" else "")
            values_name = next((name + ending for ending in _VALUE_SUFFIXES if name + ending in entries), None)
            if values_name:
                parts[name] = (values_name, scales_name)
    return parts


def _list_decoders(checkpoint: Checkpoint) -> list[tuple[Any, Any]]:
    """Returns the package's compressor and scheme for each config group, or for each preset that might fit."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    settings = checkpoint.quantization.settings
    if isinstance(checkpoint.quantization.method, CompressedTensors):
        groups = [group for group in settings.get_dict("config_groups").values() if group.get("weights")]
        schemes = [(group.get("format") or settings.get("format"), QuantizationScheme(**group)) for group in groups]
    else:
        schemes = [(format, preset_name_to_scheme(preset, ["Linear"])) for preset, format in _PRESETS.items()]
        for _, scheme in schemes:
            if scheme.weights.block_structure:
                scheme.weights.block_structure = settings.get("weight_block_size", scheme.weights.block_structure)
    return [(BaseCompressor.get_value_from_registry(format), scheme) for format, scheme in schemes]


def _read_module_tensors(checkpoint: Checkpoint, name: str, values_name: str, scales_name: str) -> dict[str, Tensor]:
    """Returns a weight's tensors, or its first expert's, under the names that the package gives them in a module."""
    tensors = checkpoint.tensors
    other_names = {other for other in tensors.entries if other.startswith(f"{name}_")} - {values_name, scales_name}
    state = {"weight" + other.removeprefix(name): tensors.view(other) for other in other_names}
    values = tensors.view(values_name)
    scales = tensors.view(scales_name)
    if scales.dim() == 3:
        values = values[0]
        scales = scales[0]

    is_own_layout = isinstance(checkpoint.quantization.method, CompressedTensors)
    if is_own_layout:
        state["weight" + values_name.removeprefix(name)] = values
    elif values.is_floating_point():
        state["weight"] = values
    else:
        state["weight_packed"] = values.flatten(1).view(torch.uint8)
    if "weight_scale_2" in state:  # ModelOpt's NVFP4
        state["weight_global_scale"] = state.pop("weight_scale_2").reciprocal().view(1)

    # The package computes in the scales' dtype, except that it takes MXFP4's powers of two as bytes.
    if tensors.entries[scales_name].dtype in ("U8", "F8_E8M0"):
        exponents = scales.view(torch.uint8)
        state["weight_scale"] = exponents.view(torch.float8_e8m0fnu).float() if "weight" in state else exponents
    else:
        state["weight_scale"] = scales.float()
    return state
