"""Gated DeltaNet layers on the CPU (csrc/kernels/recurrent)."""

import torch
from torch import Tensor

from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.checks import check_recurrent_heads
from longstride.kernels.layout import Layout
from longstride.kernels.ops.gdn import GdnOps, GdnParams
from longstride.kernels.ops.recurrent import CONV_KERNEL_SIZE


class CpuGdnOps(CpuBase, GdnOps):
    def causal_conv1d(
        self, x: Tensor, weight: Tensor, conv_state: Tensor, layout: Layout, bias: Tensor | None = None
    ) -> Tensor:
        max_tokens = layout.max_tokens
        num_channels = x.shape[-1]
        # The state may be larger than is needed, but not smaller.
        num_slots = max(len(conv_state), layout.sequences.num_slots)
        state_length = max(conv_state.shape[1], CONV_KERNEL_SIZE - 1)

        with self._record() as rec:
            out = rec.new_output(max_tokens, num_channels)
            rec.program.causal_conv1d(
                x=rec.tensor(x, max_tokens, num_channels),
                weight=rec.address(weight, torch.float32, CONV_KERNEL_SIZE, num_channels),
                bias=rec.optional_address(bias, torch.float32, num_channels),
                conv_state=rec.tensor(conv_state, num_slots, state_length, num_channels),
                layout=rec.layout(layout),
                out=rec.output(out),
            )
        return out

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
        max_tokens = layout.max_tokens
        _, num_k_heads, head_k_dim = k.shape
        _, num_v_heads, head_v_dim = v.shape
        check_recurrent_heads(k, v, ssm_state, layout.sequences.num_slots)

        num_slots = len(ssm_state)
        max_drafts = buffered_updates.shape[1]
        update_width = self.buffered_update_width(num_k_heads, num_v_heads, head_k_dim, head_v_dim)

        with self._record() as rec:
            out = rec.new_output(max_tokens, num_v_heads, head_v_dim)
            rec.program.gated_delta_rule(
                q=rec.tensor(q, max_tokens, num_k_heads, head_k_dim),
                k=rec.tensor(k, max_tokens, num_k_heads, head_k_dim),
                v=rec.tensor(v, max_tokens, num_v_heads, head_v_dim),
                z=rec.tensor(z, max_tokens, num_v_heads, head_v_dim),
                a=rec.tensor(a[..., None], max_tokens, num_v_heads, 1),
                b=rec.tensor(b[..., None], max_tokens, num_v_heads, 1),
                decay_rate=rec.address(params.decay_rate, torch.float32, num_v_heads),
                dt_bias=rec.address(params.dt_bias, torch.float32, num_v_heads),
                norm=rec.norm(params.norm, head_v_dim),
                sigmoid_gate=params.sigmoid_gate,
                ssm_state=rec.tensor(ssm_state.flatten(2), num_slots, num_v_heads, head_k_dim * head_v_dim),
                buffered_updates=rec.tensor(buffered_updates, num_slots, max_drafts, update_width),
                layout=rec.layout(layout),
                out=rec.output(out),
            )
        return out.flatten(1)
