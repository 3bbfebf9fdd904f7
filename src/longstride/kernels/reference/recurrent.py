"""The recurrence that Gated DeltaNet and Mamba-2 share, a token at a time in both prefill and decode."""

from collections.abc import Callable

import torch
from torch import Tensor

from longstride.kernels.layout import Layout, Row
from longstride.kernels.reference.common import iterate_rows


def scan(
    q: Tensor,
    k: Tensor,
    decay: Tensor,
    compute_value: Callable[[int, Tensor], Tensor],
    ssm_state: Tensor,
    buffered_updates: Tensor,
    layout: Layout,
) -> Tensor:
    """Decays the state, adds outer(k, compute_value(token, state)) and reads it with q."""
    _, num_heads, head_k_dim, head_v_dim = ssm_state.shape
    output = torch.zeros(len(q), num_heads, head_v_dim)
    for row, tokens in iterate_rows(layout):
        state = initial_state(ssm_state, row)

        # The updates of the previous row's accepted draft tokens are not in the state yet.
        updates = torch.unflatten(buffered_updates[row.slot], 1, (num_heads, -1))
        for update in updates[: row.num_accepted]:
            old_k, old_value, old_decay = update.split_with_sizes([head_k_dim, head_v_dim, 1], 1)
            state = state * old_decay[:, None] + _outer(old_k, old_value)

        first_draft = tokens.stop - row.num_drafts
        for token in range(tokens.start, tokens.stop):
            state = state * decay[token, :, None, None]
            value = compute_value(token, state)
            state = state + _outer(k[token], value)
            output[token] = read_state(state, q[token])

            if token < first_draft:
                ssm_state[row.slot] = state
            else:
                updates[token - first_draft] = torch.cat([k[token], value, decay[token, :, None]], dim=1)
    return output


def initial_state(states: Tensor, row: Row) -> Tensor:
    state = states[row.slot]
    return state if row.position > 0 else torch.zeros_like(state)


def read_state(state: Tensor, k: Tensor) -> Tensor:
    """Returns each head's k @ state."""
    return torch.einsum("hk,hkv->hv", k, state)


def _outer(k: Tensor, v: Tensor) -> Tensor:
    """Returns each head's outer product."""
    return k[:, :, None] * v[:, None]
