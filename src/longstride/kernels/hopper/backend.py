"""Chooses, for each GEMM, attention and GDN call, between a Hopper kernel and the Triton one."""

import math
from collections.abc import MutableMapping

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from longstride.kernels.hopper import attention, gdn, gemm_tiles
from longstride.kernels.hopper.gemm import GemmOutput, fp8_gemm, half_gemm, int4_gemm
from longstride.kernels.hopper.quantize import BLOCK_SIZE, Fp8Activations, find_block_scales, quantize_activations
from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.triton.attention.arguments import AttentionArgs
from longstride.kernels.triton.attention.decode import AttentionSplits
from longstride.kernels.triton.backend import TritonKernels
from longstride.kernels.triton.gemm.configs import choose_split_k
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.rms_norm import apply_input_norm
from longstride.kernels.triton.tensors import empty_aligned, ensure_aligned
from longstride.kernels.weights import GROUP_SIZES, Activation, RMSNorm, Weight, WeightFormat


class HopperKernels(TritonKernels):
    """Takes a CUDA kernel for the shapes and formats that it has one for, and Triton's for the rest.

    The 16-bit and int4 GEMMs have the bits of Triton's, so a tier may take either. The other kernels sum in another
    order, so whether a layer takes them never depends on the tier.
    """

    default_max_batch_tokens = 4096

    def __init__(self, dtype: torch.dtype, device: torch.device, gpu: Gpu | None = None) -> None:
        super().__init__(dtype, device, gpu)
        self.target = f"{self.gpu.name} with CUDA kernels"  # whose bits differ from Triton's
        self.name = f"triton and cuda ({self.gpu.name})"
        self._block_scales: MutableMapping[Tensor, Tensor | None] = WeakIdKeyDictionary()  # by the weight's data

    def pack(
        self, weight: Weight, start_row: int, values: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None
    ) -> None:
        super().pack(weight, start_row, values, scales, zeros)
        self._block_scales.pop(weight.data, None)

    merged_linear = Kernels.merged_linear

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
        tile = gemm_tiles.fp8_tile(self.gpu.num_sms, max_tokens, gate_up)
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
        output = GemmOutput(out, num_tokens, add_residual)
        max_tokens = len(x)
        is_aligned = _is_aligned(out)
        if is_aligned and self._is_block_fp8(weight):
            self._fp8_gemm(quantize_activations(self.gpu, x, norm, num_tokens, self.dtype), weight, output)
        elif is_aligned and self._is_int4(weight):
            tile = gemm_tiles.int4_tile(self.gpu.num_sms, max_tokens, weight)
            int4_gemm(self.gpu, self._half_input(x, norm), weight, output, tile)
        elif is_aligned and self._is_half(weight) and max_tokens > gemm_tiles.FEW_TOKENS:  # with few, Triton is as fast
            tile = gemm_tiles.many_token_tile(self.gpu.num_sms, max_tokens, weight)
            half_gemm(self.gpu, self._half_input(x, norm), weight, output, tile)
        else:
            super()._gemm(x, weight, num_tokens, norm, out, add_residual=add_residual)

    def _fp8_gemm(self, x: Fp8Activations, weight: Weight, out: GemmOutput) -> None:
        block_scales = self._block_scales[weight.data]
        assert block_scales is not None
        fp8_gemm(self.gpu, x, weight, block_scales, out, gemm_tiles.fp8_tile(self.gpu.num_sms, len(x.values), weight))

    def _prefill_attention(self, args: AttentionArgs, layout: Layout, out: Tensor, lse: Tensor | None) -> None:
        if lse is None and attention.supports_prefill(args):
            attention.prefill_attention(self.gpu, args, layout, out)
        else:
            super()._prefill_attention(args, layout, out, lse)

    def _decode_attention(self, args: AttentionArgs, layout: Layout, splits: AttentionSplits) -> None:
        if attention.supports_decode(args):
            attention.decode_attention(self.gpu, args, layout, splits)
        else:
            super()._decode_attention(args, layout, splits)

    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        z: Tensor,
        a: Tensor,
        b: Tensor,
        params: GdnParams,
        ssm_state: Tensor,
        buffered_updates: Tensor,
        layout: Layout,
    ) -> Tensor:
        if self.dtype == torch.float32 or not k.shape[2] == v.shape[2] == gdn.HEAD_DIM:
            return super().gated_delta_rule(q, k, v, z, a, b, params, ssm_state, buffered_updates, layout)

        q, k, v, z = (ensure_aligned(x.flatten(1)) for x in (q, k, v, z))
        call = gdn.GdnCall(q, k, v, z, a, b, params, ssm_state, out=v.new_empty(v.shape))
        gdn.gdn_decode(self.gpu, call, buffered_updates, layout)
        if not layout.is_decode_only:
            gdn.gdn_prefill(self.gpu, call, layout)
        return call.out

    def _is_block_fp8(self, weight: Weight) -> bool:
        """The first call for a weight waits for the GPU. It comes before any graph is recorded; see `capture`."""
        is_w8a8 = weight.format is WeightFormat.FP8_W8A8 and weight.group_size == BLOCK_SIZE
        if not (is_w8a8 and self.dtype != torch.float32 and _is_plain(weight)):
            return False
        if weight.data not in self._block_scales:
            self._block_scales[weight.data] = find_block_scales(weight)
        return self._block_scales[weight.data] is not None

    def _is_int4(self, weight: Weight) -> bool:
        return (
            weight.format in (WeightFormat.INT4, WeightFormat.INT4_ZEROS)
            and self.dtype == torch.bfloat16
            and weight.group_size in GROUP_SIZES
            and weight.in_features % 256 == 0
            and _is_plain(weight)
        )

    def _is_half(self, weight: Weight) -> bool:
        return (
            weight.data.dtype == self.dtype != torch.float32
            and weight.in_features % 64 == 0
            and choose_split_k(weight) == 1
            and _is_plain(weight)
        )

    def _half_input(self, x: Tensor, norm: RMSNorm | None) -> Tensor:
        return ensure_aligned(apply_input_norm(self.gpu, x, norm, self.dtype))


def _is_plain(weight: Weight) -> bool:
    """Whether a weight is one matrix, of whole 16-column pieces, whose GEMM fuses at most SwiGLU and the residual."""
    return (
        weight.num_experts == 1
        and weight.out_features % 32 == 0
        and weight.bias is None
        and weight.input_permutation is None
        and weight.swiglu_limit == math.inf
        and weight.activation is (Activation.SILU if weight.gated else Activation.IDENTITY)
    )


def _is_aligned(out: Tensor) -> bool:
    return out.data_ptr() % 16 == 0 and out.stride(0) % 4 == 0
