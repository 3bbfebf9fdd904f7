"""The optional op set of Mamba-2 layers (Dao and Gu, "Transformers are SSMs", 2024)."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.group_norm import GroupNormOps
from longstride.kernels.ops.recurrent import RecurrentOps


@dataclass(frozen=True)
class Mamba2Params:
    """The small parameters of one Mamba-2 layer, each float32 [num_heads]."""

    decay_rate: Tensor  # exp(A_log)
    dt_bias: Tensor
    skip: Tensor  # D


class Mamba2Ops(RecurrentOps, GroupNormOps):
    """A back end that can run Mamba-2 layers."""

    @abstractmethod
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
        """Runs the selective scan along each row, and gates it: float32 [tokens, num_heads * head_dim].

        x and z are [tokens, num_heads, head_dim], b and c are [tokens, num_groups, state_size], and dt is [tokens,
        num_heads]. `state_size` is limited as a head_dim is. `recurrent` describes the state, and how prefill, decode
        and drafts treat it; in its words b is the key, x the value, and a group is a key head. For each token:

            step = softplus(dt + dt_bias)
            S = exp(-decay_rate * step) * S + outer(b, step * x)
            output = (c @ S + skip * x) * silu(z)
        """
