"""Chooses, for each dense GEMM with or without LoRA adapters, between a Hopper kernel and the Triton one."""

from collections.abc import MutableMapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from longstride.kernels.hopper import gemm, gemm_swapped, gemm_tiles, lora
from longstride.kernels.hopper.block_formats import has_decoder
from longstride.kernels.hopper.gemm_launch import GemmOutput
from longstride.kernels.hopper.quantize import (
    BLOCK_SIZE,
    Fp8Activations,
    block_scale_bytes,
    find_block_scales,
    quantize_activations,
)
from longstride.kernels.layout import Layout
from longstride.kernels.ops.lora import LoraWeights
from longstride.kernels.triton.backend import TritonKernels
from longstride.kernels.triton.gemm.configs import choose_split_k
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.lora.ops import AdaptedGemm
from longstride.kernels.triton.rms_norm import apply_input_norm
from longstride.kernels.triton.tensors import empty_aligned, ensure_aligned
from longstride.kernels.weights import GROUP_SIZE, RMSNorm, Weight, WeightFormat


class _Input(NamedTuple):
    """A GEMM's normalized input, in the forms that its weights need."""

    halves: Tensor | None
    fp8: Fp8Activations | None


class HopperGemmOps(TritonKernels):
    """The 16-bit and dequantizing GEMMs have the bits of Triton's, so a tier may take either. FP8's have their own."""

    def __init__(self, dtype: torch.dtype, device: torch.device, gpu: Gpu | None = None) -> None:
        super().__init__(dtype, device, gpu)
        self._block_scales: MutableMapping[Tensor, Tensor | None] = WeakIdKeyDictionary()  # by the weight's data

    def weight_bytes(
        self, out_features: int, in_features: int, format: WeightFormat, group_size: int = GROUP_SIZE
    ) -> int:
        num_bytes = super().weight_bytes(out_features, in_features, format, group_size)
        if format is WeightFormat.FP8_W8A8 and group_size == BLOCK_SIZE:
            num_bytes += block_scale_bytes(out_features, in_features)
        return num_bytes

    def pack(
        self, weight: Weight, start_row: int, values: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None
    ) -> None:
        super().pack(weight, start_row, values, scales, zeros)
        self._block_scales.pop(weight.data, None)

    def derived_tensors(self, weight: Weight) -> list[Tensor]:
        block_scales = self._block_scales[weight.data] if self._is_block_fp8(weight) else None
        return [] if block_scales is None else [block_scales]

    def merged_linear(
        self,
        x: Tensor,
        weights: Sequence[Weight],
        num_tokens: Tensor,
        *,
        norm: RMSNorm | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> list[Tensor]:
        """Runs each GEMM beside the one before. The outputs are allocated first, so none is the other's scratch."""
        outputs = [self._new_output(len(x), weight, out_dtype) for weight in weights]
        activations = self._prepare_input(x, weights, norm, num_tokens)
        dequantized = [weight for weight in weights if self._dequantizes(weight)]
        tiles = iter(gemm_tiles.side_by_side_tiles(self.gpu.num_sms, len(x), dequantized))
        for index, (weight, out) in enumerate(zip(weights, outputs, strict=True)):
            output = GemmOutput(out, num_tokens, input_is_ready=index > 0)
            if self._dequantizes(weight):
                assert activations.halves is not None
                gemm_swapped.dequantizing_gemm(self.gpu, activations.halves, weight, output, next(tiles))
            else:
                self._launch_gemm(activations, weight, output)
        return outputs

    def mlp(
        self,
        x: Tensor,
        gate_up: Weight,
        down: Weight,
        num_tokens: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """In block FP8, a tile that is one whole group of the down projection's input rounds it to FP8 itself."""
        max_tokens = len(x)
        out = empty_aligned(max_tokens, down.out_features, torch.float32, x.device) if residual is None else residual
        tile = gemm_tiles.many_token_tile(self.gpu.num_sms, max_tokens, gate_up)
        is_block_fp8 = self._is_block_fp8(gate_up) and self._is_block_fp8(down)
        if not (is_block_fp8 and gate_up.gated and tile.features == 2 * BLOCK_SIZE and _is_aligned(out)):
            return super().mlp(x, gate_up, down, num_tokens, norm=norm, residual=residual)

        activations = quantize_activations(self.gpu, x, norm, num_tokens, self.dtype)
        hidden = Fp8Activations.empty(max_tokens, down.in_features, self.dtype, x.device)
        self._fp8_gemm(activations, gate_up, GemmOutput(hidden.values, num_tokens, fp8_scales=hidden.scales))
        self._fp8_gemm(hidden, down, GemmOutput(out, num_tokens, adds_residual=residual is not None))
        return out

    def _gemm(
        self, x: Tensor, weight: Weight, num_tokens: Tensor, norm: RMSNorm | None, out: Tensor, *, add_residual: bool
    ) -> None:
        if not _is_aligned(out):
            super()._gemm(x, weight, num_tokens, norm, out, add_residual=add_residual)
            return
        activations = self._prepare_input(x, [weight], norm, num_tokens)
        self._launch_gemm(activations, weight, GemmOutput(out, num_tokens, add_residual))

    def _adapted_gemms(
        self, x: Tensor, gemms: Sequence[AdaptedGemm], layout: Layout, norm: RMSNorm | None, *, add_residual: bool
    ) -> None:
        """Adapters add one short kernel before each GEMM, which computes their second product."""
        if not all(self._fuses_adapters(each, len(x)) for each in gemms):
            super()._adapted_gemms(x, gemms, layout, norm, add_residual=add_residual)
            return

        indices = layout.lora_indices
        assert indices is not None
        weights = [each.weight for each in gemms]
        activations = self._prepare_input(x, weights, norm, layout.num_tokens, needs_halves=True)
        normed = activations.halves
        assert normed is not None

        terms = [lora.LoraTerm(self._shrink(normed, each.lora, indices), each.lora, indices) for each in gemms]
        for index, (each, term) in enumerate(zip(gemms, terms, strict=True)):
            out = GemmOutput(each.out, layout.num_tokens, add_residual, input_is_ready=index > 0, lora=term)
            self._launch_gemm(activations, each.weight, out)

    def _fuses_adapters(self, adapted: AdaptedGemm, max_tokens: int) -> bool:
        weight = adapted.weight
        if not _is_aligned(adapted.out):
            return False
        if lora.fits_in_swapped_gemm(weight, adapted.lora, max_tokens):
            return self._is_half(weight) or self._dequantizes(weight) or self._is_block_fp8(weight)
        is_unsplit = self._has_many_token_gemm(weight) and choose_split_k(weight) == 1
        has_kernel = is_unsplit or self._is_block_fp8(weight)
        return has_kernel and max_tokens > gemm_tiles.FEW_TOKENS and lora.fits_in_gemm(adapted.lora)

    def _adapter_input(self, x: Tensor, weights: Sequence[Weight], norm: RMSNorm | None, num_tokens: Tensor) -> Tensor:
        """A norm that rounds to FP8 has its own bits, which adapters must read in every tier."""
        halves = self._prepare_input(x, weights, norm, num_tokens, needs_halves=True).halves if norm else x
        assert halves is not None
        return ensure_aligned(halves)

    def _shrink(self, x: Tensor, adapters: LoraWeights, lora_indices: Tensor) -> Tensor:
        if lora.supports_shrink(x):
            return lora.shrink(self.gpu, x, adapters, lora_indices)
        return super()._shrink(x, adapters, lora_indices)

    def _prepare_input(
        self,
        x: Tensor,
        weights: Sequence[Weight],
        norm: RMSNorm | None,
        num_tokens: Tensor,
        *,
        needs_halves: bool = False,
    ) -> _Input:
        """Normalizes `x`, and rounds it as these weights need it, in one launch at most."""
        takes_fp8 = [self._is_block_fp8(weight) for weight in weights]
        if not any(takes_fp8):
            return _Input(ensure_aligned(apply_input_norm(self.gpu, x, norm, self.dtype)), fp8=None)

        normalized = None
        if norm and (needs_halves or not all(takes_fp8)):
            normalized = torch.empty(x.shape, dtype=self.dtype, device=x.device)
        x = ensure_aligned(x)
        fp8 = quantize_activations(self.gpu, x, norm, num_tokens, self.dtype, normalized)
        return _Input(normalized if norm else x, fp8)

    def _launch_gemm(self, x: _Input, weight: Weight, out: GemmOutput) -> None:
        if x.fp8 and self._is_block_fp8(weight):
            self._fp8_gemm(x.fp8, weight, out)
            return

        assert x.halves is not None
        num_sms = self.gpu.num_sms
        max_tokens = len(x.halves)
        split_k = choose_split_k(weight)
        if self._dequantizes(weight):
            tile = gemm_tiles.dequantizing_tile(num_sms, max_tokens, weight)
            gemm_swapped.dequantizing_gemm(self.gpu, x.halves, weight, out, tile)
        elif self._is_half(weight) and _has_few_tokens(weight, out):
            tile = gemm_tiles.few_token_tile(num_sms, max_tokens, weight, split_k, has_lora=bool(out.lora))
            gemm_swapped.half_gemm(self.gpu, x.halves, weight, out, tile)
        elif self._has_many_token_gemm(weight) and split_k > 1 and max_tokens <= gemm_tiles.MAX_PARALLEL_SPLIT_TOKENS:
            gemm_swapped.half_gemm(self.gpu, x.halves, weight, out, gemm_tiles.split_tile(max_tokens, split_k))
        elif self._has_many_token_gemm(weight):
            gemm.half_gemm(self.gpu, x.halves, weight, out, gemm_tiles.many_token_tile(num_sms, max_tokens, weight))
        else:
            super()._gemm(x.halves, weight, out.num_tokens, None, out.tensor, add_residual=out.adds_residual)

    def _fp8_gemm(self, x: Fp8Activations, weight: Weight, out: GemmOutput) -> None:
        block_scales = self._block_scales[weight.data]
        assert block_scales is not None
        num_sms = self.gpu.num_sms
        max_tokens = len(x.values)
        all_matrices = replace(weight, out_features=weight.num_experts * weight.out_features, num_experts=1)
        if max_tokens <= gemm_tiles.FEW_TOKENS:
            launch_gemm = gemm_swapped.fp8_gemm
            tile = gemm_tiles.few_token_tile(num_sms, max_tokens, all_matrices, split_k=1, has_lora=bool(out.lora))
        else:
            launch_gemm = gemm.fp8_gemm
            tile = gemm_tiles.many_token_tile(num_sms, max_tokens, all_matrices)
        if weight.num_experts > 1:
            tile = gemm_tiles.within_matrices(tile, weight.out_features)
        launch_gemm(self.gpu, x, all_matrices, block_scales, out, tile)

    def _is_block_fp8(self, weight: Weight) -> bool:
        """The first call for a weight waits for the GPU. It comes before any graph is recorded; see `capture`."""
        is_w8a8 = weight.format is WeightFormat.FP8_W8A8 and weight.group_size == BLOCK_SIZE
        if not (is_w8a8 and self.dtype != torch.float32 and _is_plain(weight) and _has_whole_pieces(weight)):
            return False
        if weight.data not in self._block_scales:
            self._block_scales[weight.data] = find_block_scales(weight)
        return self._block_scales[weight.data] is not None

    def _dequantizes(self, weight: Weight) -> bool:
        return (
            (weight.format in (WeightFormat.INT4, WeightFormat.INT4_ZEROS) or has_decoder(weight.format))
            and self.dtype == torch.bfloat16
            and weight.group_size in weight.format.group_sizes(weight.in_features)
            and weight.in_features % 256 == 0
            and weight.num_experts == 1
            and _is_plain(weight)
        )

    def _has_many_token_gemm(self, weight: Weight) -> bool:
        has_enough_tiles = choose_split_k(weight) == 1 or weight.out_features >= gemm_tiles.MIN_SPLIT_FEATURES
        return self._is_half(weight) and has_enough_tiles and _has_whole_pieces(weight)

    def _is_half(self, weight: Weight) -> bool:
        return (
            weight.data.dtype == self.dtype != torch.float32
            and weight.in_features % 64 == 0
            and weight.num_experts == 1
            and _is_plain(weight)
        )


def _has_few_tokens(weight: Weight, out: GemmOutput) -> bool:
    """Whether 16-bit weights take gemm_swapped.cu, which suits more tokens if they have many adapters."""
    max_tokens = len(out.tensor)
    if out.lora:
        return lora.fits_in_swapped_gemm(weight, out.lora.lora, max_tokens)
    return max_tokens <= gemm_tiles.FEW_TOKENS


def _has_whole_pieces(weight: Weight) -> bool:
    """Whether a result is made of the pieces of 16 columns that gemm.cu stores. FP8's scales need twice that."""
    return weight.out_features % (32 if weight.gated or weight.format.quantized else 16) == 0


def _is_plain(weight: Weight) -> bool:
    """Whether a weight is of one piece and takes its inputs in order, and no tile need span two of its matrices."""
    return (
        (weight.num_experts == 1 or weight.out_features % gemm_tiles.MAX_FEATURES == 0)
        and weight.halves is None
        and (weight.out_features % 16 == 0 or not weight.gated)
        and weight.input_permutation is None
    )


def _is_aligned(out: Tensor) -> bool:
    return out.data_ptr() % 16 == 0 and out.stride(0) % 4 == 0
