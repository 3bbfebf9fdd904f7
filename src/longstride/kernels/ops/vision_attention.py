"""A vision tower's attention over one image, and its plain form in torch."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional


class VisionAttention(ABC):
    """Holds one layer's queries, keys and values at a time, for an image whose every patch attends to all.

    A layer stores all blocks of patches, and then attends with each. Different threads may take different blocks.
    """

    @abstractmethod
    def store(self, block: slice, projected: Tensor, cos_sin: Tensor | None) -> None:
        """Takes a block's [patches, 3 * heads * head_dim], and applies NeoX-style RoPE to its queries and keys.

        `cos_sin` is float32 [patches, 2, head_dim / 2], or None for a tower without RoPE.
        """

    @abstractmethod
    def attend(self, block: slice) -> Tensor:
        """Returns a block's [patches, heads * head_dim]."""


class TorchVisionAttention(VisionAttention):
    def __init__(
        self, num_patches: int, num_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._qkv = torch.empty(3, num_heads, num_patches, head_dim, dtype=dtype, device=device)

    def store(self, block: slice, projected: Tensor, cos_sin: Tensor | None) -> None:
        qkv = self._qkv[:, :, block]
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

    def attend(self, block: slice) -> Tensor:
        q, k, v = self._qkv
        attended = functional.scaled_dot_product_attention(q[None, :, block], k[None], v[None])[0]
        return attended.transpose(0, 1).flatten(1)
