"""A learned drafter, with n-gram matches mixed in where they are surer."""

import math
from collections.abc import Callable
from itertools import accumulate
from operator import mul

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from longstride.cache.storage import Cache
from longstride.kernels.interface import Kernels
from longstride.kernels.layout import Layout
from longstride.models.layers import Step
from longstride.speculation.calibration import Record
from longstride.speculation.drafter import NO_CHAIN, Chain, Drafter, DraftStep, Proposer
from longstride.speculation.ngram import Ngram

TINY = 1e-9

Guesses = list[tuple[int, float]]  # tokens, each with its chance if those before it are right


class Mixed(Drafter):
    """Only the host's choice of a chain differs. Matches are also offered while the draft step rests."""

    has_step = True

    def __init__(self, learned: Drafter) -> None:
        self.learned, self._ngram = learned, Ngram(learned.drafts)
        self.algorithm, self.drafts, self.by_position = learned.algorithm, learned.drafts, learned.by_position
        self._learned_record, self._ngram_record = Record.new_shared(), Record.new_shared()

    def proposer(self) -> Proposer:
        learned = _Scored(self.learned.proposer(), Record(self._learned_record))
        matched = _Scored(self._ngram.proposer(), Record(self._ngram_record))

        def propose(tokens: list[int], records: NDArray[np.void] | None) -> Chain:
            learned.advance(tokens, records)
            matched.advance(tokens, None)
            if records is None:  # the draft step rests under load, when the host has no time to spare
                return matched.chain
            mixed = mix(own := learned.guesses(), matched.guesses())
            odds = np.array([math.log((chance + TINY) / (1 - chance + TINY)) for _, chance in mixed])
            return Chain([token for token, _ in mixed], odds, list(accumulate((chance for _, chance in own), mul)))

        return propose

    def allocate(self, kernels: Kernels, tokens: int) -> None:
        self.learned.allocate(kernels, tokens)

    def tap(self, layer: int, stream: Tensor, step: Step) -> None:
        self.learned.tap(layer, stream, step)

    def observe(self, kernels: Kernels, layout: Layout, cache: Cache) -> None:
        self.learned.observe(kernels, layout, cache)

    def plan_step(self, work: DraftStep) -> Callable[[], None]:
        return self.learned.plan_step(work)


class _Scored:
    """One source of a request's chains. It is scored whether or not they are chosen, so that sources compare."""

    def __init__(self, propose: Proposer, record: Record) -> None:
        self._propose, self._record = propose, record
        self.chain, self._length = NO_CHAIN, 0

    def advance(self, tokens: list[int], records: NDArray[np.void] | None) -> None:
        self._record.learn(self.chain, tokens[self._length :])
        self.chain, self._length = self._propose(tokens, records), len(tokens)

    def guesses(self) -> Guesses:
        return list(zip(self.chain.tokens, map(self._record.chance, self.chain.odds.tolist()), strict=True))


def mix(first: Guesses, second: Guesses) -> Guesses:
    """What they agree on, which is then surer than either says, and from there the one that promises more tokens."""
    agreed: Guesses = []
    for place, ((token, p), (other, q)) in enumerate(zip(first, second, strict=False)):
        if token != other:
            not_both = 1 - p * q + TINY
            rests = (
                [(token, p * (1 - q) / not_both), *first[place + 1 :]],
                [(other, q * (1 - p) / not_both), *second[place + 1 :]],
            )
            return agreed + max(rests, key=_expected_tokens)
        agreed.append((token, 1 - (1 - p) * (1 - q)))
    return agreed + max(first, second, key=len)[len(agreed) :]


def _expected_tokens(guesses: Guesses) -> float:
    expected = 0.0
    for _, chance in reversed(guesses):
        expected = chance * (1 + expected)
    return expected
