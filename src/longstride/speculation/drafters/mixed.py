"""A learned drafter, with n-gram matches mixed in where they are surer."""

import math
import sys
from collections.abc import Callable
from itertools import cycle

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from longstride.cache.storage import Cache
from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.models.layers import ForwardContext
from longstride.speculation.drafters.base import Drafter, DraftStep, Proposal, Proposer
from longstride.speculation.drafters.ngram import ODDS, Matcher, Ngram, search
from longstride.speculation.policy.calibrator import bounded

RECENT = 2048  # tokens that are searched for a match of a chain's own end
UNLIKELY = 0.15  # once a chain's survival is below this, it gets no more matches
RATE = 0.01

# A guess's log-odds are a + b * (the learned draft's) + c * (the match's). Each case learns its a, b and c from these.
LEARNED_ALONE, MATCH_ALONE, AGREED, LEARNED_OPPOSED, MATCH_OPPOSED = range(5)
PRIORS = ((0.0, 1.0, 0.0), (0.1, 0.0, 1.0), (0.6, 0.9, 0.3), (-0.5, 1.0, -0.45), (-1.3, -0.55, 1.0))


class Mixed(Drafter):
    """Only the host's choice of a chain differs. Matches are also offered while the draft step rests."""

    has_draft_model = True

    def __init__(self, learned: Drafter, drafts: int | None = None) -> None:
        self.learned, self._longest = learned, max(learned.num_drafts, Ngram(drafts).num_drafts)
        self.algorithm, self.num_drafts, self.by_position = learned.algorithm, learned.num_drafts, learned.by_position
        self.cache_spec = learned.cache_spec
        self._weights = [list(prior) for prior in PRIORS]

    @property
    def max_drafts(self) -> int:
        return self._longest

    def proposer(self) -> Proposer:
        return _Mixer(self.learned.proposer(), self._longest, self._weights).propose

    def allocate(self, kernels: Kernels, tokens: int) -> None:
        self.learned.allocate(kernels, tokens)

    def on_hidden_state(self, layer: int, stream: Callable[[], Tensor], step: ForwardContext) -> None:
        self.learned.on_hidden_state(layer, stream, step)

    def observe(self, kernels: Kernels, layout: Layout, cache: Cache) -> None:
        self.learned.observe(kernels, layout, cache)

    def plan_step(self, work: DraftStep) -> Callable[[], None]:
        return self.learned.plan_step(work)


class _Mixer:
    """At each place it takes the likelier of the learned draft and of what follows a match of the text up to there."""

    def __init__(self, learned: Proposer, longest: int, weights: list[list[float]]) -> None:
        self._learned, self._longest, self._weights = learned, longest, weights
        self._matcher = Matcher(longest)
        self._chain: list[int] = []
        self._rated: list[tuple[int, int, int, float, float, float]] = []  # the arguments and result of each `_rate`

    def propose(self, tokens: list[int], records: NDArray[np.void] | None) -> Proposal:
        matcher, size = self._matcher, self._longest
        if self._rated:
            self._learn(tokens[len(matcher.text) :])
        if records is None:
            return matcher.propose(tokens, None)
        matcher.advance(tokens)
        drafts, confidences, _ = self._learned(tokens, records)
        text, length = matcher.text[-RECENT:], matcher.length
        following = cycle(matcher.text[matcher.end : matcher.end + size])
        chain, odds, own, survival = self._chain, [], [], 1.0
        for place in range(size):
            match, matched = (ord(next(following)), ODDS[length]) if length else (-1, 0)
            if place < len(drafts):
                token, learned = drafts[place], bounded(confidences[place])
                case = AGREED if match == token else LEARNED_OPPOSED if length else LEARNED_ALONE
                best = self._rate(place, token, case, learned, matched)
                own.append(survival / (1 + math.exp(-best)))
                if (
                    case == LEARNED_OPPOSED
                    and (other := self._rate(place, match, MATCH_OPPOSED, learned, matched)) > best
                ):
                    token, best, drafts = match, other, []  # the later drafts follow another token
            elif length:
                token, best = match, self._rate(place, match, MATCH_ALONE, 0, matched)
            else:
                break
            chain.append(token)
            odds.append(best)
            survival /= 1 + math.exp(-best)
            if survival < UNLIKELY:
                break
            text += chr(token % sys.maxunicode)
            if token == match:
                length += 1
            else:
                end, length = search(text)
                following = cycle(text[end : end + size])
        return Proposal(chain + drafts[len(chain) :], [*odds, *confidences[len(chain) : len(drafts)]], own)

    def _rate(self, place: int, token: int, case: int, learned: float, matched: float) -> float:
        a, b, c = self._weights[case]
        odds = a + b * learned + c * matched
        self._rated.append((place, token, case, learned, matched, odds))
        return odds

    def _learn(self, came: list[int]) -> None:
        """A step of logistic regression for each guess, taken or not, up to where the chain went wrong."""
        for place, token, case, learned, matched, odds in self._rated:
            if place == len(came) or (place and self._chain[place - 1] != came[place - 1]):
                break
            step, weights = RATE * ((token == came[place]) - 1 / (1 + math.exp(-odds))), self._weights[case]
            weights[0] += step
            weights[1] += step * learned
            weights[2] += step * matched
        self._chain, self._rated = [], []
