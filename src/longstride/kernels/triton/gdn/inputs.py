"""The inputs of the gated delta rule, as the scan and the recurrence both read them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.triton.primitives import device_function, sigmoid, softplus, to_float32
from longstride.kernels.triton.tensors import HeadsArg, heads_arg


class DeltaInputs(NamedTuple):
    q: HeadsArg
    k: HeadsArg
    v: HeadsArg
    a: HeadsArg
    b: HeadsArg
    decay_rate: Tensor
    dt_bias: Tensor


class DeltaShape(NamedTuple):
    heads: int  # value heads
    group: int  # value heads to a key head
    key_size: int
    value_size: int
    keys: int  # the key size, rounded up to a power of two


def delta_inputs(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, rule: GdnParams
) -> tuple[DeltaInputs, DeltaShape]:
    decay, strength = (HeadsArg(x, x.stride(0), 1) for x in (a, b))  # read one by one, so never copied
    inputs = DeltaInputs(heads_arg(q), heads_arg(k), heads_arg(v), decay, strength, rule.decay_rate, rule.dt_bias)
    (key_heads, key_size), (heads, value_size) = k.shape[1:], v.shape[1:]
    return inputs, DeltaShape(heads, heads // key_heads, key_size, value_size, triton.next_power_of_2(key_size))


@device_function
def load_rates(x, head):
    return tl.load(x.decay_rate + head), tl.load(x.dt_bias + head)


@device_function
def load_each(x, token, head, live):
    """`a` or `b`."""
    return to_float32(tl.load(x.data + token.to(tl.int64) * x.token_stride + head, live, 0.0))


@device_function
def gates(a, b, rates, live):
    """The logarithm of the state's decay, and the strength of the update. Both are 0 where a token is not live."""
    a += rates[1]
    return tl.where(live, -rates[0] * softplus(a), 0), tl.where(live, sigmoid(b), 0)


@device_function
def unit_scale(x, axis: tl.constexpr):
    """What gives float32 vectors a length of 1."""
    return tl.rsqrt(tl.sum(x * x, axis) + 1e-6)
