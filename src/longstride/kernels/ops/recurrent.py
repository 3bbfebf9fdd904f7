"""What the op sets of recurrent layers share: the causal convolution, and how an SSM state is kept.

An SSM state is [slots, num_v_heads, head_k_dim, head_v_dim], with each head's numbers in the back end's own order.
Value head j reads key head j // (num_v_heads / num_k_heads). A row at position 0 starts from zeros.

Decode rows run the layer's recurrence. Prefill rows run a chunked scan whose chunks end at multiples of
`gdn_chunk_size`. A prefill may be split anywhere, but it keeps its bits only if it is split there. A matrix product may
round its operands, including the state, to the activations' type.

A row leaves the state as it is before the row's draft tokens. A decode row leaves it earlier still, at the last
multiple of `state_write_interval` decoded tokens up to there. Each later token's update is kept in `buffered_updates`,
which is float32 [slots, state_write_interval - 1 + max_drafts, buffered_update_width]. Of the draft tokens' updates,
the next row applies the first `num_accepted`.
"""

from abc import abstractmethod

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels

CONV_KERNEL_SIZE = 4


class RecurrentOps(Kernels):
    """The base of the Gated DeltaNet and Mamba-2 op sets."""

    def buffered_update_width(self, num_k_heads: int, num_v_heads: int, head_k_dim: int, head_v_dim: int) -> int:
        """Returns how many floats are needed to buffer one token's update of the SSM state.

        By default each value head buffers a key, the value that is added along it, and a decay.
        """
        return num_v_heads * (head_k_dim + head_v_dim + 1)

    def unpack_ssm_state(self, ssm_state: Tensor) -> Tensor:
        """Returns an SSM state [..., head_k_dim, head_v_dim] with each head's numbers in that canonical order."""
        return ssm_state

    @abstractmethod
    def causal_conv1d(
        self, x: Tensor, weight: Tensor, conv_state: Tensor, layout: Layout, bias: Tensor | None = None
    ) -> Tensor:
        """Computes the SiLU of a depthwise causal convolution along each row: [tokens, channels].

        `weight` is float32 [4, channels], with the oldest input's first, and `bias` is float32 [channels].
        `conv_state` is [slots, 3 + max_drafts, channels]. A row leaves there the three inputs before its draft tokens,
        and then the draft tokens' inputs. So the next row starts from the three that begin at index `num_accepted`. A
        row at position 0 starts from zeros.
        """
