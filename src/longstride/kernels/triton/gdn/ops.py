"""The Gated DeltaNet ops of the Triton back end."""

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.gdn import GdnOps, GdnParams
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.gdn.chunked import chunk_gated_delta_rule
from longstride.kernels.triton.gdn.conv1d import causal_conv1d
from longstride.kernels.triton.gdn.inputs import GdnShape, gdn_inputs
from longstride.kernels.triton.gdn.recurrent import (
    STATE_WRITE_INTERVAL,
    buffered_update_words,
    recurrent_gated_delta_rule,
)
from longstride.kernels.triton.gdn.ssm_state import unpack_ssm_state


class TritonGdnOps(TritonBase, GdnOps):
    """Implements the convolution and the gated delta rule."""

    state_write_interval = STATE_WRITE_INTERVAL.value

    def buffered_update_width(self, num_k_heads: int, num_v_heads: int, head_k_dim: int, head_v_dim: int) -> int:
        return num_v_heads * buffered_update_words(head_k_dim, head_v_dim, self.dtype)

    def unpack_ssm_state(self, ssm_state: Tensor) -> Tensor:
        return unpack_ssm_state(ssm_state)

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, conv_state: Tensor, layout: Layout, bias: Tensor | None = None
    ) -> Tensor:
        return causal_conv1d(self.gpu, x, weight, bias, conv_state, layout)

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
        shape = GdnShape(num_k_heads, num_v_heads, head_k_dim, head_v_dim)
        inputs = gdn_inputs(q, k, v, a, b, params)

        chunk_size = self.gdn_chunk_size
        prefill_out = chunk_gated_delta_rule(self.gpu, inputs, shape, ssm_state, layout, chunk_size)
        return recurrent_gated_delta_rule(
            self.gpu, inputs, shape, z, params, ssm_state, buffered_updates, prefill_out, layout, chunk_size
        )
