"""Chooses, for each attention, GDN and Mamba-2 call, between a Hopper kernel and the Triton one."""

import torch
from torch import Tensor

from longstride.kernels.hopper import attention, gdn, mamba2, sparse_attention, vision
from longstride.kernels.hopper.gemm_ops import HopperGemmOps
from longstride.kernels.hopper.moe_ops import HopperMoEOps
from longstride.kernels.layout import Layout
from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.ops.mamba2 import Mamba2Params
from longstride.kernels.ops.multimodal import VisionGemm
from longstride.kernels.ops.vision_attention import VisionAttention
from longstride.kernels.triton.attention.arguments import AttentionArgs
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.qwen4.block_sparse_attention import ChosenBlocks
from longstride.kernels.triton.tensors import ensure_aligned


class HopperKernels(HopperGemmOps, HopperMoEOps):
    """Takes a CUDA kernel for the shapes and formats that it has one for, and Triton's for the rest.

    This file's kernels sum in another order than Triton's, so whether a layer takes them never depends on the tier.
    """

    default_max_batch_tokens = 4096

    def __init__(self, dtype: torch.dtype, device: torch.device, gpu: Gpu | None = None) -> None:
        super().__init__(dtype, device, gpu)
        self.target = f"{self.gpu.name} with CUDA kernels"  # whose bits differ from Triton's
        self.name = f"triton and cuda ({self.gpu.name})"

    def _prefill_attention(self, args: AttentionArgs, layout: Layout, out: Tensor, lse: Tensor | None) -> None:
        if lse is None and attention.supports_prefill(args):
            attention.prefill_attention(self.gpu, args, layout, out)
        else:
            super()._prefill_attention(args, layout, out, lse)

    def _block_sparse_prefill(self, args: AttentionArgs, blocks: ChosenBlocks, layout: Layout, out: Tensor) -> None:
        if sparse_attention.supports(args, blocks):
            sparse_attention.prefill(self.gpu, args, blocks, layout, out)
        else:
            super()._block_sparse_prefill(args, blocks, layout, out)

    def _decode_attention(self, args: AttentionArgs, layout: Layout, out: Tensor, lse: Tensor | None) -> None:
        if lse is None and attention.supports_decode(args):
            attention.decode_attention(self.gpu, args, layout, out)
        else:
            super()._decode_attention(args, layout, out, lse)

    def new_vision_gemm(self, weight: Tensor, bias: Tensor | None) -> VisionGemm:
        gemm = super().new_vision_gemm(weight, bias)
        return gemm if bias is None or weight.dtype == torch.float32 else vision.with_fused_gelu(gemm, weight, bias)

    def new_vision_attention(
        self, num_patches: int, num_heads: int, head_dim: int, dtype: torch.dtype
    ) -> VisionAttention:
        if vision.supports(head_dim, dtype):
            return vision.HopperVisionAttention(self, num_patches, num_heads, head_dim, dtype)
        return super().new_vision_attention(num_patches, num_heads, head_dim, dtype)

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

    def mamba2_scan(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        z: Tensor,
        dt: Tensor,
        params: Mamba2Params,
        ssm_state: Tensor,
        buffered_updates: Tensor,
        layout: Layout,
    ) -> Tensor:
        if self.dtype == torch.float32 or x.shape[2] != mamba2.HEAD_DIM or b.shape[2] != mamba2.STATE_SIZE:
            return super().mamba2_scan(x, b, c, z, dt, params, ssm_state, buffered_updates, layout)

        x, b, c, z = (ensure_aligned(heads.flatten(1)) for heads in (x, b, c, z))
        call = mamba2.Mamba2Call(x, b, c, z, dt, params, ssm_state, out=x.new_empty(x.shape, dtype=torch.float32))
        mamba2.mamba2_decode(self.gpu, call, buffered_updates, layout)
        if not layout.is_decode_only:
            mamba2.mamba2_prefill(self.gpu, call, layout)
        return call.out
