"""The sampler's Gumbel noise: a hash of the seed, the position and the token id.

It draws the same integers as `longstride.kernels.sampling.gumbel_noise`.
"""

import triton.language as tl

from longstride.kernels.triton.primitives import device_function
from longstride.kernels.triton.sampling.records import load_param


@device_function
def gumbel_noise(params_ptr, slot, position, token_ids):
    """Returns the noise of some token ids at the position being sampled."""
    seed_low = load_param(params_ptr, slot, "seed_low")
    seed_high = load_param(params_ptr, slot, "seed_high")
    counter = position.to(tl.uint32)
    first_key = _mix(_mix(_mix(counter + 0x9E3779B9) ^ seed_low) + seed_high)
    second_key = _mix(_mix(first_key ^ seed_high) + counter) ^ seed_low

    bits = _mix(_mix(token_ids.to(tl.uint32) + first_key) ^ second_key)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23
    return -tl.log(-tl.log(uniform))


@device_function
def _mix(x):
    """Scrambles 32-bit words with MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
