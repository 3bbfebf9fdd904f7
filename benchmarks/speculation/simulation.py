"""Simulates the acceptance of draft tokens, for drafters with random weights, which are never right.

The draft model still runs, so its costs are real. The host then replaces its proposal with one that is made from the
known output.
"""

import math
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager

from benchmarks.common.patching import replace_method
from longstride.engine.engine import Engine
from longstride.engine.speculator import Speculator
from longstride.speculation.drafters.base import NO_PROPOSAL, Drafter, DraftSamples, Proposal, Proposer
from longstride.speculation.policy.cost_model import CostModel
from longstride.speculation.policy.policy import SpeculationPolicy

_KEY_LENGTH = 4  # this many first tokens tell random prompts apart


class KnownOutputs:
    """Holds the sequences that plain decoding gave, each with its prompt."""

    def __init__(self, sequences: Sequence[list[int]]) -> None:
        self._sequences = {tuple(sequence[:_KEY_LENGTH]): sequence for sequence in sequences}

    def next_tokens(self, token_ids: Sequence[int], num_tokens: int) -> list[int]:
        """Returns the tokens that follow the start of a sequence. Past its end they are zeros."""
        sequence = self._sequences[tuple(token_ids[:_KEY_LENGTH])]
        following = sequence[len(token_ids) : len(token_ids) + num_tokens]
        return following + [0] * (num_tokens - len(following))


def fixed_acceptance(drafter: Drafter, known: KnownOutputs, num_right: int) -> AbstractContextManager[object]:
    """Makes exactly the first `num_right` draft tokens of each proposal right."""

    def propose(token_ids: Sequence[int], _samples: DraftSamples | None) -> Proposal:
        drafts = known.next_tokens(token_ids, drafter.max_drafts)
        drafts[num_right:] = [_wrong(token_id) for token_id in drafts[num_right:]]
        return Proposal(drafts, log_odds=[0.0] * len(drafts))

    return _use_proposer(drafter, propose)


def random_acceptance(
    drafter: Drafter, known: KnownOutputs, min_confidence: float, max_confidence: float
) -> AbstractContextManager[object]:
    """Draws a confidence for each proposal from a range, and makes each of its draft tokens right that often."""
    rng = random.Random(0)

    def propose(token_ids: Sequence[int], samples: DraftSamples | None) -> Proposal:
        if samples is None:
            return NO_PROPOSAL  # the draft model did not run

        confidence = rng.uniform(min_confidence, max_confidence)
        drafts = []
        for token_id in known.next_tokens(token_ids, drafter.num_drafts):
            is_right = rng.random() <= confidence
            drafts.append(token_id if is_right else _wrong(token_id))

        log_odds = math.log(confidence / (1 - confidence))
        return Proposal(drafts, [log_odds] * len(drafts))

    return _use_proposer(drafter, propose)


def drafter_of(engine: Engine) -> Drafter:
    assert engine.speculator
    return engine.speculator.drafter


def reset_policy(engine: Engine, drafter: Drafter, *, adaptive: bool, costs: CostModel | None = None) -> None:
    """Gives an idle engine a policy that knows only `costs`, or nothing, and saves nothing in the user's cache.

    It also restarts the counts of `accept_length`.
    """
    policy = SpeculationPolicy(costs or CostModel(), adaptive=adaptive)
    engine.scheduler.speculator = Speculator(drafter, policy, engine.capacity)


def accept_length(engine: Engine) -> float:
    """Returns the mean tokens that a request has had from a decode step."""
    stats = engine.stats()
    return stats.num_spec_tokens / stats.num_spec_rounds


def _use_proposer(drafter: Drafter, propose: Proposer) -> AbstractContextManager[object]:
    return replace_method(drafter.new_proposer, lambda: propose)


def _wrong(token_id: int) -> int:
    return token_id ^ 1
