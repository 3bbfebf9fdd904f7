"""Turns stored tensors into a back end's weights."""

import math

import torch
from torch import Tensor

from longstride.checkpoint.tensors import Shape, Tensors, slices
from longstride.kernels.interface import Kernels
from longstride.kernels.weights import GROUP, Format, Weight


class Loader:
    """What a model asks for its weights. A `dry` one reads nothing: it only lists the tensors and adds up the bytes."""

    def __init__(self, kernels: Kernels, tensors: Tensors, quantization: str | None, dry: bool = False) -> None:
        self.tensors = tensors
        self.wanted: dict[str, Shape] = {}
        self.nbytes = 0
        self._kernels = kernels
        self._plain = Format(str(kernels.dtype).removeprefix("torch."))
        self._format = Format(quantization) if quantization else self._plain
        self._dry = dry

    def small(self, name: str, *shape: int) -> Tensor:
        """A tensor that is never packed or rounded: float32, on the device."""
        self.wanted[name] = shape
        self.nbytes += 4 * math.prod(shape)
        if self._dry:
            return torch.zeros(shape)
        return self.tensors.read(name, shape, 0, shape[0]).to(self._kernels.device, torch.float32, copy=True)

    def matrix(
        self, parts: dict[str, int], inputs: int, *, bias: bool = False, gated: bool = False, head: bool = False
    ) -> Weight:
        """One weight from linear layers that read the same input, given as {module name: outputs}."""
        format = self._format if inputs % GROUP == 0 else self._plain
        if head and format is Format.INT4:
            format = Format.INT6
        outputs = sum(parts.values())
        self.wanted |= {f"{name}.weight": (rows, inputs) for name, rows in parts.items()}
        self.nbytes += format.nbytes(outputs, inputs)
        if self._dry:
            weight = Weight(outputs, inputs, format, gated, torch.empty(0))
        else:
            weight = self._kernels.new_weight(outputs, inputs, format, gated)
            offset = 0
            for name, rows in parts.items():
                self._fill(weight, offset, f"{name}.weight", rows)
                offset += rows
        if bias:
            weight.bias = torch.cat([self.small(f"{name}.bias", rows) for name, rows in parts.items()])
        return weight

    def _fill(self, weight: Weight, offset: int, name: str, rows: int) -> None:
        kernels, shape = self._kernels, (rows, weight.inputs)
        # Larger matrices come in larger slices, which keeps both the overhead and the extra memory at a small share.
        least = 2**20 if kernels.device.type == "cpu" else 2**23  # a GPU spends a small slice on launches
        for start, stop in slices(shape, max(least, rows * weight.inputs // 64)):
            values = self.tensors.read(name, shape, start, stop).to(kernels.device)
            if weight.format.quantized:
                kernels.pack(weight, offset + start, *kernels.quantize(values, weight.format))
            else:
                kernels.pack(weight, offset + start, values.to(weight.format.dtype))
