"""The embedding overlay and M-RoPE on the CPU (csrc/kernels/step/multimodal.cpp), and a vision tower's ops."""

import threading
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.vision_attention import PagedVisionAttention
from longstride.kernels.layout import NUM_ROPE_AXES, Layout
from longstride.kernels.ops.multimodal import VISION_ACTIVATIONS, MultimodalOps, VisionGemm
from longstride.kernels.ops.vision_attention import VisionAttention
from longstride.kernels.weights import Activation, WeightFormat

_FUSED_ACTIVATIONS = {"gelu_pytorch_tanh": Activation.GELU_TANH, "silu": Activation.SILU}


class CpuMultimodalOps(CpuBase, MultimodalOps):
    def overlay_embeddings(self, embeddings: Tensor, overlay: Tensor, indices: Tensor, num_tokens: Tensor) -> None:
        max_tokens, width = embeddings.shape
        with self._record() as rec:
            rec.program.overlay_embeddings(
                overlay=rec.tensor(overlay, len(overlay), width),
                num_overlay_rows=len(overlay),
                indices=rec.address(indices, torch.int32, max_tokens),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                embeddings=rec.tensor(embeddings, max_tokens, width),
            )

    def mrope_cos_sin(self, inv_freq: Tensor, axes: Tensor, scale: float, layout: Layout) -> Tensor:
        num_freqs = len(inv_freq)
        sequences = layout.sequences
        token_offsets = layout.images.rope_offsets if layout.images else None
        with self._record() as rec:
            out = rec.new_output(layout.max_tokens, 2, num_freqs)
            rec.program.mrope_cos_sin(
                inv_freq=rec.address(inv_freq, torch.float32, num_freqs),
                axes=rec.address(axes, torch.int32, num_freqs),
                scale=scale,
                slot_offsets=rec.address(sequences.rope_offsets, torch.int32, sequences.num_slots),
                token_offsets=rec.optional_address(token_offsets, torch.int32, layout.max_tokens, NUM_ROPE_AXES),
                layout=rec.layout(layout),
                out=rec.output(out),
            )
        return out

    def new_vision_gemm(self, weight: Tensor, bias: Tensor | None) -> VisionGemm:
        out_features, in_features = weight.shape
        packed = self.new_weight(out_features, in_features, WeightFormat(str(self.dtype).removeprefix("torch.")))
        self.pack(packed, 0, weight)
        packed.bias = bias
        fused = {name: replace(packed, activation=activation) for name, activation in _FUSED_ACTIVATIONS.items()}

        def gemm(x: Tensor, activation: str | None) -> Tensor:
            num_rows = torch.tensor([len(x)], dtype=torch.int32)
            linear = self._own_kernels().linear
            if activation in fused:
                return linear(x.float().contiguous(), fused[activation], num_rows)
            out = linear(x.float().contiguous(), packed, num_rows)
            return VISION_ACTIVATIONS[activation](out) if activation else out

        return gemm

    def new_vision_attention(
        self, num_patches: int, num_heads: int, head_dim: int, dtype: torch.dtype
    ) -> VisionAttention:
        return PagedVisionAttention(num_patches, num_heads, head_dim, self._own_kernels)

    def _own_kernels(self) -> Self:
        """Returns kernels that run on the calling thread alone, since each of a tower's threads has its own task."""
        local = self._thread_local
        if not hasattr(local, "kernels"):
            local.kernels = type(self)(self.dtype, 1, self.isa)
        kernels: Self = local.kernels
        return kernels

    @cached_property
    def _thread_local(self) -> threading.local:
        return threading.local()
