"""Reads a checkpoint's weights as transformers holds them: by its names, dequantized, and with the experts fused."""

from typing import Self

import torch
from torch import Tensor

from longstride.bench.check.ngram_table import StoredTable
from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.tensors import INDEX_DTYPES, Shape, split_rows
from longstride.checkpoint.weights.rounding import Rounder, formats_for, rounding_spec
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import GROUP_SIZE, WeightFormat, dequantize
from longstride.models.decoder import Decoder

_LM_HEAD = "lm_head.weight"
_ROUTER_SUFFIXES = (
    ".gate.weight",
    ".shared_expert_gate.weight",
    ".router.weight",
    ".router.proj.weight",
    ".block_inject_weight.weight",
)

# If a tensor is not stored under transformers' name, its name may have another suffix.
_PUBLISHED_SUFFIXES = {
    _LM_HEAD: "model.embed_tokens.weight",
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}
# A GGUF file holds each of these as two modules.
_SPLIT_MODULES = {
    "shared_mlp.input_linear.weight": ("gate_proj", "up_proj"),
    "linear_attn.in_proj_qkvz.weight": ("in_proj_qkv", "in_proj_z"),
    "indexer.index_qk_proj.weight": ("q_proj", "k_proj"),
}


class FloatWeights:
    """Gives a checkpoint's tensors in float32.

    With `quantization`, matrices are first rounded as the engine rounds them, so that only the arithmetic differs.
    """

    def __init__(
        self, checkpoint: Checkpoint, config: ModelConfig, kernels: Kernels, quantization: str | None, head_name: str
    ) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._kernels = kernels
        self._format, self._head_format = formats_for(quantization)
        self._head_names = (_LM_HEAD, f"{head_name}.weight")

    @classmethod
    def of(cls, model: Decoder) -> Self:
        """Returns the weights that a model was loaded from. They do not keep the model alive."""
        loader = model.builder.loader
        return cls(loader.checkpoint, model.builder.config, loader.kernels, loader.quantization, model.lm_head_name)

    def read(self, name: str, like: Tensor) -> Tensor:
        """Returns the tensor that transformers calls `name`, with the shape of `like`."""
        stored_name = self._stored_name(name)
        shape = tuple(like.shape)
        if not like.is_floating_point():
            return self._read_integers(stored_name, shape).to(like.dtype)

        if self._checkpoint.is_marked_transposed(name):
            return self._read_transposed_experts(name, shape)
        if name.endswith(".gate_up_proj_bias") and not self._checkpoint.has(name):
            return self._interleave_biases(name, shape)
        if not self._checkpoint.has(stored_name) and name.endswith(tuple(_SPLIT_MODULES)):
            return self._join_split_rows(name, shape)
        if not _is_gemm_weight(name, shape):
            return self._checkpoint.read_tensor(stored_name, shape).float()

        is_stored_whole = len(shape) == 2 or self._checkpoint.has(stored_name)
        if is_stored_whole:
            return self._read_matrices(stored_name, shape, self._format_of(name))
        return self._fuse_experts(name, shape)

    def open_table(self, name: str) -> StoredTable:
        return StoredTable(self._checkpoint, name)

    def _read_integers(self, name: str, shape: Shape) -> Tensor:
        """A GGUF file has the constants of Qwen4's n-gram hash among its settings."""
        setting = self._config.values.get(name.rpartition(".")[2])
        if setting and not self._checkpoint.has(name):
            return torch.tensor(setting)
        return self._checkpoint.read_tensor(name, shape, INDEX_DTYPES)

    def _read_transposed_experts(self, name: str, shape: Shape) -> Tensor:
        """Reads gpt-oss's experts, which transformers holds transposed, with gate and up interleaved."""
        num_experts, in_features, out_features = shape
        shape = (num_experts, out_features, in_features)
        if self._checkpoint.has(name):
            return self._read_matrices(name, shape, self._format).mT

        matrices = self._fuse_experts(name, shape)
        if name.endswith(".gate_up_proj"):
            matrices = torch.stack(matrices.chunk(2, dim=1), dim=2).view(shape)
        return matrices.mT

    def _interleave_biases(self, name: str, shape: Shape) -> Tensor:
        """Builds gpt-oss's `gate_up_proj_bias` from the two halves that a GGUF file has."""
        num_experts, width = shape
        names = [name.replace("gate_up", projection) for projection in ("gate", "up")]
        halves = [self._checkpoint.read_tensor(half, (num_experts, width // 2)) for half in names]
        return torch.stack(halves, dim=2).view(shape).float()

    def _join_split_rows(self, name: str, shape: Shape) -> Tensor:
        """Builds one of _SPLIT_MODULES. Qwen3-Next's has the q, k, v and z of one key head after another."""
        prefix, module, _ = name.rsplit(".", 2)
        [parts] = [parts for suffix, parts in _SPLIT_MODULES.items() if name.endswith(suffix)]
        num_rows, in_features = shape
        num_last_rows = num_rows // 2
        if module == "index_qk_proj":
            num_last_rows = self._config.get_size("indexer_head_dim")
        if module == "in_proj_qkvz":
            num_last_rows -= self._config.get_size("linear_num_key_heads") * self._config.get_size(
                "linear_key_head_dim"
            )

        first = self._read_matrices(
            f"{prefix}.{parts[0]}.weight", (num_rows - num_last_rows, in_features), self._format
        )
        last = self._read_matrices(f"{prefix}.{parts[1]}.weight", (num_last_rows, in_features), self._format)
        if module != "in_proj_qkvz":
            return torch.cat([first, last])

        num_heads = self._config.get_size("linear_num_key_heads")
        pieces = [*first[:-num_last_rows].chunk(2), first[-num_last_rows:], last]
        return torch.cat([piece.view(num_heads, -1, in_features) for piece in pieces], dim=1).view(shape)

    def _fuse_experts(self, name: str, shape: Shape) -> Tensor:
        """Builds `gate_up_proj` or `down_proj` from a checkpoint that stores each expert's projections apart."""
        num_experts, _, in_features = shape
        prefix, _, fused_name = name.rpartition(".")
        projections = fused_name.removesuffix("_proj").split("_")

        fused = torch.empty(shape)
        matrices = fused.view(num_experts, len(projections), -1, in_features)
        for expert in range(num_experts):
            for projection, matrix in zip(projections, matrices[expert], strict=True):
                stored_name = self._stored_name(f"{prefix}.{expert}.{projection}_proj.weight")
                matrix.copy_(self._read_matrices(stored_name, tuple(matrix.shape), self._format))
        return fused

    def _read_matrices(self, stored_name: str, shape: Shape, format: WeightFormat | None) -> Tensor:
        """Reads a matrix, or one for each expert, and rounds it to `format` if the engine would."""
        *expert_dims, out_features, in_features = shape
        weights = self._checkpoint.read_dequantized(stored_name, shape)
        reader = self._checkpoint.open_matrix(stored_name, out_features, in_features, *expert_dims)
        is_stored_quantized = bool(reader.stored_spec)
        if format is None or is_stored_quantized or in_features % GROUP_SIZE:
            return weights

        rounder = Rounder(self._kernels, reader, rounding_spec(format, in_features), self._checkpoint.tensors)
        for index, matrix in enumerate(weights.view(-1, out_features, in_features)):
            for rows in split_rows(out_features, in_features):
                values, scales, _ = rounder.round(
                    matrix[rows].to(self._kernels.device), index * out_features + rows.start
                )
                assert scales is not None
                matrix[rows] = dequantize(values, scales)
        return weights

    def _stored_name(self, name: str) -> str:
        candidates = [name, name.replace("model.", "backbone.", 1)]  # the second is Nemotron's
        for suffix, published_suffix in _PUBLISHED_SUFFIXES.items():
            if name.endswith(suffix):
                candidates.append(name.removesuffix(suffix) + published_suffix)

        for candidate in candidates:
            stored_name = self._checkpoint.translate_name(candidate)
            if self._checkpoint.has(stored_name):
                return stored_name
        return name

    def _format_of(self, name: str) -> WeightFormat | None:
        """Returns the format to which the engine quantizes a weight."""
        if name.endswith(_ROUTER_SUFFIXES):
            return None
        return self._head_format if name in self._head_names else self._format


def _is_gemm_weight(name: str, shape: Shape) -> bool:
    """Tells the weights that may be quantized from norms, biases, convolutions and small tables."""
    if len(shape) < 2 or ".conv1d." in name:
        return False
    return len(shape) > 2 or name.endswith(".weight")
