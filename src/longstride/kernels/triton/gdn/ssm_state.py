"""The memory order of one head's SSM state, and its loads and stores.

The state is stored transposed, in the order of the tensor cores' accumulator fragments, so that no value moves between
threads on its way in or out. A head is [head_v_dim / 16, head_k_dim / 8, 128]: fragments of 16 value dimensions by 8
key dimensions. Within a fragment, value dimension 8h + r and key dimension 2c + e lie at 16r + 4c + 2h + e.
"""

import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.primitives import device_function, load_before_wait

_FRAGMENT_V = tl.constexpr(16)
_FRAGMENT_K = tl.constexpr(8)
_FRAGMENT_SIZE = tl.constexpr(128)


def unpack_ssm_state(ssm_state: Tensor) -> Tensor:
    """Returns stored states [..., head_k_dim, head_v_dim] in the order that this shape implies."""
    head_k_dim, head_v_dim = ssm_state.shape[-2:]
    num_v_fragments = head_v_dim // _FRAGMENT_V.value
    num_k_fragments = head_k_dim // _FRAGMENT_K.value
    # The axes are: head, v fragment, k fragment, r, c, h, e.
    fragments = ssm_state.reshape(-1, num_v_fragments, num_k_fragments, 8, 4, 2, 2)
    # They become: head, (k fragment, c, e), (v fragment, h, r).
    return fragments.permute(0, 2, 4, 6, 1, 5, 3).reshape(ssm_state.shape)


@device_function
def load_ssm_state(
    state_ptr,
    start_v,
    has_state,
    HEAD_K_DIM: tl.constexpr,
    HEAD_V_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """Loads a [BLOCK_V, BLOCK_K] tile of a head's state from value dimension `start_v` on, or zeros if it has none."""
    ptrs, mask = _fragment_ptrs(state_ptr, start_v, HEAD_K_DIM, HEAD_V_DIM, BLOCK_K, BLOCK_V)
    fragments = load_before_wait(ptrs, tl.where(has_state, mask, False), 0.0)
    # The axes are: k fragment, v fragment, r, c, h, e.
    fragments = tl.reshape(fragments, (BLOCK_K // _FRAGMENT_K, BLOCK_V // _FRAGMENT_V, 8, 4, 2, 2))
    return tl.reshape(tl.permute(fragments, (1, 4, 2, 0, 3, 5)), (BLOCK_V, BLOCK_K))


@device_function
def store_ssm_state(state_ptr, start_v, state, HEAD_K_DIM: tl.constexpr, HEAD_V_DIM: tl.constexpr):
    """Stores a [BLOCK_V, BLOCK_K] tile of a head's state from value dimension `start_v` on."""
    BLOCK_V: tl.constexpr = state.shape[0]
    BLOCK_K: tl.constexpr = state.shape[1]
    NUM_V_FRAGMENTS: tl.constexpr = BLOCK_V // _FRAGMENT_V
    NUM_K_FRAGMENTS: tl.constexpr = BLOCK_K // _FRAGMENT_K
    ptrs, mask = _fragment_ptrs(state_ptr, start_v, HEAD_K_DIM, HEAD_V_DIM, BLOCK_K, BLOCK_V)
    # The axes are: v fragment, h, r, k fragment, c, e.
    fragments = tl.reshape(state, (NUM_V_FRAGMENTS, 2, 8, NUM_K_FRAGMENTS, 4, 2))
    fragments = tl.permute(fragments, (3, 0, 2, 4, 1, 5))
    tl.store(ptrs, tl.reshape(fragments, (NUM_K_FRAGMENTS, NUM_V_FRAGMENTS, _FRAGMENT_SIZE)), mask)


@device_function
def _fragment_ptrs(
    state_ptr,
    start_v,
    HEAD_K_DIM: tl.constexpr,
    HEAD_V_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """Returns the pointers to a tile's fragments, as [k fragments, v fragments, 128], and their mask.

    Triton spreads warps along the middle axis first, and a tensor core's accumulator spreads them along v.
    """
    v_fragment = start_v // _FRAGMENT_V + tl.arange(0, BLOCK_V // _FRAGMENT_V)[None, :, None]
    k_fragment = tl.arange(0, BLOCK_K // _FRAGMENT_K)[:, None, None]
    offsets = v_fragment * (_FRAGMENT_V * HEAD_K_DIM) + tl.arange(0, _FRAGMENT_SIZE)[None, None, :]
    ptrs = state_ptr + offsets + k_fragment * _FRAGMENT_SIZE
    mask = (k_fragment < HEAD_K_DIM // _FRAGMENT_K) & (v_fragment < HEAD_V_DIM // _FRAGMENT_V)
    return ptrs, mask
