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
        self.kernels = kernels
        self.nbytes = 0
        self._wanted: dict[str, Shape] = {}
        self._indices: set[str] = set()
        self._skipped: list[str] = []
        self._quantization = quantization
        self._plain = Format(str(kernels.dtype).removeprefix("torch."))
        self._format = Format(quantization) if quantization else self._plain
        self._dry = dry

    def like(self, tensors: Tensors) -> "Loader":
        """A loader of another checkpoint into the same formats."""
        return Loader(self.kernels, tensors, self._quantization, self._dry)

    def skip(self, *parts: str) -> None:
        """Lets tensors with one of these in their name go unused."""
        self._skipped += parts

    def check(self) -> None:
        self.tensors.check(self._wanted, self._indices, tuple(self._skipped))

    def indices(self, name: str, count: int) -> Tensor:
        """A vector of integers, on the host."""
        self._wanted[name] = (count,)
        self._indices.add(name)
        return torch.zeros(count).long() if self._dry else self.tensors.read(name, (count,), 0, count).cpu().long()

    def small(self, name: str, *shape: int) -> Tensor:
        """A tensor that is never packed or rounded: float32, on the device."""
        self._wanted[name] = shape
        self.nbytes += 4 * math.prod(shape)
        if self._dry:
            return torch.zeros(shape)
        return self.tensors.read(name, shape, 0, shape[0]).to(self.kernels.device, torch.float32, copy=True)

    def matrix(
        self,
        parts: dict[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        head: bool = False,
        suffix: str = ".weight",
    ) -> Weight:
        """One weight from linear layers that read the same input, given as {module name: outputs}."""
        format = self._format if inputs % GROUP == 0 else self._plain
        if head and format is Format.INT4:
            format = Format.INT6
        outputs = sum(parts.values())
        self._wanted |= {name + suffix: (rows, inputs) for name, rows in parts.items()}
        self.nbytes += format.nbytes(outputs, inputs)
        if self._dry:
            weight = Weight(outputs, inputs, format, gated, torch.empty(0))
        else:
            weight = self.kernels.new_weight(outputs, inputs, format, gated)
            offset = 0
            for name, rows in parts.items():
                self._fill(weight, offset, name + suffix, rows)
                offset += rows
        if bias:
            weight.bias = torch.cat([self.small(f"{name}.bias", rows) for name, rows in parts.items()])
        return weight

    def _fill(self, weight: Weight, offset: int, name: str, rows: int) -> None:
        kernels, shape = self.kernels, (rows, weight.inputs)
        # Larger matrices come in larger slices, which keeps both the overhead and the extra memory at a small share.
        least = 2**20 if kernels.device.type == "cpu" else 2**23  # a GPU spends a small slice on launches
        for start, stop in slices(shape, max(least, rows * weight.inputs // 64)):
            values = self.tensors.read(name, shape, start, stop).to(kernels.device)
            if weight.format.quantized:
                kernels.pack(weight, offset + start, *kernels.quantize(values, weight.format))
            else:
                kernels.pack(weight, offset + start, values.to(weight.format.dtype))
