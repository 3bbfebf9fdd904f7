"""Indexes a GGUF file's tensors as they were before conversion, and describes how the converter reordered them."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longstride.checkpoint.formats.gguf.architectures import Architecture
from longstride.checkpoint.formats.gguf.header import stored_bytes
from longstride.checkpoint.formats.gguf.names import NameMapper, TensorPart
from longstride.checkpoint.formats.gguf.quant_types import QUANT_TYPES
from longstride.checkpoint.sources.base import StoredFile
from longstride.checkpoint.tensors import TensorEntry, TensorIndex
from longstride.errors import LongstrideError

SCALE_SUFFIX = "_scale"  # after the name of an NVFP4 weight

_QK_PROJECTION = re.compile(r"\.[qk]_proj\.")
_ENDS_WITH_VALUE_HEADS = re.compile(r"\.linear_attn\.(in_proj_(qkv|z)|conv1d)\.")
_ONE_ROW_PER_VALUE_HEAD = re.compile(r"\.(in_proj_[ab]\.|A_log|dt_bias)")


class GgufIndex(TensorIndex):
    """Lists each expert and each part of a fused matrix as a tensor of its own.

    In `entries`, a quantized tensor is a matrix of bytes with one row for each of its rows. `weights` has the same
    tensors with their real shapes and GGUF's types.
    """

    def __init__(
        self,
        files: Sequence[StoredFile],
        gguf_entries: list[TensorEntry],
        architecture: Architecture,
        config: dict[str, Any],
        error_prefix: str,
    ) -> None:
        super().__init__(files, error_prefix)
        self.weights: dict[str, TensorEntry] = {}
        self._architecture = architecture
        self._config = config

        mapper = NameMapper(architecture, config)
        gguf_entries, scale_entries = _split_off_nvfp4_scales(gguf_entries)
        for entry in gguf_entries:
            if entry.name.endswith(".ssm_norm.weight"):  # Mamba-2's has a row for each group
                entry = entry._replace(shape=(math.prod(entry.shape),))
            parts = mapper.find_parts(entry.name, entry.shape)
            if entry.name in scale_entries:
                self._add_scales(parts, scale_entries[entry.name])
            match parts:
                case []:
                    pass
                case [TensorPart(name, None)]:
                    self._add(name, entry)
                case _:
                    self._add_parts(parts, entry)

    def error_for(self, name: str, problem: str, advice: str = "") -> LongstrideError:
        """Gives the same advice for every problem, because a GGUF file has no config.json that could be wrong."""
        return super().error_for(name, problem, "download the GGUF file again, or use another")

    def matrix_scale(self, name: str) -> float:
        """Returns what all of a matrix's weights are multiplied by. Only NVFP4 has another scale than 1."""
        scale_name = name + SCALE_SUFFIX
        return float(self.view(scale_name)) if scale_name in self.entries else 1.0

    def row_order(self, name: str) -> Tensor | None:
        """Returns the position in the file of each row, if the converter moved them."""
        num_rows = self.weights[name].shape[0]

        if self._architecture.has_permuted_qk and _QK_PROJECTION.search(name):
            rope_pairs = torch.arange(num_rows).view(-1, self._config["head_dim"] // 2, 2)
            return rope_pairs.mT.flatten()
        if not self._architecture.has_tiled_value_heads:
            return None
        if _ENDS_WITH_VALUE_HEADS.search(name):
            value_order = self._value_head_order(self._config["linear_value_head_dim"])
            num_qk_rows = num_rows - len(value_order)
            return torch.cat([torch.arange(num_qk_rows), num_qk_rows + value_order])
        if _ONE_ROW_PER_VALUE_HEAD.search(name):
            return self._value_head_order(head_dim=1)
        return None

    def column_order(self, name: str) -> Tensor | None:
        """Returns the position in the file of each column, if the converter moved them."""
        if self._architecture.has_tiled_value_heads and ".linear_attn.out_proj." in name:
            return self._value_head_order(self._config["linear_value_head_dim"])
        return None

    def undo_conversion(self, name: str, tensor: Tensor) -> Tensor:
        """Restores the order and the values of a small, unquantized tensor."""
        row_order = self.row_order(name)
        if row_order is not None:
            tensor = tensor[row_order]

        if name == "d2t" and not self.is_preview:  # the file holds the target's ids, and not their offsets
            return tensor - torch.arange(len(tensor))
        if name.endswith(".A_log"):  # the file holds -exp(A_log)
            return tensor.float().neg().log()
        is_offset_norm = self._architecture.is_hybrid and "norm" in name and ".linear_attn." not in name
        if is_offset_norm:  # the file holds 1 + weight
            return tensor.float() - 1
        return tensor

    def _value_head_order(self, head_dim: int) -> Tensor:
        """The file has the first value head of every key head, then the second of every key head, and so on."""
        num_v_heads = self._config["linear_num_value_heads"]
        num_k_heads = self._config["linear_num_key_heads"]
        positions = torch.arange(num_v_heads * head_dim).view(-1, num_k_heads, head_dim)
        return positions.transpose(0, 1).flatten()

    def _add_parts(self, parts: list[TensorPart], entry: TensorEntry) -> None:
        if len(entry.shape) == 3:  # stacked experts
            num_experts, rows_per_expert, num_columns = entry.shape
            entry = entry._replace(shape=(num_experts * rows_per_expert, num_columns))

        num_rows, *row_shape = entry.shape
        part_rows = [part.num_rows or 0 for part in parts]
        if num_rows != sum(part_rows):
            raise self.error_for(entry.name, f"has {num_rows} rows, not {sum(part_rows)}")

        row_bytes = stored_bytes(entry) // num_rows
        offset = entry.offset
        for part, rows in zip(parts, part_rows, strict=True):
            self._add(part.name, entry._replace(offset=offset, shape=(rows, *row_shape)))
            offset += rows * row_bytes

    def _add_scales(self, parts: list[TensorPart], entry: TensorEntry) -> None:
        """The tensor has one scale for all parts, or one for each expert."""
        num_scales = math.prod(entry.shape)
        if entry.dtype != "F32" or num_scales == 0 or len(parts) % num_scales:
            raise self.error_for(entry.name, "is not one float32 scale for each matrix")
        for index, part in enumerate(parts):
            offset = entry.offset + index * num_scales // len(parts) * torch.float32.itemsize
            self._add(part.name + SCALE_SUFFIX, entry._replace(offset=offset, shape=(1,)))

    def _add(self, name: str, entry: TensorEntry) -> None:
        if name in self.weights:
            raise self.error_for(name, f"is also stored as {entry.name}")
        self.weights[name] = entry

        if entry.dtype in QUANT_TYPES:
            num_rows = math.prod(entry.shape[:-1])
            entry = entry._replace(shape=(num_rows, stored_bytes(entry) // num_rows), dtype="U8")
        self.entries[name] = entry


def _split_off_nvfp4_scales(entries: list[TensorEntry]) -> tuple[list[TensorEntry], dict[str, TensorEntry]]:
    """Returns the other tensors, and the scales by the name of their weight. Scales for 4-bit inputs are dropped."""
    modules = {entry.name.removesuffix(".weight") for entry in entries if entry.dtype == "NVFP4"}
    others = []
    scales = {}
    for entry in entries:
        module, _, suffix = entry.name.rpartition(".")
        if module not in modules or suffix not in ("scale", "input_scale"):
            others.append(entry)
        elif suffix == "scale":
            scales[f"{module}.weight"] = entry
    return others, scales
