"""The ops that bring images into a step."""

import torch
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.multimodal import MultimodalOps
from longstride.kernels.reference.common import iterate_rows


class ReferenceMultimodalOps(MultimodalOps):
    def overlay_embeddings(self, embeddings: Tensor, overlay: Tensor, indices: Tensor, num_tokens: Tensor) -> None:
        for token, index in enumerate(indices[: int(num_tokens)].tolist()):
            if index >= 0:
                embeddings[token] = overlay[index]

    def mrope_cos_sin(self, inv_freq: Tensor, axes: Tensor, scale: float, layout: Layout) -> Tensor:
        positions = layout.positions[:, None].repeat(1, len(axes))
        for row, tokens in iterate_rows(layout):
            positions[tokens] += layout.sequences.rope_offsets[row.slot]
        if layout.images:
            positions += layout.images.rope_offsets[:, axes]

        angles = positions.float() * inv_freq
        return torch.stack([angles.cos(), angles.sin()], dim=1) * scale
