"""The optional op set of a model that takes images."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels


class MultimodalOps(Kernels):
    """A back end whose steps can hold image tokens.

    The `vision_` ops serve a vision tower, between steps. They are never captured, their inputs have no padding, and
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

    def vision_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
        """Computes each row's LayerNorm, or without a bias its RMSNorm, in float32. The result is of `dtype`."""
        if bias is None:
            return functional.rms_norm(x.float(), weight.shape, weight, eps).to(dtype)
        return functional.layer_norm(x.float(), weight.shape, weight, bias, eps).to(dtype)

    def vision_split_qkv(self, projected: Tensor, cos_sin: Tensor | None, qkv: Tensor) -> None:
        """Writes [patches, 3 * heads * head_dim] to `qkv`, and applies RoPE to the queries and keys.

        `qkv` is some patches of a contiguous [3, heads, patches, head_dim]. `cos_sin` is float32
        [patches, 2, head_dim / 2], or None for a tower without RoPE.
        """
        _, num_heads, num_patches, head_dim = qkv.shape
        qkv.copy_(projected.view(num_patches, 3, num_heads, head_dim).permute(1, 2, 0, 3))
        if cos_sin is None:
            return

        cos, sin = cos_sin.unbind(1)
        first, second = qkv[:2].chunk(2, dim=-1)
        rotated_first = torch.addcmul(first * cos, second, sin, value=-1)
        rotated_second = torch.addcmul(second * cos, first, sin)
        first.copy_(rotated_first)
        second.copy_(rotated_second)

    def vision_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Has each query attend to all keys, and returns [queries, heads * head_dim].

        `k` and `v` are contiguous [heads, patches, head_dim], and `q` is some patches of such a tensor.
        """
        attended = functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]
        return attended.transpose(0, 1).flatten(1)
