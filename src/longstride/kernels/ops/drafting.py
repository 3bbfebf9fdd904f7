"""The optional op set of speculative decoding. An input or `out` may be float32 or of the activations' type."""

from abc import abstractmethod
from enum import IntEnum

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels


class ElementwiseOp(IntEnum):
    """A function that `DraftingOps.elementwise` computes from its inputs a, b and c."""

    COPY = 0  # a
    TANH = 1  # tanh(a)
    PRODUCT = 2  # a * b
    GATE = 3  # sigmoid(a) * b
    BLEND = 4  # sigmoid(a) * b + (1 - sigmoid(a)) * tanh(c)
    SWIGLU = 5  # silu(a) * b


class DraftSourceColumn(IntEnum):
    """The int32 columns that tell `DraftingOps.prepare_verify_rows` where a row's draft tokens come from."""

    NUM_MODEL_DRAFTS = 0  # that the latest draft step has sampled for its slot
    FIRST_SAMPLE = 1  # the index of the first one's record
    SAMPLE_STRIDE = 2  # the distance from each of those records to the next
    LOOKAHEAD = 3  # this column and all later ones: the tokens that the host expects, or -1


class DraftingOps(Kernels):
    """A back end that can verify draft tokens and run draft models."""

    @abstractmethod
    def prepare_verify_rows(self, draft_sources: Tensor, samples: Tensor, layout: Layout) -> None:
        """Completes `layout.rows`, and writes their draft tokens to the slots' tokens. It precedes `prepare_metadata`.

        A row whose `num_accepted` is UNKNOWN_ACCEPTED has one token before its draft tokens. It moves forward to start
        at its slot's anchor, and the distance becomes its `num_accepted`.

        Each row with draft tokens reads its row of the contiguous `draft_sources`. The lookahead there begins at the
        position of the token before the draft tokens, as it was before the move. If it equals the slot's tokens up to
        the anchor, it supplies all the draft tokens. If not, the draft model's come first, from `samples`, and the
        lookahead supplies only the later positions. A draft token of -1 leaves the slot's token as it is.
        """

    @abstractmethod
    def accept_drafts(self, samples: Tensor, max_accepted: Tensor, layout: Layout) -> None:
        """Verifies the draft tokens of each row that has outputs and reaches the end of its prompt. Follows `sample`.

        Draft tokens are accepted until one differs from the token sampled for its position, and row r accepts at most
        `max_accepted[r]`. The token sampled after the last accepted one (the bonus token) is the *anchor*. It is
        written to the slot's tokens, and its place to `sequences.anchors`. Then, in every row, `layout.next_token_ids`
        gets the slot's token that follows each token.
        """

    @abstractmethod
    def prepare_draft_rows(
        self, rows: Tensor, layout: Layout, offset: int, length: int, num_outputs: int, fill_token: int = -1
    ) -> None:
        """Fills `layout.rows` on the device: for each of `rows`, one of `length` that starts `offset` after its anchor.

        `rows` is contiguous and encoded like `layout.rows`, with at most as many rows. Only its slots and prompt
        lengths are read. `layout.anchor_indices` gets the token index stored with each anchor. Unless `fill_token` is
        -1, it replaces each new row's tokens after the first.
        """

    @abstractmethod
    def elementwise(self, op: ElementwiseOp, inputs: tuple[Tensor, ...], num_tokens: Tensor, out: Tensor) -> None:
        """Writes `op` of one to three matrices that are shaped like `out`, which may be one of them."""

    @abstractmethod
    def dynamic_conv1d(
        self, x: Tensor, base_weight: Tensor, dynamic_weight: Tensor, layout: Layout, out: Tensor, accumulate: bool
    ) -> None:
        """Writes, or adds to `out`, a causal convolution that stays inside each row and whose weights vary by token.

        The input i tokens back has the weight base_weight[i, channel] + dynamic_weight[token, i, the channel's group].
        `base_weight` is contiguous float32 [kernel_size, channels], and `dynamic_weight` is [tokens, kernel_size *
        groups]. A group is a run of consecutive channels.
        """

    @abstractmethod
    def scatter_logits(self, scores: Tensor, token_ids: Tensor, num_rows: Tensor, vocab_size: int) -> Tensor:
        """Returns [rows, vocab_size] logits: the float32 `scores` at the distinct int32 `token_ids`, -inf elsewhere."""

    def sample_from_subset(
        self,
        logits: Tensor,
        token_ids: Tensor | None,
        vocab_size: int,
        sampling_records: Tensor,
        samples: Tensor,
        layout: Layout,
    ) -> None:
        """Runs `sample` after the prompt. If ascending int32 `token_ids` are given, they name the logits' columns."""
        if token_ids is not None:
            logits = self.scatter_logits(logits, token_ids.expand_as(logits), layout.num_outputs, vocab_size)
        self.sample(logits, sampling_records, samples, layout)
