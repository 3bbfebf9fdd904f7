"""Simulates the acceptance of draft tokens, for drafters with random weights, which are never right.

The draft model still runs, so its costs are real. The host then replaces its proposal with one that is made from the
known output.
"""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

from benchmarks.common.patching import replace_method
from longstride.engine.engine import Engine
from longstride.engine.speculator import DraftChoice, Speculator
from longstride.speculation.draft_source import lookahead_length
from longstride.speculation.drafters.base import NO_PROPOSAL, Drafter, DraftSamples, Proposal, Proposer
from longstride.speculation.policy.cost_model import CostModel
from longstride.speculation.policy.policy import SpeculationPolicy

_KEY_LENGTH = 4  # this many first tokens tell random prompts apart


class KnownOutputs:
    """Holds the sequences that plain decoding gave, each with its prompt."""

    def __init__(self, sequences: Sequence[list[int]]) -> None:
        self._sequences = {tuple(sequence[:_KEY_LENGTH]): sequence for sequence in sequences}

    def next_tokens(self, token_ids: Sequence[int], num_drafts: int) -> list[int]:
        """Returns a lookahead's worth of the tokens that follow the start of a sequence. Past its end come zeros."""
        num_tokens = lookahead_length(num_drafts)
        sequence = self._sequences[tuple(token_ids[:_KEY_LENGTH])]
        following = sequence[len(token_ids) : len(token_ids) + num_tokens]
        return following + [0] * (num_tokens - len(following))


def fixed_acceptance(drafter: Drafter, known: KnownOutputs, num_right: int) -> AbstractContextManager[None]:
    """Makes every draft token right but one in `num_right` + 1, so that each round after the first accepts as many."""

    def propose(token_ids: Sequence[int], _samples: DraftSamples | None) -> Proposal:
        next_ids = []
        for position, token_id in enumerate(known.next_tokens(token_ids, drafter.max_drafts), len(token_ids)):
            is_right = position % (num_right + 1) > 0
            next_ids.append(token_id if is_right else _wrong(token_id))
        return _proposal(next_ids, drafter.max_drafts, log_odds=0.0)

    return _use_proposer(drafter, propose)


def random_acceptance(
    drafter: Drafter, known: KnownOutputs, min_confidence: float, max_confidence: float
) -> AbstractContextManager[None]:
    """Draws a confidence for each proposal from a range, and makes each of its draft tokens right that often."""
    rng = random.Random(0)

    def propose(token_ids: Sequence[int], samples: DraftSamples | None) -> Proposal:
        if samples is None:
            return NO_PROPOSAL  # the draft model did not run

        confidence = rng.uniform(min_confidence, max_confidence)
        next_ids = []
        for token_id in known.next_tokens(token_ids, drafter.num_drafts):
            is_right = rng.random() <= confidence
            next_ids.append(token_id if is_right else _wrong(token_id))
        return _proposal(next_ids, drafter.num_drafts, log_odds=math.log(confidence / (1 - confidence)))

    return _use_proposer(drafter, propose)


def drafter_of(engine: Engine) -> Drafter:
    assert engine.speculator
    return engine.speculator.drafter


def reset_policy(engine: Engine, drafter: Drafter, *, adaptive: bool, costs: CostModel | None = None) -> None:
    """Gives an idle engine a policy that knows only `costs`, or nothing, and saves nothing in the user's cache.

    It also restarts the counts of `accept_length`.
    """
    runs_ahead = engine.runner.kernels.max_batches_in_flight > 1
    policy = SpeculationPolicy(costs or CostModel(), adaptive=adaptive, runs_ahead=runs_ahead)
    engine.scheduler.speculator = Speculator(drafter, policy, engine.capacity)


def accept_length(engine: Engine) -> float:
    """Returns the mean tokens that a request has had from a decode step."""
    stats = engine.stats()
    return stats.num_spec_tokens / stats.num_spec_rounds


def _proposal(next_ids: list[int], num_drafts: int, log_odds: float) -> Proposal:
    """The lookahead only carries the tokens. It claims no confidence, so a policy that runs ahead must forecast."""
    lookahead = Proposal(next_ids, [-math.inf for _ in next_ids])
    return Proposal(next_ids[:num_drafts], [log_odds for _ in range(num_drafts)], lookahead=lookahead)


@contextmanager
def _use_proposer(drafter: Drafter, propose: Proposer) -> Iterator[None]:
    """Also keeps the device from falling back on the draft model's tokens where a lookahead has gone wrong."""
    choose = Speculator.choose

    def choose_lookaheads(*arguments: Any) -> DraftChoice:
        choice = choose(*arguments)
        for request, source in choice.drafts.items():
            if source.lookahead:
                choice.drafts[request] = source._replace(num_model_drafts=0)
        return choice

    with replace_method(drafter.new_proposer, lambda: propose), patch.object(Speculator, "choose", choose_lookaheads):
        yield


def _wrong(token_id: int) -> int:
    return token_id ^ 1
