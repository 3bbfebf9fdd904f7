"""Mamba-2 layers on the CPU (csrc/kernels/recurrent)."""

import torch
from torch import Tensor

from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.checks import check_recurrent_heads
from longstride.kernels.layout import Layout
from longstride.kernels.ops.mamba2 import Mamba2Ops, Mamba2Params
from longstride.kernels.weights import RMSNorm


class CpuMamba2Ops(CpuBase, Mamba2Ops):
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
        max_tokens = layout.max_tokens
        _, num_heads, head_dim = x.shape
        _, num_groups, state_size = b.shape
        check_recurrent_heads(b, x, ssm_state, layout.sequences.num_slots)

        num_slots = len(ssm_state)
        max_drafts = buffered_updates.shape[1]
        update_width = self.buffered_update_width(num_groups, num_heads, state_size, head_dim)

        with self._record() as rec:
            out = rec.new_output(max_tokens, num_heads, head_dim)
            rec.program.mamba2_scan(
                x=rec.tensor(x, max_tokens, num_heads, head_dim),
                b=rec.tensor(b, max_tokens, num_groups, state_size),
                c=rec.tensor(c, max_tokens, num_groups, state_size),
                z=rec.tensor(z, max_tokens, num_heads, head_dim),
                dt=rec.tensor(dt, max_tokens, num_heads),
                decay_rate=rec.address(params.decay_rate, torch.float32, num_heads),
                dt_bias=rec.address(params.dt_bias, torch.float32, num_heads),
                skip=rec.address(params.skip, torch.float32, num_heads),
                ssm_state=rec.tensor(ssm_state.flatten(2), num_slots, num_heads, state_size * head_dim),
                buffered_updates=rec.tensor(buffered_updates, num_slots, max_drafts, update_width),
                layout=rec.layout(layout),
                out=rec.output(out),
            )
        return out.flatten(1)

    def group_rms_norm(self, x: Tensor, norm: RMSNorm, num_tokens: Tensor) -> Tensor:
        max_tokens, num_groups, group_size = x.shape
        with self._record() as rec:
            out = rec.new_output(max_tokens, num_groups, group_size)
            rec.program.group_rms_norm(
                x=rec.tensor(x, max_tokens, num_groups, group_size),
                norm=rec.norm(norm, num_groups * group_size),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                out=rec.output(out),
            )
        return out.flatten(1)
