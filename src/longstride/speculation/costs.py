"""The seconds that a cycle takes, learnt from the cycles that serve requests."""

import hashlib
import os
import tempfile
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from longstride.speculation.drafter import Floats
from longstride.user_cache import cache_folder

TIERS = 2.0 ** np.arange(9)  # the cost of a token may change at each of these counts
KEYS = 32_768  # attention is counted in units of this many keys

# How large each term may be expected to be, beside the others. The order is that of `_terms`.
SPREAD = np.array([1, 0.05, 0.15, *[0.04] * len(TIERS), 1, 0.5, 0.1, 0.5, 0.1, 0.5])
NOISE = 0.08  # of one timing, as a share of it
DRIFT = 0.01  # of the machine's speed, from one cycle to the next
CHANGE = 0.005  # of anything else
_PRIOR = np.diag(SPREAD**2)


class Load(NamedTuple):
    """What a cycle does whatever it verifies."""

    requests: int
    context: int  # of all requests together
    drafted: int = 0  # the requests in its draft step


class Costs:
    """A Kalman filter over a cost that is linear in a cycle's work. Nothing is measured at start-up.

    Work that has never been timed is hoped to be cheap, so it gets tried, and then it has been timed.
    """

    def __init__(self, identity: str | None = None) -> None:
        """What was learnt is kept in the user's cache under `identity`, which names the machine and the model."""
        self._file = (
            cache_folder("costs") / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.npy" if identity else None
        )
        self._weights, self._covariance = np.zeros(len(SPREAD)), np.zeros_like(_PRIOR)
        if self._file:
            with suppress(OSError, ValueError, EOFError):
                self._restore(np.load(self._file))

    @property
    def known(self) -> bool:
        return bool(self._covariance[0, 0] > 0)

    def estimate(self, load: Load, drafts: Floats, draft_keys: Floats) -> Floats:
        """Hopeful seconds for rising counts of drafts that begin with none.

        `draft_keys` is the sum of their requests' contexts.
        """
        terms = _terms(load, drafts, draft_keys)
        expected = max(float(terms[0] @ self._weights), 1e-6)
        base = max(expected - 0.5 * float(terms[0] @ self._covariance @ terms[0]) ** 0.5, 0.5 * expected)
        extra = terms - terms[0]
        doubt = np.sqrt(np.abs(((extra @ self._covariance) * extra).sum(1)))
        # A draft never costs as much as a request. So one wild timing cannot keep sure drafts from being tried again.
        hoped = np.minimum(extra @ self._weights - 0.5 * doubt, 0.9 * base / load.requests * drafts)
        costs: Floats = base + np.maximum.accumulate(hoped)
        return costs

    def learn(self, load: Load, drafts: int, draft_keys: int, seconds: float) -> None:
        terms = _terms(load, np.array([float(drafts)]), np.array([float(draft_keys)]))[0]
        weights, covariance = self._weights, self._covariance
        shape = _PRIOR / (terms @ _PRIOR @ terms)  # adds 1 to the variance of this cycle's cost
        if not self.known:
            covariance += shape * seconds**2
        expected = float(terms @ weights) if self.known else seconds
        typical = min(seconds, max(expected, seconds / 8))
        covariance += shape * (CHANGE * typical) ** 2 + DRIFT**2 * np.outer(weights, weights)
        surprise, noise = seconds - terms @ weights, (NOISE * typical) ** 2
        # Other programs can only slow a cycle down. So a slow one counts for little, and a fast one overrules the past.
        if surprise < -3 * (terms @ covariance @ terms + noise) ** 0.5:
            covariance += shape * surprise**2
        pull = covariance @ terms
        variance = terms @ pull + noise
        weights += pull * (min(surprise, 2 * variance**0.5) / variance)
        covariance -= np.outer(pull, pull) / variance

    def save(self) -> None:
        """Losing the file costs only a few poorly chosen cycles, so no error here is reported."""
        if self._file and self.known:
            with suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=self._file.parent, delete=False) as file:
                    np.save(file, np.vstack([self._weights, self._covariance]))
                os.replace(file.name, self._file)

    def _restore(self, saved: Floats) -> None:
        if saved.shape == (len(SPREAD) + 1, len(SPREAD)) and np.isfinite(saved).all():
            self._weights = saved[0]
            self._covariance = saved[1:] + 0.1 * np.outer(saved[0], saved[0])  # the machine may be more or less busy


def _terms(load: Load, drafts: Floats, draft_keys: Floats) -> Floats:
    """Drafts make the host wait for a step that it could otherwise have run ahead of, which has a term of its own."""
    requests, keys, drafted = load.requests, load.context / KEYS, load.drafted
    tokens = requests + drafts
    terms = np.empty((len(drafts), len(SPREAD)))
    terms[:] = 1, requests, 0, *TIERS, keys, 0, 0, drafted > 0, drafted, keys * drafted / requests
    terms[:, 2] = tokens
    terms[:, 3:-6] = np.minimum(np.maximum(tokens[:, None] - TIERS, 0), TIERS)
    terms[:, -5] = draft_keys / KEYS
    terms[:, -4] = drafts + drafted > 0
    return terms
