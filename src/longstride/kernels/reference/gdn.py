"""Gated DeltaNet, by its recurrence in both prefill and decode."""

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.kernels.layout import Layout, Row
from longstride.kernels.ops.gdn import CONV_KERNEL_SIZE, GdnOps, GdnParams
from longstride.kernels.reference.common import iterate_rows, rms_norm

_CONV_HISTORY = CONV_KERNEL_SIZE - 1


class ReferenceGdnOps(GdnOps):
    def causal_conv1d(self, x: Tensor, weight: Tensor, conv_state: Tensor, layout: Layout) -> Tensor:
        output = torch.zeros(x.shape)
        for row, tokens in iterate_rows(layout):
            state = _initial_state(conv_state, row)
            history = state[row.num_accepted : row.num_accepted + _CONV_HISTORY]
            inputs = torch.cat([history, x[tokens]])

            windows = inputs.unfold(0, CONV_KERNEL_SIZE, 1)
            output[tokens] = F.silu((windows * weight.T).sum(-1))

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
        _, num_v_heads, head_v_dim = v.shape
        heads_per_key = num_v_heads // num_k_heads
        q = _l2_norm(q).repeat_interleave(heads_per_key, dim=1) / head_k_dim**0.5
        k = _l2_norm(k).repeat_interleave(heads_per_key, dim=1)
        decay = torch.exp(-params.decay_rate * F.softplus(a + params.dt_bias))

        output = torch.zeros(v.shape)
        for row, tokens in iterate_rows(layout):
            state = _initial_state(ssm_state, row)

            # The updates of the previous row's accepted draft tokens are not in the state yet.
            updates = torch.unflatten(buffered_updates[row.slot], 1, (num_v_heads, -1))
            for update in updates[: row.num_accepted]:
                old_k, old_delta, old_decay = update.split_with_sizes([head_k_dim, head_v_dim, 1], 1)
                state = state * old_decay[:, None] + _outer(old_k, old_delta)

            first_draft = tokens.stop - row.num_drafts
            for token in range(tokens.start, tokens.stop):
                state = state * decay[token, :, None, None]
                beta = b[token].sigmoid()[:, None]
                delta = beta * (v[token] - _read(state, k[token]))
                state = state + _outer(k[token], delta)
                output[token] = _read(state, q[token])

                if token < first_draft:
                    ssm_state[row.slot] = state
                else:
                    update = torch.cat([k[token], delta, decay[token, :, None]], dim=1)
                    updates[token - first_draft] = update

        return (rms_norm(output, params.norm) * F.silu(z)).flatten(1)


def _initial_state(states: Tensor, row: Row) -> Tensor:
    state = states[row.slot]
    return state if row.position > 0 else torch.zeros_like(state)


def _l2_norm(x: Tensor) -> Tensor:
    sum_of_squares = x.square().sum(-1, keepdim=True)
    return x / (sum_of_squares + 1e-6).sqrt()


def _outer(k: Tensor, v: Tensor) -> Tensor:
    """Returns each head's outer product."""
    return k[:, :, None] * v[:, None]


def _read(state: Tensor, k: Tensor) -> Tensor:
    """Returns each head's k @ state."""
    return torch.einsum("hk,hkv->hv", k, state)
