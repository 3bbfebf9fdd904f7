"""The linear layers and norms of a vision tower, and the loader that reads them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.tensors import DAMAGE_ADVICE, Shape
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.multimodal import MultimodalOps, VisionGemm


class Linear(NamedTuple):
    """A linear layer whose result has the type `dtype`. In a dry run it has only its shape."""

    out_features: int
    in_features: int
    dtype: torch.dtype
    gemm: VisionGemm | None

    def __call__(self, x: Tensor, activation: str | None = None) -> Tensor:
        assert self.gemm
        return self.gemm(x, activation)


class Norm(NamedTuple):
    """A LayerNorm, or without a bias an RMSNorm. It computes in float32, and rounds its result to `dtype`."""

    ops: MultimodalOps
    weight: Tensor
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor, dtype: torch.dtype = torch.float32, addend: Tensor | None = None) -> Tensor:
        """An `addend` is first added to `x`, in place."""
        return self.ops.vision_norm(x, addend, self.weight, self.bias, self.eps, dtype)


class TowerLoader:
    """Loads a tower's weights whole, and dequantizes those that are stored quantized.

    A dry run only checks the tensors and adds up their bytes.
    """

    def __init__(self, kernels: Kernels, checkpoint: Checkpoint, *, is_dry_run: bool) -> None:
        self.ops = kernels.require(MultimodalOps)
        self.checkpoint = checkpoint.fresh_copy()
        self.device = torch.device("meta") if is_dry_run else kernels.device
        self.gemm_dtype = kernels.activation_dtype
        self.nbytes = 0
        self._weight_dtype = kernels.dtype
        self._is_dry_run = is_dry_run

    def linear(self, module: str, out_features: int, *in_shape: int, bias: bool = True) -> Linear:
        """Loads a linear layer, or a convolution whose stride is its kernel's size as one over flattened patches."""
        weight = self.tensor(f"{module}.weight", (out_features, *in_shape), self._weight_dtype)
        bias_tensor = self.tensor(f"{module}.bias", (out_features,)) if bias else None
        return self._new_linear(weight.flatten(1), bias_tensor)

    def merged_linear(self, modules: list[str], out_features: int, in_features: int) -> Linear:
        """Loads linear layers with biases as one, whose outputs are theirs side by side."""
        shape = (out_features, in_features)
        weights = [self.tensor(f"{module}.weight", shape, self._weight_dtype) for module in modules]
        biases = [self.tensor(f"{module}.bias", (out_features,)) for module in modules]
        return self._new_linear(torch.cat(weights), torch.cat(biases))

    def _new_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        out_features, in_features = weight.shape
        gemm = None if self._is_dry_run else self.ops.new_vision_gemm(weight, bias)
        return Linear(out_features, in_features, self.gemm_dtype, gemm)

    def layer_norm(self, module: str, size: int, eps: float) -> Norm:
        return Norm(self.ops, self.tensor(f"{module}.weight", (size,)), self.tensor(f"{module}.bias", (size,)), eps)

    def rms_norm(self, module: str, size: int, eps: float) -> Norm:
        return Norm(self.ops, self.tensor(f"{module}.weight", (size,)), None, eps)

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        self.nbytes += math.prod(shape) * dtype.itemsize
        checkpoint = self.checkpoint
        is_quantized = len(shape) == 2 and checkpoint.is_quantized(name)
        if self._is_dry_run:
            if is_quantized:
                checkpoint.open_matrix(name, shape[0], shape[1])
            elif not checkpoint.is_dummy:
                checkpoint.read_tensor(name, shape)  # it maps the tensor, and touches none of it
            return torch.empty(shape, dtype=dtype, device=self.device)

        stored = checkpoint.read_dequantized(name, shape) if is_quantized else checkpoint.read_tensor(name, shape)
        tensor = stored.to(self.device, dtype, copy=True)
        if not tensor.isfinite().all():
            raise checkpoint.tensors.error_for(name, f"holds NaN or infinity as {dtype}", DAMAGE_ADVICE)
        return tensor
