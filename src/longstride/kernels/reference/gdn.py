"""Gated DeltaNet, by its recurrence in both prefill and decode."""

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.gdn import GdnOps, GdnParams
from longstride.kernels.ops.recurrent import CONV_KERNEL_SIZE
from longstride.kernels.reference.common import iterate_rows, rms_norm
from longstride.kernels.reference.recurrent import initial_state, read_state, scan

_CONV_HISTORY = CONV_KERNEL_SIZE - 1


class ReferenceGdnOps(GdnOps):
    def causal_conv1d(
        self, x: Tensor, weight: Tensor, conv_state: Tensor, layout: Layout, bias: Tensor | None = None
    ) -> Tensor:
        output = torch.zeros(x.shape)
        for row, tokens in iterate_rows(layout):
            state = initial_state(conv_state, row)
            history = state[row.num_accepted : row.num_accepted + _CONV_HISTORY]
            inputs = torch.cat([history, x[tokens]])

            windows = inputs.unfold(0, CONV_KERNEL_SIZE, 1)
            sums = (windows * weight.T).sum(-1)
            output[tokens] = F.silu(sums if bias is None else sums + bias)

            num_kept = _CONV_HISTORY + row.num_drafts
            conv_state[row.slot, :num_kept] = inputs[-num_kept:]
        return output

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
        _, num_k_heads, head_k_dim = k.shape
        heads_per_key = v.shape[1] // num_k_heads
        q = _l2_norm(q).repeat_interleave(heads_per_key, dim=1) / head_k_dim**0.5
        k = _l2_norm(k).repeat_interleave(heads_per_key, dim=1)
        decay = torch.exp(-params.decay_rate * F.softplus(a + params.dt_bias))

        def compute_delta(token: int, state: Tensor) -> Tensor:
            beta = b[token].sigmoid()[:, None]
            return beta * (v[token] - read_state(state, k[token]))

        output = scan(q, k, decay, compute_delta, ssm_state, buffered_updates, layout)
        gate = z.sigmoid() if params.sigmoid_gate else F.silu(z)
        return (rms_norm(output, params.norm) * gate).flatten(1)


def _l2_norm(x: Tensor) -> Tensor:
    sum_of_squares = x.square().sum(-1, keepdim=True)
    return x / (sum_of_squares + 1e-6).sqrt()
