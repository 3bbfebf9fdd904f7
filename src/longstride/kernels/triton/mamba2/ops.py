"""The Mamba-2 ops of the Triton back end."""

import torch
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.mamba2 import Mamba2Ops, Mamba2Params
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.mamba2.chunked import chunked_scan
from longstride.kernels.triton.mamba2.group_rms_norm import group_rms_norm
from longstride.kernels.triton.mamba2.inputs import scan_arg
from longstride.kernels.triton.mamba2.recurrent import recurrent_scan
from longstride.kernels.weights import RMSNorm


class TritonMamba2Ops(TritonBase, Mamba2Ops):
    """Implements the scan and its norm. `TritonGdnOps` has the ops that both kinds of recurrent layer use."""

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
        out = x.new_empty(x.shape, dtype=torch.float32)
        scan = scan_arg(x, b, c, z, dt, params, ssm_state, out)
        if not layout.is_decode_only:
            chunked_scan(self.gpu, scan, layout, self.gdn_chunk_size)
        recurrent_scan(self.gpu, scan, buffered_updates, layout)
        return out.flatten(1)

    def group_rms_norm(self, x: Tensor, norm: RMSNorm, num_tokens: Tensor) -> Tensor:
        return group_rms_norm(self.gpu, x, norm, self.dtype)
