"""What the engine asks of a drafter."""

import math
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
from longstride.models.layers import ForwardContext

Floats = NDArray[np.float64]
DraftSamples = NDArray[np.void]

# A drafter's scores are flatter than the target's by its own doubt, which the noise that they share does not resolve.
COOLING = 0.7  # so it samples at this share of the temperature


class Proposal(NamedTuple):
    """Guesses at a request's next tokens."""

    tokens: list[int]
    log_odds: Sequence[float]  # the drafter's log-odds that each is right if those before it are
    unmixed: list[float] | None = None  # the survivals of the draft step's own chain, if this may be another


NO_PROPOSAL = Proposal([], ())

# One request's source of chains. It gets the request's tokens, and its `sampling.SAMPLE` records if a draft step ran.
Proposer = Callable[[list[int], NDArray[np.void] | None], Proposal]


@dataclass(frozen=True)
class DraftStep:
    """The fixed buffers of the draft step for up to `requests.max_rows` requests."""

    kernels: Kernels
    cache: Cache
    requests: Layout  # the host stages their slots and prompt lengths; their anchors are known only on the device
    settings: Tensor  # each slot's own, so that drafts share the target's noise
    samples: Tensor  # [requests * drafts, record]

    def new_layout(self, length: int) -> Layout:
        tokens = self.requests.max_rows * length
        return Layout(tokens, tokens, self.requests.sequences)

    def stage(self, layout: Layout, shift: int, length: int = 1, outputs: int = 1, fill: int = -1) -> None:
        self.kernels.prepare_draft_rows(self.requests.rows, layout, shift, length, outputs, fill)
        self.kernels.prepare_metadata(layout)


class Drafter(ABC):
    """A drafter with weights sees every step of the target, and has a step of its own. Both are captured.

    Its step runs straight after the target's, before the host has seen what that accepted. It may write keys, values
    and tokens at the anchor and the `drafts` positions after it.
    """

    algorithm: str
    num_drafts: int  # in each chain of its own
    has_draft_model = False
    cache_spec: CacheSpec | None = None  # the target's layers and then its own, if it has any
    by_position = False  # whether its step orders records by place in the chain, and not by request

    @property
    def max_drafts(self) -> int:
        """The most drafts that it may propose."""
        return self.num_drafts

    @abstractmethod
    def proposer(self) -> Proposer: ...

    def allocate(self, kernels: Kernels, tokens: int) -> None:  # noqa: B027
        """Makes the buffers for steps of up to that many tokens."""

    def on_hidden_state(self, layer: int, stream: Callable[[], Tensor], step: ForwardContext) -> None:  # noqa: B027
        """The target's `HiddenStateHook`."""

    def observe(self, kernels: Kernels, layout: Layout, cache: Cache) -> None:  # noqa: B027
        """Ends the target's step, after `Kernels.accept_drafts`."""

    def plan_step(self, work: DraftStep) -> Callable[[], None]:
        """Makes what one tier needs, and returns its step, which fills `work.samples`."""
        raise NotImplementedError


def propose_sampled(tokens: list[int], records: NDArray[np.void] | None) -> Proposal:
    return NO_PROPOSAL if records is None else Proposal(records["token"].tolist(), sampled_odds(records))


def sampled_odds(records: NDArray[np.void]) -> list[float]:
    """A sampled chain is trusted as far as the drafter found each token likely."""
    return [x - math.log(-math.expm1(x)) if x < -1e-4 else 9.2 for x in records["logprob"].tolist()]
