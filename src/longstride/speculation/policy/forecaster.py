"""Estimates how well a draft model's next tokens will be accepted, before the host has seen them."""

from collections.abc import Sequence
from itertools import zip_longest

from longstride.speculation.constants import FORECAST_RATE, INITIAL_ACCEPT_PROBS


class Forecaster:
    """Keeps a moving average of one request's acceptance probabilities, for each draft position."""

    def __init__(self, accept_probs: Sequence[float] = INITIAL_ACCEPT_PROBS) -> None:
        self.accept_probs = accept_probs

    def learn(self, accept_probs: Sequence[float]) -> None:
        """Takes those of the latest proposal. Positions past its end count as never accepted."""
        pairs = zip_longest(self.accept_probs, accept_probs, fillvalue=0.0)
        self.accept_probs = [average + FORECAST_RATE * (latest - average) for average, latest in pairs]

    def forecast(self, num_drafts: int) -> list[float]:
        accept_probs = list(self.accept_probs[:num_drafts])
        return accept_probs + [0.0 for _ in range(num_drafts - len(accept_probs))]
