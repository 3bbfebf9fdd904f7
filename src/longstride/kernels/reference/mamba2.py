"""Mamba-2, by its recurrence in both prefill and decode."""

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.mamba2 import Mamba2Ops, Mamba2Params
from longstride.kernels.reference.recurrent import scan
from longstride.kernels.weights import RMSNorm


class ReferenceMamba2Ops(Mamba2Ops):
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
        heads_per_group = x.shape[1] // b.shape[1]
        b = b.repeat_interleave(heads_per_group, dim=1)
        c = c.repeat_interleave(heads_per_group, dim=1)
        step = F.softplus(dt + params.dt_bias)
        decay = torch.exp(-params.decay_rate * step)
        values = step[..., None] * x

        output = scan(c, b, decay, lambda token, state: values[token], ssm_state, buffered_updates, layout)
        return ((output + params.skip[:, None] * x) * F.silu(z)).flatten(1)

    def group_rms_norm(self, x: Tensor, norm: RMSNorm, num_tokens: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[2:], eps=norm.eps).flatten(1) * norm.weight
