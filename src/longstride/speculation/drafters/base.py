"""The interface between the engine and a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from longstride.cache.storage import Cache, CacheSpec
from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import DraftingOps
from longstride.kernels.weights import Weight
from longstride.models.layers.base import ForwardContext
from longstride.speculation.log_odds import logprob_to_log_odds

Floats = NDArray[np.float64]
DraftSamples = NDArray[np.void]  # the draft step's output for one request: a SAMPLE_RECORD for each draft token

# A drafter samples at this fraction of the request's temperature. Its logits are flatter than the target's by its own
# uncertainty, which the sampling noise that they share does not resolve.
DRAFT_TEMPERATURE_SCALE = 0.7


class Proposal(NamedTuple):
    """The draft tokens for one request, in order."""

    token_ids: list[int]
    log_odds: Sequence[float]  # the drafter's confidence that each is right if those before it are
    # If n-gram matches are mixed in: the acceptance probabilities that the draft model's tokens would have alone.
    draft_model_probs: Sequence[float] | None = None
    # Tokens from the same position on that need no draft model, `draft_source.lookahead_length` of them. A host that
    # runs a step ahead can still use them once the row in flight has taken the first few.
    lookahead: "Proposal | None" = None


NO_PROPOSAL = Proposal([], ())

# Makes one request's proposals, from all its tokens so far and from its samples if a draft step ran.
Proposer = Callable[[Sequence[int], DraftSamples | None], Proposal]


@dataclass(frozen=True)
class DraftStep:
    """The fixed buffers of one tier of the draft step, which serves up to `requests.max_rows` requests."""

    kernels: Kernels
    cache: Cache
    requests: Layout  # the host uploads their slots and prompt lengths; only the device knows their anchors
    sampling_records: Tensor  # each slot's own, so that draft tokens share the target's sampling noise
    samples: Tensor  # the output: [requests * num_drafts, SAMPLE_RECORD_WORDS]

    def new_layout(self, row_len: int) -> Layout:
        """Returns a layout with room for a row of `row_len` tokens for each request, from its anchor on."""
        max_tokens = self.requests.max_rows * row_len
        layout = Layout(max_tokens, max_tokens, self.requests.sequences)
        layout.is_decode_only = True
        return layout

    def prepare_rows(
        self, layout: Layout, offset: int, row_len: int = 1, num_outputs: int = 1, fill_token: int = -1
    ) -> None:
        """Gives each request a row of `layout` that starts `offset` tokens after its anchor."""
        ops = self.kernels.require(DraftingOps)
        ops.prepare_draft_rows(self.requests.rows, layout, offset, row_len, num_outputs, fill_token)
        ops.prepare_metadata(layout)


class Drafter(ABC):
    """Proposes draft tokens. One without a draft model needs only `new_proposer`.

    A draft model sees every step of the target, and has a step of its own. Both are captured. The draft step runs
    straight after the target's, before the host has seen what that accepted. It may write keys, values and tokens at
    the anchor and the `num_drafts` positions after it.
    """

    algorithm: str
    num_drafts: int  # that one draft step makes for a request
    has_draft_model = False
    lm_head: Weight  # a draft model's; if it is the target's, `DrafterChoice` may replace it with a cheaper copy
    cache_spec: CacheSpec | None = None  # the target's layers followed by the draft model's
    samples_by_position = False  # whether the draft step's samples are [num_drafts, requests], and not the transpose

    @property
    def max_drafts(self) -> int:
        """The most draft tokens in a proposal."""
        return self.num_drafts

    @abstractmethod
    def new_proposer(self) -> Proposer:
        """Returns the proposer for a new request."""

    def allocate(self, kernels: Kernels, max_tokens: int) -> None:  # noqa: B027
        """Allocates the buffers for steps of up to `max_tokens` tokens."""

    def on_hidden_state(self, layer: int, get_hidden_states: Callable[[], Tensor], ctx: ForwardContext) -> None:  # noqa: B027
        """Copies the target's hidden states that the draft model reads. It is the target's `HiddenStateHook`."""

    def write_kv_cache(self, kernels: Kernels, layout: Layout, cache: Cache) -> None:  # noqa: B027
        """Writes the draft model's KV cache for the tokens of the target's step. It follows `accept_drafts`."""

    def build_draft_step(self, step: DraftStep) -> Callable[[], None]:
        """Allocates what one tier needs, and returns the function that fills `step.samples`."""
        raise NotImplementedError


def sampled_log_odds(samples: DraftSamples) -> list[float]:
    """Returns the confidence of a draft model without a confidence head: the probability that it gave each token."""
    return [logprob_to_log_odds(logprob) for logprob in samples["logprob"].tolist()]
