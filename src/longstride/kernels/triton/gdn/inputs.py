"""The inputs of the gated delta rule, and the gating and normalization that its chunked and recurrent forms share."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.triton.primitives import device_function, sigmoid, softplus, to_float32
from longstride.kernels.triton.tensors import HeadsArg, heads_arg

_L2_NORM_EPS = tl.constexpr(1e-6)


class GdnInputs(NamedTuple):
    """The inputs of `GdnOps.gated_delta_rule`, as one kernel argument."""

    q: HeadsArg
    k: HeadsArg
    v: HeadsArg
    a: HeadsArg  # the input of the decay
    b: HeadsArg  # the input of beta
    decay_rate_ptr: Tensor
    dt_bias_ptr: Tensor


@dataclass(frozen=True)
class GdnShape:
    """The numbers and sizes of a layer's heads."""

    num_k_heads: int
    num_v_heads: int
    head_k_dim: int
    head_v_dim: int

    def kernel_constants(self) -> dict[str, int]:
        """Returns the constexpr arguments that every kernel of the gated delta rule takes."""
        return {
            "NUM_V_HEADS": self.num_v_heads,
            "GROUP_SIZE": self.num_v_heads // self.num_k_heads,  # the value heads that share a key head
            "HEAD_K_DIM": self.head_k_dim,
            "BLOCK_K": self.block_k,
        }

    @property
    def block_k(self) -> int:
        """The width of a tile that holds one key."""
        return int(triton.next_power_of_2(self.head_k_dim))


def gdn_inputs(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, params: GdnParams) -> GdnInputs:
    return GdnInputs(
        q=heads_arg(q),
        k=heads_arg(k),
        v=heads_arg(v),
        # These two are read a number at a time, so they need no aligned copy.
        a=HeadsArg(a, token_stride=a.stride(0), head_stride=1),
        b=HeadsArg(b, token_stride=b.stride(0), head_stride=1),
        decay_rate_ptr=params.decay_rate,
        dt_bias_ptr=params.dt_bias,
    )


@device_function
def load_gate_input(gate_input, token, head, mask):
    """Loads one head's `a` or `b` for some tokens, in float32."""
    ptrs = gate_input.data + token.to(tl.int64) * gate_input.token_stride + head
    return to_float32(tl.load(ptrs, mask, 0.0))


@device_function
def compute_gates(a, b, decay_rate, dt_bias, mask):
    """Returns the log of each token's decay, and its beta. Both are 0 for a token that is masked off."""
    a += dt_bias
    log_decay = tl.where(mask, -decay_rate * softplus(a), 0)
    beta = tl.where(mask, sigmoid(b), 0)
    return log_decay, beta


@device_function
def inverse_l2_norm(x):
    """Returns the factor that gives each row of a tile a length of 1."""
    x = to_float32(x)
    return tl.rsqrt(tl.sum(x * x, 1) + _L2_NORM_EPS)
