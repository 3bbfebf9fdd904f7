"""The Gated DeltaNet ops of the Triton back end."""

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.gdn import GdnOps, GdnParams
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.gdn.chunked import scan
from longstride.kernels.triton.gdn.conv1d import convolve
from longstride.kernels.triton.gdn.inputs import delta_inputs
from longstride.kernels.triton.gdn.recurrent import WINDOW, note_width, recur


class TritonGdnOps(TritonBase, GdnOps):
    state_write_interval = WINDOW.value

    def buffered_update_width(self, key_heads: int, value_heads: int, key_size: int, value_size: int) -> int:
        return value_heads * note_width(key_size, value_size, self.dtype)

    def causal_conv1d(self, x: Tensor, taps: Tensor, state: Tensor, layout: Layout) -> Tensor:
        return convolve(self.gpu, x, taps, state, layout)

    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        z: Tensor,
        a: Tensor,
        b: Tensor,
        rule: GdnParams,
        state: Tensor,
        held: Tensor,
        layout: Layout,
    ) -> Tensor:
        inputs, shape = delta_inputs(q, k, v, a, b, rule)
        scanned = scan(self.gpu, inputs, shape, state, layout, self.gdn_chunk_size)
        return recur(self.gpu, inputs, shape, z, rule.norm, state, held, scanned, layout, self.gdn_chunk_size)
