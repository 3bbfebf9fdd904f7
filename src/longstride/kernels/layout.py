"""The geometry of one ragged step, held in fixed buffers on the device.

A step is a flat run of tokens. Each request in it owns one *row* of consecutive tokens, and one *slot*, which is its
index in every per-request table. A *tier* is a number of tokens for which a step is captured; smaller steps are padded.

As in vLLM, the slot mapping gives each token's place in the KV cache: page * page_size + position % page_size. With
decode context parallelism (DCP), rank position % dcp_size holds a token, as if its position were position // dcp_size.
"""

import math
from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NUM_ROPE_AXES = 3  # of M-RoPE: time, height and width

# A row's `num_accepted` while its slot's previous row is in flight. Its position then assumes that none is accepted,
# until `DraftingOps.prepare_verify_rows` corrects both.
UNKNOWN_ACCEPTED = -1


class Row(NamedTuple):
    """One request's tokens in a step. A prefill row lies wholly inside the prompt, and a decode row wholly after it."""

    slot: int
    position: int  # of its first token
    length: int
    prompt_length: int
    num_outputs: int  # how many of its last tokens need logits
    num_drafts: int = 0  # how many of its last tokens are draft tokens; only in a decode row, and never all of it
    num_accepted: int = 0  # the accepted draft tokens of the slot's previous row, which lie just before `position`


PADDING = Row(slot=-1, position=0, length=0, prompt_length=0, num_outputs=0)


class Sequences:
    """The tokens and the page table of every slot. They outlive a step, and all tiers share them."""

    def __init__(
        self,
        num_slots: int,
        max_model_len: int,
        page_size: int,
        device: torch.device,
        dcp_rank: int = 0,
        dcp_size: int = 1,
        max_rows: int | None = None,
    ) -> None:
        self.num_slots = num_slots
        self.max_rows = max_rows or num_slots  # of one step
        self.max_model_len = max_model_len
        self.page_size = page_size
        self.dcp_rank = dcp_rank
        self.dcp_size = dcp_size

        # The host writes the prompt and the sampler appends to it, so a step never waits for the host to see a token.
        self.tokens = torch.empty(num_slots, max_model_len, dtype=torch.int32, device=device)

        pages_per_slot = math.ceil(max_model_len / (page_size * dcp_size))
        self.page_table = torch.zeros(num_slots, pages_per_slot, dtype=torch.int32, device=device)

        # `DraftingOps.accept_drafts` writes the position of each slot's newest token, and the index in the step of the
        # token before it.
        self.anchors = torch.zeros(num_slots, 2, dtype=torch.int32, device=device)

        # With M-RoPE an image takes fewer positions than tokens. This is added to each position of a slot.
        self.rope_offsets = torch.zeros(num_slots, dtype=torch.int32, device=device)


class ImageBuffers(NamedTuple):
    """The images of a step, which the host writes. In a step with none, the indices are -1 and the offsets are 0."""

    overlay: Tensor  # float32 [rows, hidden_size]: the embeddings of image tokens
    indices: Tensor  # [tokens]: each token's row of `overlay`, or -1 for text
    next_indices: Tensor  # [tokens]: the same for the token that follows each
    rope_offsets: Tensor  # [tokens, NUM_ROPE_AXES]: what M-RoPE adds to a position, beyond the slot's offset

    def narrow(self, max_tokens: int) -> "ImageBuffers":
        """Returns the views that a smaller tier reads."""
        tokens = slice(max_tokens)
        return ImageBuffers(self.overlay, self.indices[tokens], self.next_indices[tokens], self.rope_offsets[tokens])


class Layout:
    """One tier's metadata buffers, all int32. The host uploads `rows`, and `Kernels.prepare_metadata` derives the rest.

    Real rows, tokens and outputs come first, and padding follows. A step holds at most `max_outputs` outputs, and at
    most as many decode tokens. It may hold no row at all.
    """

    def __init__(self, max_tokens: int, max_outputs: int, sequences: Sequences) -> None:
        def buffer(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=sequences.tokens.device)

        self.sequences = sequences
        self.max_tokens = max_tokens
        self.max_rows = min(max_tokens, sequences.max_rows)
        self.max_outputs = min(max_tokens, max_outputs)

        self.rows = buffer(len(Row._fields), self.max_rows)  # [field of Row, row]

        self.num_rows = buffer(1)
        self.num_tokens = buffer(1)
        self.num_outputs = buffer(1)
        self.query_start_loc = buffer(self.max_rows)  # the index of each row's first token; padding: num_tokens
        self.token_row = buffer(max_tokens)  # the index of each token's row; padding: -1
        self.positions = buffer(max_tokens)  # padding: 0
        self.input_ids = buffer(max_tokens)  # padding: 0
        self.slot_mapping = buffer(max_tokens)  # padding, and a token that another rank holds: -1
        self.logits_indices = buffer(self.max_outputs)  # the index of each output's token; padding: -1

        self.next_token_ids = buffer(max_tokens)  # written by `DraftingOps.accept_drafts`
        self.anchor_indices = buffer(self.max_rows)  # written by `DraftingOps.prepare_draft_rows`
        self.is_decode_only = False  # a promise of no prefill row, with which a back end may leave out kernels
        self.images: ImageBuffers | None = None  # set in the target's steps, if it has a vision tower
        self.lora_indices: Tensor | None = None  # [tokens], from the host; set in the steps that apply adapters
        self.backend_metadata: Any = None  # more fixed buffers, which a back end's `prepare_metadata` may add

    def encode(self, rows: Sequence[Row]) -> NDArray[np.int32]:
        """Returns the contents of `self.rows` for a step of these rows."""
        fields = list(chain.from_iterable(rows))
        fields += PADDING * (self.max_rows - len(rows))
        return np.ndarray((len(PADDING), self.max_rows), np.int32, array("i", fields), order="F")
