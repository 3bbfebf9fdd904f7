"""Turns a drafter's confidence into acceptance probabilities."""

from longstride.speculation.constants import CALIBRATION_RATE, CALIBRATION_WARMUP
from longstride.speculation.drafters.base import Proposal
from longstride.speculation.log_odds import clamp_log_odds, sigmoid


class Calibrator:
    """Learns one correction to the drafter's log-odds, from the latest draft tokens of all requests.

    A well-trained drafter hardly needs it. It is what lets the policy give up on one that is confident and wrong.
    """

    def __init__(self) -> None:
        self._correction = 0.0
        self._num_scored = 0

    def accept_probs(self, proposal: Proposal, min_prob: float = 0) -> list[float]:
        """Returns the probability that each draft token and all before it are accepted, down to `min_prob`."""
        accept_probs = []
        accept_prob = 1.0
        for log_odds in proposal.log_odds:
            accept_prob *= self._prob_right(log_odds)
            if accept_prob < min_prob:
                break
            accept_probs.append(accept_prob)
        return accept_probs

    def learn(self, proposal: Proposal, new_token_ids: list[int]) -> None:
        """Scores a proposal against the tokens that followed. Its first token counts even if it was not verified."""
        for draft_id, log_odds, true_id in zip(proposal.token_ids, proposal.log_odds, new_token_ids, strict=False):
            is_right = draft_id == true_id
            self._num_scored += 1
            rate = max(CALIBRATION_RATE, CALIBRATION_WARMUP / self._num_scored)
            self._correction += rate * (is_right - self._prob_right(log_odds))
            if not is_right:
                return

    def _prob_right(self, log_odds: float) -> float:
        """Returns the probability that a draft token is right if those before it are."""
        return sigmoid(clamp_log_odds(log_odds) + self._correction)
