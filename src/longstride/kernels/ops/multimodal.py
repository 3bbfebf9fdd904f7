"""The optional op set of a model that takes images."""

from abc import abstractmethod

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels


class MultimodalOps(Kernels):
    """A back end whose steps can hold image tokens."""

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
