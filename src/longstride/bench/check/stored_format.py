"""Checks our decoding of quantized weights against the format's own package: gguf or compressed-tensors.

The comparison with transformers cannot find such a fault, because it is given the weights that we have decoded.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longstride.bench.check.result import Finding
from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from longstride.checkpoint.quantization.compressed_tensors import CompressedTensors
from longstride.checkpoint.quantization.modelopt import ModelOpt
from longstride.checkpoint.tensors import Shape
from longstride.checkpoint.weights.pack_spec import PackSpec
from longstride.kernels.weights import WeightFormat
from longstride.parallel.state import ShardRange

_NAME = "stored format"
_NUM_ROWS = 256  # that are compared of each matrix
_MAX_STORED_NUMEL = 2**27  # compressed-tensors decodes a whole matrix, so larger ones are left out
_TOLERANCE_IN_EPS = 4  # of the dtype that the package gives, for multiplications in another order
# ModelOpt's weights have the bits of these formats and presets of compressed-tensors.
_MODELOPT_PRESETS = (("nvfp4-pack-quantized", "NVFP4"), ("float-quantized", "FP8"), ("float-quantized", "FP8_DYNAMIC"))


class _Sample(NamedTuple):
    """A matrix, and its first rows as the package decodes them."""

    name: str
    shape: Shape
    rows: Tensor


def check_stored_format(checkpoint: Checkpoint) -> Finding:
    """Compares one matrix of each kind and type."""
    if checkpoint.is_dummy or not checkpoint.stored_formats():
        return Finding(_NAME, "skipped", "no weight is stored quantized")
    if isinstance(checkpoint, GgufCheckpoint):
        return _compare(checkpoint, _decode_with_gguf(checkpoint), "gguf")

    if not isinstance(checkpoint.quantization.method, CompressedTensors | ModelOpt):
        return Finding(_NAME, "skipped", "only GGUF, compressed-tensors and ModelOpt files are compared")
    if find_spec("compressed_tensors") is None:
        return Finding(_NAME, "skipped", "run `pip install compressed-tensors` to compare")
    try:
        samples = list(_decode_with_compressed_tensors(checkpoint))
    except Exception as error:  # the package may raise anything, and that says nothing about the engine
        return Finding(_NAME, "warning", f"compressed-tensors could not read its config ({type(error).__name__})")
    return _compare(checkpoint, samples, "compressed-tensors")


def _compare(checkpoint: Checkpoint, samples: Iterable[_Sample], package: str) -> Finding:
    """A matrix may have a sample for each scheme that the package can apply to it, of which one must agree."""
    agrees: dict[str, bool] = {}
    for sample in samples:
        agrees[sample.name] = agrees.get(sample.name) or _agrees(checkpoint, sample)
    if not agrees:
        return Finding(_NAME, "warning", f"{package} decodes none of its matrices")

    wrong_names = [name for name, is_right in agrees.items() if not is_right]
    if wrong_names:
        detail = f"{len(wrong_names)} of {len(agrees)} matrices are not decoded as by {package}: {wrong_names[0]}"
        return Finding(_NAME, "FAILED", detail)
    return Finding(_NAME, "ok", f"{len(agrees)} matrices are decoded as by {package}")


def _agrees(checkpoint: Checkpoint, sample: _Sample) -> bool:
    out_features, in_features = sample.shape
    first_rows = ShardRange(out_features, (range(len(sample.rows)),))
    reader = checkpoint.open_matrix(sample.name, first_rows, in_features)
    blocks = reader.read_blocks(PackSpec(WeightFormat.FLOAT32), torch.device("cpu"))
    ours = torch.cat([block.values for block in blocks])

    expected = sample.rows.float()
    tolerance = _TOLERANCE_IN_EPS * torch.finfo(sample.rows.dtype).eps * expected.abs().amax(1, keepdim=True)
    return bool(((ours - expected).abs() <= tolerance).all())


def _one_of_each_kind(types: dict[str, str]) -> list[str]:
    """Takes the type of each weight by name. Weights of one kind differ only in their layer or expert."""
    names: dict[tuple[str, str], str] = {}
    for name, stored_type in types.items():
        names.setdefault((re.sub(r"\.\d+\.", ".", name), stored_type), name)
    return list(names.values())


def _decode_with_gguf(checkpoint: GgufCheckpoint) -> Iterator[_Sample]:
    import gguf

    tensors = checkpoint.tensors
    types = {name: entry.dtype for name, entry in tensors.weights.items() if checkpoint.is_quantized(name)}
    for name in _one_of_each_kind(types):
        stored = tensors.view(name)
        row_order = tensors.row_order(name)
        stored_rows = stored[:_NUM_ROWS] if row_order is None else stored[row_order[:_NUM_ROWS]]
        rows = torch.from_numpy(gguf.dequantize(stored_rows.numpy(), gguf.GGMLQuantizationType[types[name]]))

        column_order = tensors.column_order(name)
        if column_order is not None:
            rows = rows[:, column_order]
        yield _Sample(name, (len(stored), rows.shape[1]), rows)


def _decode_with_compressed_tensors(checkpoint: Checkpoint) -> Iterator[_Sample]:
    entries = checkpoint.tensors.entries
    types = {}
    for name, scales in entries.items():
        weight_name = name.removesuffix("_scale")
        values = entries.get(f"{weight_name}_packed") or entries.get(weight_name)
        if not name.endswith(".weight_scale") or values is None:
            continue
        if len(values.shape) == 2 and math.prod(values.shape) <= _MAX_STORED_NUMEL:
            types[weight_name] = f"{values.dtype} {values.shape} {scales.shape}"

    decoders = _list_decoders(checkpoint)
    for name in _one_of_each_kind(types):
        state = _read_module_tensors(checkpoint, name)
        for compressor, scheme in decoders:
            with suppress(Exception):  # most often, the weight belongs to another config group
                matrix = compressor.decompress(state, scheme)["weight"]
                checkpoint.open_matrix(name, *matrix.shape)
                yield _Sample(name, tuple(matrix.shape), matrix[:_NUM_ROWS].clone())


def _list_decoders(checkpoint: Checkpoint) -> list[tuple[Any, Any]]:
    """Returns the package's compressor and scheme for each config group."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    if isinstance(checkpoint.quantization.method, ModelOpt):
        schemes = [(format, preset_name_to_scheme(preset, ["Linear"])) for format, preset in _MODELOPT_PRESETS]
    else:
        settings = checkpoint.quantization.settings
        groups = [group for group in settings.get_dict("config_groups").values() if group.get("weights")]
        schemes = [(group.get("format") or settings.get("format"), QuantizationScheme(**group)) for group in groups]
    return [(BaseCompressor.get_value_from_registry(format), scheme) for format, scheme in schemes]


def _read_module_tensors(checkpoint: Checkpoint, weight_name: str) -> dict[str, Tensor]:
    """Returns a weight's tensors under the names that compressed-tensors gives them in a module."""
    tensors = checkpoint.tensors
    module = weight_name.removesuffix("weight")
    state = {name.removeprefix(module): tensors.view(name) for name in tensors.entries if name.startswith(weight_name)}

    if "weight_scale_2" in state:  # ModelOpt's NVFP4
        state["weight_packed"] = state.pop("weight")
        state["weight_global_scale"] = state.pop("weight_scale_2").reciprocal().view(1)
    scales = state["weight_scale"]
    if scales.is_floating_point():  # the package computes in the scales' dtype
        state["weight_scale"] = scales.float()
    return state
