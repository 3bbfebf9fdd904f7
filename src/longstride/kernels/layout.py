"""The geometry of one ragged step, held in fixed buffers on the device.

A step is a flat run of tokens. Each request in it owns one *row* of consecutive tokens, and one *slot*: its index in
every per-request table. A *cell* is the place of one token in the KV cache: page * page_size + position % page_size.
Where ranks split the cache, rank position % shards holds a token, at the cell of position // shards.
"""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray


class Row(NamedTuple):
    """One request's share of a step. It lies wholly inside the prompt, or wholly after it (a *generated* row)."""

    slot: int
    position: int  # of its first token
    length: int
    prompt_length: int
    num_outputs: int  # how many of its last tokens need logits
    num_drafts: int = 0  # how many of its last tokens are guesses; only in a generated row, and never all of it
    num_accepted: int = 0  # how many drafts of the slot's previous row proved right; they lie just before `position`

    def with_drafts(self, drafts: int) -> "Row":
        slot, position, length, prompt_length, outputs, before, accepted = self
        return Row(slot, position, length + drafts - before, prompt_length, outputs + drafts - before, drafts, accepted)


PADDING = Row(slot=-1, position=0, length=0, prompt_length=0, num_outputs=0)


class Sequences:
    """The tokens and pages of every slot. They outlive a step, and all tiers share them."""

    def __init__(
        self, slots: int, context: int, page_size: int, device: torch.device, shard: int = 0, shards: int = 1
    ) -> None:
        self.slots = slots
        self.max_model_len = context
        self.page_size = page_size
        self.dcp_rank, self.dcp_size = shard, shards
        # The host writes the prompt and the sampler appends to it, so a step never waits for the host to see a token.
        self.tokens = torch.empty(slots, context, dtype=torch.int32, device=device)
        self.page_table = torch.zeros(slots, -(-context // (page_size * shards)), dtype=torch.int32, device=device)
        # From `Kernels.accept_drafts`: the position of each slot's newest token, and the index in the step of the one before.
        self.anchors = torch.zeros(slots, 2, dtype=torch.int32, device=device)


class Layout:
    """One token tier's buffers, all int32. The host stages `rows`, and `Kernels.prepare_metadata` derives the rest from it.

    Live rows, tokens and outputs come first and padding follows. A step holds at most `max_outputs` outputs, and at
    most as many generated tokens. It may hold no row at all.
    """

    def __init__(self, max_tokens: int, max_outputs: int, sequences: Sequences) -> None:
        def buffer(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=sequences.tokens.device)

        self.sequences = sequences
        self.max_tokens = max_tokens
        self.max_rows = min(max_tokens, sequences.slots)
        self.max_outputs = min(max_tokens, max_outputs)

        self.rows = buffer(len(Row._fields), self.max_rows)  # one line for each field of `Row`

        self.num_rows, self.num_tokens, self.num_outputs = buffer(1), buffer(1), buffer(1)
        self.query_start_loc = buffer(self.max_rows)  # padding: the number of live tokens
        self.token_row = buffer(max_tokens)  # padding: -1
        self.positions = buffer(max_tokens)  # padding: 0
        self.input_ids = buffer(max_tokens)  # padding: 0
        self.slot_mapping = buffer(max_tokens)  # padding, and another rank's token: -1
        self.logits_indices = buffer(self.max_outputs)  # the index in the step of each output's token; padding: -1
        self.next_token_ids = buffer(max_tokens)  # from `Kernels.accept_drafts`
        self.anchor_indices = buffer(self.max_rows)  # from `Kernels.prepare_draft_rows`
        self.backend_metadata: Any = None  # more fixed buffers, from a back end's `prepare_metadata`

    def encode(self, rows: Sequence[Row]) -> NDArray[np.int32]:
        """The contents of `self.rows` for a step of these rows."""
        fields = [*chain.from_iterable(rows), *PADDING * (self.max_rows - len(rows))]
        return np.ndarray((len(PADDING), self.max_rows), np.int32, array("i", fields), order="F")
