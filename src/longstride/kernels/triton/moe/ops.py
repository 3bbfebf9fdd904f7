"""The MoE op of the Triton back end."""

import torch
from torch import Tensor

from longstride.kernels.offload import HostWeight
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.moe.fused_moe import fused_moe
from longstride.kernels.triton.tensors import empty_aligned
from longstride.kernels.weights import RMSNorm


class TritonMoEOps(TritonBase):
    def fused_moe(
        self,
        x: Tensor,
        mixture: MoEWeights,
        live: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        ids: Tensor | None = None,
    ) -> Tensor:
        out = (
            empty_aligned(len(x), mixture.down.out_features, torch.float32, self.device)
            if residual is None
            else residual
        )
        if isinstance(mixture.up, HostWeight):
            return self._host_experts.mix(self, x, norm, mixture, live, ids, out, residual is not None)
        return fused_moe(self.gpu, self._input(x, norm), mixture, live, out, residual is not None, ids)
