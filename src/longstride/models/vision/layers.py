"""The layers that vision towers share: a pre-norm transformer layer, its MLPs, and the ways to tell positions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longstride.checkpoint.settings import Settings
from longstride.kernels.ops.multimodal import VISION_ACTIVATIONS
from longstride.models.vision.weights import Linear, Norm, TowerLoader


class MLP(NamedTuple):
    """A feed-forward network, which is gated if it has a `gate`."""

    up: Linear
    down: Linear
    activation: str
    gate: Linear | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.up(x, self.activation))
        return self.down(self.gate(x, self.activation) * self.up(x))

    @property
    def num_weights(self) -> int:
        return (2 if self.gate is None else 3) * self.up.out_features * self.up.in_features


class VisionLayer(NamedTuple):
    """A transformer layer in which every patch attends to all patches of its image."""

    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    mlp: MLP

    def project(self, residual: Tensor, addend: Tensor) -> Tensor:
        """Adds the previous output to some patches, and returns their queries, keys and values, side by side."""
        return self.qkv(self.attention_norm(residual, self.qkv.dtype, addend))

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        """Adds the attention's output to some patches. Returns the MLP's, which the next norm adds in its own pass."""
        return self.mlp(self.mlp_norm(residual, self.mlp.up.dtype, self.out(attended)))


class AxialRope:
    """RoPE in two dimensions: half of the rotated pairs follow a patch's row, and half its column."""

    def __init__(self, config: Settings, head_dim: int, device: torch.device) -> None:
        if head_dim % 4:
            raise config.error_for("hidden_size", "a multiple of 4 in each head")
        parameters = config.get_section("rope_parameters")
        parameters.expect("rope_type", "axial", "default")

        axis_dim = head_dim // 2
        exponents = torch.arange(0, axis_dim, 2, dtype=torch.float32) / axis_dim
        self._inv_freq = (1.0 / parameters.get_float("rope_theta", 1e4) ** exponents).to(device)
        self._table = self._tabulate(0)  # cosines and sines, for the longest side of any image so far

    def cos_sin(self, num_rows: int, num_columns: int) -> Tensor:
        """Returns float32 [rows, columns, 2, head_dim / 2] for an image with that many patches."""
        longest_side = max(num_rows, num_columns)
        if len(self._table) < longest_side:
            self._table = self._tabulate(longest_side)

        by_row = self._table[:num_rows, None].expand(-1, num_columns, -1, -1)
        by_column = self._table[None, :num_columns].expand(num_rows, -1, -1, -1)
        return torch.cat([by_row, by_column], dim=-1)

    def _tabulate(self, num_positions: int) -> Tensor:
        angles = torch.arange(num_positions, device=self._inv_freq.device)[:, None] * self._inv_freq
        return torch.stack([angles.cos(), angles.sin()], dim=1)


class PositionGrid:
    """A square of learned position embeddings, which is stretched over an image of any shape."""

    def __init__(
        self, loader: TowerLoader, module: str, num_positions: int, hidden_size: int, *, mode: str, align_corners: bool
    ) -> None:
        side = math.isqrt(num_positions)
        table = loader.tensor(f"{module}.weight", (side * side, hidden_size))
        self._table = table.view(1, side, side, hidden_size).permute(0, 3, 1, 2)
        self._mode = mode
        self._align_corners = align_corners

    def __call__(self, num_rows: int, num_columns: int) -> Tensor:
        """Returns float32 [rows, columns, hidden_size] for an image with that many patches."""
        size = (num_rows, num_columns)
        stretched: Tensor = functional.interpolate(
            self._table, size, mode=self._mode, align_corners=self._align_corners
        )
        return stretched[0].permute(1, 2, 0)


def read_activation(config: Settings, default: str) -> str:
    config.expect("hidden_act", *VISION_ACTIVATIONS)
    return str(config.get("hidden_act", default))
