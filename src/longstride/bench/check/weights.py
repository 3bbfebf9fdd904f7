"""A checkpoint's weights as transformers' modules hold them: by their names, dequantised, with experts fused."""

import torch
from torch import Tensor

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.kinds import Kind
from longstride.checkpoint.tensors import Shape
from longstride.kernels.interface import Kernels
from longstride.kernels.weights import GROUP, Format, dequantize

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_ROUTERS = (".gate.weight", ".shared_expert_gate.weight", ".router.weight")
# Where a tensor is not stored under transformers' name, it may be under this one.
_PUBLISHED = {
    _HEAD: _EMBEDDING,
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}
_BLOCK_ELEMENTS = 2**22


class FloatWeights:
    """With `quantization`, floats are first rounded as the engine rounds them, so that what is left is arithmetic."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, quantization: str | None, head: str) -> None:
        self._checkpoint, self._kernels = checkpoint, kernels
        self._format = Format(quantization) if quantization else None
        self._heads = (_HEAD, f"{head}.weight")

    def read(self, name: str, shape: Shape) -> Tensor:
        stored = self._stored_name(name)
        if len(shape) < 2 or ".conv1d." in name:
            return self._checkpoint.tensor(stored, shape).float()
        outputs, inputs = shape[-2:]
        if len(shape) == 2 or self._checkpoint.has(stored):
            parts = self._checkpoint.matrices([stored], outputs, inputs, shape[0] if len(shape) == 3 else 0)
        else:
            experts, _, fused = name.rpartition(".")
            halves = fused.removesuffix("_proj").split("_")
            names = [f"{experts}.{expert}.{half}_proj.weight" for expert in range(shape[0]) for half in halves]
            parts = self._checkpoint.matrices(names, outputs // len(halves), inputs)
        whole, start = torch.empty(shape), 0
        for part in parts:
            format = None if part.kind or inputs % GROUP else self._rounding(name)
            for values, *_ in part.blocks(self._kernels, Kind(Format.FLOAT32), _BLOCK_ELEMENTS):
                rows = dequantize(*self._kernels.quantize(values, format)) if format else values
                whole.view(-1, inputs)[start : start + len(rows)] = rows
                start += len(rows)
        return whole

    def _stored_name(self, name: str) -> str:
        others = [name.removesuffix(end) + other for end, other in _PUBLISHED.items() if name.endswith(end)]
        return next(filter(self._checkpoint.has, [name, *others]), name)

    def _rounding(self, name: str) -> Format | None:
        if name.endswith(_ROUTERS):
            return None
        return Format.INT6 if name in self._heads and self._format is Format.INT4 else self._format
