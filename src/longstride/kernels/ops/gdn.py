"""The optional op set of Gated DeltaNet (GDN) layers (Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024)."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.recurrent import RecurrentOps
from longstride.kernels.weights import RMSNorm


@dataclass(frozen=True)
class GdnParams:
    """The small parameters of one Gated DeltaNet layer."""

    decay_rate: Tensor  # float32 [num_v_heads]: exp(A_log)
    dt_bias: Tensor  # float32 [num_v_heads]
    norm: RMSNorm  # over one value head
    sigmoid_gate: bool = False  # whether sigmoid(z) gates the output, in place of silu(z)


class GdnOps(RecurrentOps):
    """A back end that can run Gated DeltaNet layers."""

    @abstractmethod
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
        """Runs the gated delta rule along each row, then a gated RMSNorm: [tokens, num_v_heads * head_v_dim].

        q and k are [tokens, num_k_heads, head_k_dim], v and z are [tokens, num_v_heads, head_v_dim], and a and b are
        [tokens, num_v_heads]. `recurrent` describes the state, and how prefill, decode and drafts treat it.

        q and k are divided by sqrt(sum of squares + 1e-6), and q also by sqrt(head_k_dim). Then, for each token:

            S *= exp(-decay_rate * softplus(a + dt_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            output = norm(q @ S) * silu(z)
        """
