"""The embedding overlay and M-RoPE on the CPU (csrc/kernels/step/multimodal.cpp), and a vision tower's ops."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.checks import require
from longstride.kernels.cpu.recording import FLOAT_FORMATS, NO_NORM, Recording
from longstride.kernels.cpu.weights import convert_weight
from longstride.kernels.layout import NUM_ROPE_AXES, Layout
from longstride.kernels.ops.multimodal import VISION_ACTIVATIONS, MultimodalOps, VisionGemm
from longstride.kernels.ops.vision_attention import TorchVisionAttention, VisionAttention
from longstride.kernels.weights import Activation, Weight, WeightFormat

_FUSED_ACTIVATIONS = {"gelu_pytorch_tanh": Activation.GELU_TANH, "silu": Activation.SILU}


class _CpuVisionGemm:
    """A tower's linear layer. A task has few rows and calls it uncaptured, so the weight is converted only once."""

    def __init__(self, weight: Weight, own_kernels: Callable[[], CpuBase], isa: _native.Isa) -> None:
        self._weight = weight
        self._own_kernels = own_kernels
        rec = Recording(isa)
        self._plain = convert_weight(rec, weight)
        self._fused = {
            name: convert_weight(rec, replace(weight, activation=activation))
            for name, activation in _FUSED_ACTIVATIONS.items()
        }

    def __call__(self, x: Tensor, activation: str | None) -> Tensor:
        if activation is None:
            return self._multiply(x, self._plain)
        if activation in self._fused:
            return self._multiply(x, self._fused[activation])
        return VISION_ACTIVATIONS[activation](self._multiply(x, self._plain))

    def _multiply(self, x: Tensor, weight: _native.Weight) -> Tensor:
        num_rows = x.shape[0]
        with self._own_kernels()._run_now() as rec:
            out = rec.new_output(num_rows, self._weight.out_features)
            rec.program.linear(
                x=rec.tensor(x.float().contiguous(), num_rows, self._weight.in_features),
                norm=NO_NORM,
                weight=weight,
                num_tokens=rec.row_count(torch.tensor([num_rows], dtype=torch.int32), num_rows),
                accumulate=False,
                out=rec.output(out),
            )
        return out


class _CpuVisionAttention(TorchVisionAttention):
    """Stores heads as torch's form does, in float32, and has `kernel` attend. That takes [patches, heads, head_dim]."""

    def __init__(
        self, num_patches: int, num_heads: int, head_dim: int, kernel: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> None:
        super().__init__(num_patches, num_heads, head_dim, torch.float32, CpuBase.device)
        self._kernel = kernel

    def attend(self, block: slice) -> Tensor:
        q, k, v = self._qkv.transpose(1, 2)
        return self._kernel(q[block], k, v).flatten(1)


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
        return _CpuVisionGemm(packed, self._own_kernels, self._native_isa)

    def new_vision_attention(
        self, num_patches: int, num_heads: int, head_dim: int, dtype: torch.dtype
    ) -> VisionAttention:
        require(head_dim <= _native.MAX_ATTENTION_HEAD_DIM, f"a head_dim up to {_native.MAX_ATTENTION_HEAD_DIM}")
        return _CpuVisionAttention(num_patches, num_heads, head_dim, self._attend_to_image)

    def _attend_to_image(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        num_queries, num_heads, head_dim = q.shape
        num_keys = len(k)
        with self._own_kernels()._run_now() as rec:
            out = rec.new_output(num_queries, num_heads, head_dim)
            rec.program.vision_attention(
                q=rec.tensor(q, num_queries, num_heads, head_dim),
                k=rec.tensor(k, num_keys, num_heads, head_dim),
                v=rec.tensor(v, num_keys, num_heads, head_dim),
                num_queries=num_queries,
                num_keys=num_keys,
                scale=head_dim**-0.5,
                format=FLOAT_FORMATS[self.dtype],
                out=rec.output(out),
            )
        return out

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
