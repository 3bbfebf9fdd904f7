"""A checkpoint's weights as transformers' modules hold them: by their names, dequantised, with experts fused."""

import torch
from torch import Tensor

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.tensors import INDEX_DTYPES, Shape, split_rows
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import GROUP, WeightFormat, dequantize

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_ROUTERS = (".gate.weight", ".shared_expert_gate.weight", ".router.weight")
# Where a tensor is not stored under transformers' name, it may be under this one.
_PUBLISHED = {
    _HEAD: _EMBEDDING,
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}


class FloatWeights:
    """With `quantization`, floats are first rounded as the engine rounds them, so that what is left is arithmetic."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, quantization: str | None, head: str) -> None:
        self._checkpoint, self._kernels = checkpoint, kernels
        self._format = WeightFormat(quantization) if quantization else None
        self._heads = (_HEAD, f"{head}.weight")

    def read(self, name: str, like: Tensor) -> Tensor:
        stored, shape = self._stored_name(name), tuple(like.shape)
        if not like.is_floating_point():
            return self._checkpoint.read_tensor(stored, shape, INDEX_DTYPES).to(like.dtype)
        if len(shape) < 2 or ".conv1d." in name or (len(shape) == 2 and not name.endswith(".weight")):
            return self._checkpoint.read_tensor(stored, shape).float()
        if len(shape) == 2 or self._checkpoint.has(stored):
            return self._matrices(stored, shape, self._rounding(name))
        experts, _, fused = name.rpartition(".")
        halves = fused.removesuffix("_proj").split("_")
        names = [f"{experts}.{expert}.{half}_proj.weight" for expert in range(shape[0]) for half in halves]
        whole = torch.empty(shape)
        for part, matrix in zip(names, whole.view(len(names), -1, shape[2]), strict=True):
            matrix.copy_(self._matrices(self._stored_name(part), tuple(matrix.shape), self._format))
        return whole

    def _matrices(self, name: str, shape: Shape, format: WeightFormat | None) -> Tensor:
        floats = self._checkpoint.read_dequantized(name, shape)
        stored = self._checkpoint.open_matrix(name, shape[-2], shape[-1], *shape[:-2])
        if format and not stored.stored_spec and shape[-1] % GROUP == 0:
            rows = floats.view(-1, shape[-1])
            for block in split_rows(*rows.shape):
                rows[block] = dequantize(*self._kernels.quantize(rows[block].to(self._kernels.device), format))
        return floats

    def _stored_name(self, name: str) -> str:
        others = [name.removesuffix(end) + other for end, other in _PUBLISHED.items() if name.endswith(end)]
        return next(filter(self._checkpoint.has, map(self._checkpoint.translate_name, [name, *others])), name)

    def _rounding(self, name: str) -> WeightFormat | None:
        if name.endswith(_ROUTERS):
            return None
        return WeightFormat.INT6 if name in self._heads and self._format is WeightFormat.INT4 else self._format
