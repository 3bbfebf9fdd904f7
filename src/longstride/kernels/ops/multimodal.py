"""The optional op set of a model that takes images."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.vision_attention import TorchVisionAttention, VisionAttention

# A vision tower's activation functions, by their names in config.json.
VISION_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}

# Takes rows of any float type, and the name of an activation function or None. Its result has the activations' type.
VisionGemm = Callable[[Tensor, str | None], Tensor]


class MultimodalOps(Kernels):
    """A back end whose steps can hold image tokens.

    The last three ops serve a vision tower, between steps. They are never captured, their inputs have no padding, and
    torch runs them unless a back end has kernels of its own.
    """

    @abstractmethod
    def overlay_embeddings(self, embeddings: Tensor, overlay: Tensor, indices: Tensor, num_tokens: Tensor) -> None:
        """Replaces a token's embedding with the row of `overlay` at its int32 index, unless that index is negative.

        Both matrices are float32.
        """

    @abstractmethod
    def mrope_cos_sin(self, inv_freq: Tensor, axes: Tensor, scale: float, layout: Layout) -> Tensor:
        """Computes `rope_cos_sin` for M-RoPE, where a token has a position on each of three axes.

        The int32 `axes` gives each frequency's axis. A token's position on it is the sum of its `layout.positions`, its
        slot's `sequences.rope_offsets` and, if the layout has images, its `images.rope_offsets` for that axis. Where
        the offsets are zeros, the result has the bits of `rope_cos_sin`.
        """

    def vision_norm(
        self, x: Tensor, addend: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype
    ) -> Tensor:
        """Computes each row's LayerNorm, or without a bias its RMSNorm, in float32. The result is of `dtype`.

        An `addend` is first added to `x` in place, which must then be float32 and contiguous.
        """
        if addend is not None:
            x += addend
        if bias is None:
            return functional.rms_norm(x.float(), weight.shape, weight, eps).to(dtype)
        return functional.layer_norm(x.float(), weight.shape, weight, bias, eps).to(dtype)

    def new_vision_gemm(self, weight: Tensor, bias: Tensor | None) -> VisionGemm:
        """Prepares a linear layer, from a matrix of the type `dtype` and a float32 bias."""
        dtype = self.activation_dtype
        weight = weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)

        def gemm(x: Tensor, activation: str | None) -> Tensor:
            out = functional.linear(x.to(dtype), weight, bias)
            return VISION_ACTIVATIONS[activation](out) if activation else out

        return gemm

    def new_vision_attention(
        self, num_patches: int, num_heads: int, head_dim: int, dtype: torch.dtype
    ) -> VisionAttention:
        """Allocates the attention of one image, for a tower whose GEMMs are in `dtype`."""
        return TorchVisionAttention(num_patches, num_heads, head_dim, dtype, self.device)
