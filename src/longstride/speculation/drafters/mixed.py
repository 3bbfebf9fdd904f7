"""A draft model whose proposals are mixed with n-gram matches, token by token, wherever those are likelier.

A match can supply a name that a reduced vocabulary lacks, and can continue where the draft model's tokens end. A small
logistic regression rates both sources. It learns from each in every step, whether or not it was chosen.

A GPU verifies the draft model's tokens before the host has seen them. There only a long match is offered, as a
lookahead, and the device takes it in their place if it has held through the step in between.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle

from torch import Tensor

from longstride.cache.storage import Cache
from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.models.layers.base import ForwardContext
from longstride.speculation.constants import (
    MIX_LEARNING_RATE,
    MIX_MIN_ACCEPT_PROB,
    MIX_MIN_LOOKAHEAD_MATCH_LEN,
    MIX_SEARCH_WINDOW,
)
from longstride.speculation.drafters.base import Drafter, DraftSamples, DraftStep, Proposal, Proposer
from longstride.speculation.drafters.ngram import DEFAULT_NUM_DRAFTS, MATCH_LOG_ODDS, NgramMatcher, find_longest_match
from longstride.speculation.log_odds import clamp_log_odds, sigmoid


@dataclass(slots=True)
class _Weights:
    """A token's log-odds are bias + model * (the draft model's log-odds) + match * (the match's log-odds)."""

    bias: float
    model: float
    match: float


@dataclass(slots=True)
class _Regression:
    """The weights for each way in which the two sources can meet. All requests share them, and start from these."""

    model_alone: _Weights = field(default_factory=lambda: _Weights(bias=0.0, model=1.0, match=0.0))
    match_alone: _Weights = field(default_factory=lambda: _Weights(bias=0.1, model=0.0, match=1.0))
    agreed: _Weights = field(default_factory=lambda: _Weights(bias=0.6, model=0.9, match=0.3))
    model_opposed: _Weights = field(default_factory=lambda: _Weights(bias=-0.5, model=1.0, match=-0.45))
    match_opposed: _Weights = field(default_factory=lambda: _Weights(bias=-1.3, model=-0.55, match=1.0))


# A rated token, kept until its outcome is known: its index in the proposal, its id, the weights that rated it, the
# draft model's and the match's log-odds, and the result. It is a plain tuple since many are made between two steps.
_Rating = tuple[int, int, _Weights, float, float, float]


class MixedDrafter(Drafter):
    """Wraps a draft model, and changes only the host's proposals. Matches continue while the model is switched off."""

    has_draft_model = True

    def __init__(self, draft_model: Drafter, num_drafts: int | None = None) -> None:
        self.draft_model = draft_model
        self.algorithm = draft_model.algorithm
        self.num_drafts = draft_model.num_drafts
        self.cache_spec = draft_model.cache_spec
        self.samples_by_position = draft_model.samples_by_position
        self._max_drafts = max(draft_model.num_drafts, num_drafts or DEFAULT_NUM_DRAFTS)
        self._regression = _Regression()

    @property
    def max_drafts(self) -> int:
        return self._max_drafts

    def new_proposer(self) -> Proposer:
        return _Mixer(self.draft_model.new_proposer(), self._max_drafts, self._regression).propose

    def allocate(self, kernels: Kernels, max_tokens: int) -> None:
        self.draft_model.allocate(kernels, max_tokens)

    def on_hidden_state(self, layer: int, get_hidden_states: Callable[[], Tensor], ctx: ForwardContext) -> None:
        self.draft_model.on_hidden_state(layer, get_hidden_states, ctx)

    def write_kv_cache(self, kernels: Kernels, layout: Layout, cache: Cache) -> None:
        self.draft_model.write_kv_cache(kernels, layout, cache)

    def build_draft_step(self, step: DraftStep) -> Callable[[], None]:
        return self.draft_model.build_draft_step(step)


class _MatchCursor:
    """Follows the longest match of a request's text as draft tokens are appended to it."""

    match_len: int
    next_id: int | None  # the token that follows the match, if there is a match

    def __init__(self, matcher: NgramMatcher, max_drafts: int) -> None:
        self._max_drafts = max_drafts
        self._text = matcher.text[-MIX_SEARCH_WINDOW:]
        self._follow(matcher.text, matcher.match_end, matcher.match_len)

    def append(self, token_id: int) -> None:
        self._text += chr(token_id % sys.maxunicode)
        if token_id == self.next_id:
            self.match_len += 1
            self.next_id = ord(next(self._continuation))
        else:
            match_end, match_len = find_longest_match(self._text)
            self._follow(self._text, match_end, match_len)

    def _follow(self, text: str, match_end: int, match_len: int) -> None:
        self.match_len = match_len
        self._continuation = cycle(text[match_end : match_end + self._max_drafts])
        self.next_id = ord(next(self._continuation)) if match_len else None


class _Mixer:
    """Makes one request's mixed proposals."""

    def __init__(self, propose_from_model: Proposer, max_drafts: int, regression: _Regression) -> None:
        self._propose_from_model = propose_from_model
        self._max_drafts = max_drafts
        self._regression = regression
        self._matcher = NgramMatcher(max_drafts)
        self._mixed_ids: list[int] = []  # of the last proposal
        self._ratings: list[_Rating] = []

    def propose(self, token_ids: Sequence[int], samples: DraftSamples | None) -> Proposal:
        if self._ratings:
            self._learn(new_token_ids=token_ids[len(self._matcher.text) :])
        if samples is None:
            return self._matcher.propose(token_ids, None)
        self._matcher.advance(token_ids)

        mixed = self._mix(self._propose_from_model(token_ids, samples))
        if self._matcher.match_len < MIX_MIN_LOOKAHEAD_MATCH_LEN:
            return mixed
        return mixed._replace(lookahead=self._matcher.lookahead(token_ids))

    def _mix(self, model: Proposal) -> Proposal:
        """Takes, at each position, the likelier of the draft model's token and the match's."""
        cursor = _MatchCursor(self._matcher, self._max_drafts)
        num_model_drafts = len(model.token_ids)
        mixed_ids = []
        mixed_log_odds = []
        draft_model_probs = []
        accept_prob = 1.0

        for index in range(self._max_drafts):
            match_id = cursor.next_id
            match_odds = MATCH_LOG_ODDS[cursor.match_len]
            if index < num_model_drafts:
                token_id = model.token_ids[index]
                model_odds = clamp_log_odds(model.log_odds[index])
                log_odds = self._rate(index, token_id, self._model_weights(token_id, match_id), model_odds, match_odds)
                draft_model_probs.append(accept_prob * sigmoid(log_odds))

                if match_id is not None and match_id != token_id:
                    rival_odds = self._rate(index, match_id, self._regression.match_opposed, model_odds, match_odds)
                    if rival_odds > log_odds:
                        token_id = match_id
                        log_odds = rival_odds
                        num_model_drafts = 0  # the model's later tokens follow the one that lost
            elif match_id is not None:
                token_id = match_id
                log_odds = self._rate(index, match_id, self._regression.match_alone, 0, match_odds)
            else:
                break

            mixed_ids.append(token_id)
            mixed_log_odds.append(log_odds)
            accept_prob *= sigmoid(log_odds)
            if accept_prob < MIX_MIN_ACCEPT_PROB:
                break
            cursor.append(token_id)

        self._mixed_ids = mixed_ids
        unmixed = slice(len(mixed_ids), num_model_drafts)  # the model's remaining tokens are passed on as they are
        mixed_log_odds.extend(model.log_odds[unmixed])
        return Proposal(mixed_ids + model.token_ids[unmixed], mixed_log_odds, draft_model_probs)

    def _model_weights(self, model_id: int, match_id: int | None) -> _Weights:
        if match_id is None:
            return self._regression.model_alone
        if match_id == model_id:
            return self._regression.agreed
        return self._regression.model_opposed

    def _rate(self, index: int, token_id: int, weights: _Weights, model_odds: float, match_odds: float) -> float:
        """Returns a token's log-odds, and keeps the rating for `_learn`."""
        log_odds = weights.bias + weights.model * model_odds + weights.match * match_odds
        self._ratings.append((index, token_id, weights, model_odds, match_odds, log_odds))
        return log_odds

    def _learn(self, new_token_ids: Sequence[int]) -> None:
        """Takes a gradient step for each rating, up to the position where the proposal went wrong."""
        for index, token_id, weights, model_odds, match_odds, log_odds in self._ratings:
            if index == len(new_token_ids):
                break
            if index > 0 and self._mixed_ids[index - 1] != new_token_ids[index - 1]:
                break
            is_right = token_id == new_token_ids[index]
            step = MIX_LEARNING_RATE * (is_right - sigmoid(log_odds))
            weights.bias += step
            weights.model += step * model_odds
            weights.match += step * match_odds
        self._ratings.clear()
