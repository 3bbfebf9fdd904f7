"""The optional op set of Gated DeltaNet (GDN) layers (Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024)."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import RMSNorm

CONV_KERNEL_SIZE = 4


@dataclass(frozen=True)
class GdnParams:
    """The small parameters of one Gated DeltaNet layer."""

    decay_rate: Tensor  # float32 [num_v_heads]: exp(A_log)
    dt_bias: Tensor  # float32 [num_v_heads]
    norm: RMSNorm  # over one value head


class GdnOps(Kernels):
    """A back end that can run Gated DeltaNet layers."""

    def buffered_update_width(self, num_k_heads: int, num_v_heads: int, head_k_dim: int, head_v_dim: int) -> int:
        """Returns how many floats `gated_delta_rule` needs to buffer one token's update of the SSM state.

        By default each value head buffers its key, its delta and its decay.
        """
        return num_v_heads * (head_k_dim + head_v_dim + 1)

    def unpack_ssm_state(self, ssm_state: Tensor) -> Tensor:
        """Returns an SSM state [..., head_k_dim, head_v_dim] with each head's numbers in that canonical order."""
        return ssm_state

    @abstractmethod
    def causal_conv1d(self, x: Tensor, weight: Tensor, conv_state: Tensor, layout: Layout) -> Tensor:
        """Computes the SiLU of a depthwise causal convolution along each row: [tokens, channels].

        `weight` is float32 [4, channels], with the oldest input's first. `conv_state` is [slots, 3 + max_drafts,
        channels]. A row leaves there the three inputs before its draft tokens, and then the draft tokens' inputs. So
        the next row starts from the three that begin at index `num_accepted`. A row at position 0 starts from zeros.
        """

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
        [tokens, num_v_heads]. Value head j reads key head j // (num_v_heads / num_k_heads). `ssm_state` is [slots,
        num_v_heads, head_k_dim, head_v_dim], with each head's numbers in the back end's own order. A row at position 0
        starts from zeros.

        q and k are divided by sqrt(sum of squares + 1e-6), and q also by sqrt(head_k_dim). Then, for each token:

            S *= exp(-decay_rate * softplus(a + dt_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            output = norm(q @ S) * silu(z)

        Decode rows run this recurrence. Prefill rows run a chunked scan whose chunks end at multiples of
        `gdn_chunk_size`. A prefill may be split anywhere, but it keeps its bits only if it is split there. A matrix
        product may round its operands, including the state, to the activations' type.

        A row leaves `ssm_state` as it is before the row's draft tokens. A decode row leaves it earlier still, at the
        last multiple of `state_write_interval` decoded tokens up to there. Each later token's update is kept in
        `buffered_updates`, which is float32 [slots, state_write_interval - 1 + max_drafts, buffered_update_width].
        Of the draft tokens' updates, the next row applies the first `num_accepted`.
        """
