"""Decodes the matrices of GPTQ, AWQ and AutoRound checkpoints with auto-round, which writes all three."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from longstride.bench.check.packages.sample import NUM_ROWS, Sample, one_of_each_kind
from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.quantization.awq import Awq
from longstride.checkpoint.settings import Settings

_WORD_BITS = 32
_INPUTS_PER_PASS = 2048


def decode(checkpoint: Checkpoint) -> Iterator[Sample]:
    tensors = checkpoint.tensors
    settings = checkpoint.quantization.settings
    packing = str(settings.get("packing_format") or settings.get("backend") or "")
    is_awq = isinstance(checkpoint.quantization.method, Awq) or "awq" in packing

    types = {}
    for name, entry in tensors.entries.items():
        if name.endswith(".qzeros"):
            types[name.removesuffix(".qzeros")] = str(entry.shape)

    for module in one_of_each_kind(types):
        qweight, qzeros, scales = (tensors.view(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
        num_groups, out_features = scales.shape
        bits = qzeros.shape[1] * _WORD_BITS // out_features
        in_features = len(qweight) if is_awq else len(qweight) * _WORD_BITS // bits
        group_size = settings.get("group_size", -1)
        if group_size <= 0 or math.ceil(in_features / group_size) != num_groups:  # this module has its own
            group_size = in_features // num_groups

        num_rows = min(NUM_ROWS, in_features)  # the package applies g_idx to no more outputs than that
        num_words = num_rows * bits // _WORD_BITS
        state = {"qzeros": qzeros[:, :num_words], "scales": scales[:, :num_rows].float()}
        if is_awq:
            from auto_round.export.export_to_awq.utils import dequantize_gemm

            matrices = [dequantize_gemm(qweight[:, :num_words], **state, bits=bits, group_size=group_size)]
        else:
            has_order = f"{module}.g_idx" in tensors.entries
            state["g_idx"] = tensors.view(f"{module}.g_idx") if has_order else torch.arange(in_features) // group_size
            state["qweight"] = qweight[:, :num_rows]
            matrices = [_decode_gptq(state, bits, is_v1) for is_v1 in _possible_versions(settings, packing)]

        for matrix in matrices:
            yield Sample(f"{module}.weight", (out_features, in_features), matrix.T)


def _possible_versions(settings: Settings, packing: str) -> list[bool]:
    """Returns whether zero points are stored less one. Symmetric files are published both ways, whatever they say."""
    if settings.get("sym", True):
        return [True, False]
    if packing:
        return ["gptq" in packing and "gptqmodel" not in packing]
    return ["gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format"))]


def _decode_gptq(state: dict[str, Tensor], bits: int, is_v1: bool) -> Tensor:
    """Returns [inputs, outputs]. The package's layer only multiplies, so it is given the rows of an identity matrix."""
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    in_features = len(state["g_idx"])
    layer_class = (qlinear_torch_zp if is_v1 else qlinear_torch).QuantLinear
    layer = layer_class(bits, -1, in_features, state["scales"].shape[1], bias=False, g_idx=True)
    for name, tensor in state.items():
        setattr(layer, name, tensor)

    inputs = torch.arange(in_features)
    return torch.cat([layer((rows[:, None] == inputs).float()) for rows in torch.split(inputs, _INPUTS_PER_PASS)])
