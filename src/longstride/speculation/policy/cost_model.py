"""The seconds that a cycle takes, learnt from the cycles that serve requests."""

import hashlib
import io
from typing import NamedTuple

import numpy as np

from longstride.platform.user_cache import cache_folder, read_checked, write_checked
from longstride.speculation.drafters.base import Floats

KNOTS = np.array([1.0, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256])  # the cost of a token may change at these counts
KEYS = 32_768  # attention is counted in units of this many keys

# How large each term may be expected to be, beside the others. The order is that of `_terms`.
SPREAD = np.array([1, 0.05, 0.15, *[0.04] * len(KNOTS), 1, 0.5, 0.1, 0.5, 0.25, 0.5])
NOISE = 0.08  # of one timing, as a share of it
DRIFT = 0.01  # of the machine's speed, from one cycle to the next
CHANGE = 0.005  # of anything else
BACKLOG, SLACK = 16, 0.5  # timings are learnt this many at a time, or once their errors add up to this many cycles
_PRIOR = np.diag(SPREAD**2)


class Load(NamedTuple):
    """What a cycle does whatever it verifies."""

    num_requests: int
    context_len: int  # of all requests together
    num_drafting: int = 0  # the requests in its draft step


class StepTiming(NamedTuple):
    """How long a step of decode rows took, with its draft step and the host's work."""

    load: Load
    num_drafts: int  # the draft tokens that it verified
    draft_context_len: int  # the context lengths of those tokens, summed
    seconds: float
    needs_sync: bool = True  # whether the host had to see its output before launching the next
    overlapped: bool = False  # whether it was launched while the step before it ran


class Curve(NamedTuple):
    """The cost of a load."""

    seconds: list[float]  # by the count of drafts, in requests of the mean context
    per_key: float  # for each further token in a draft's context
    cheapest: float  # the least mean cost of some first drafts, in requests


class CostModel:
    """A Kalman filter over a cost that is linear in a cycle's work. Nothing is measured at start-up.

    Work that has never been timed is hoped to be cheap, so it gets tried, and then it has been timed.
    """

    def __init__(self, identity: str | None = None) -> None:
        """What was learnt is kept in the user's cache under `identity`, which names the machine and the model."""
        self._file = (
            cache_folder("costs") / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.npy" if identity else None
        )
        self._weights, self._covariance = np.zeros(len(SPREAD)), np.zeros_like(_PRIOR)
        self.timings = 0  # learnt since the start
        self._curves: dict[tuple[int, int, int], Curve] = {}
        self._backlog: list[tuple[Load, int, int, float]] = []
        self._error = 0.0  # of their estimates, in cycles
        saved = read_checked(self._file) if self._file else None
        if saved:
            self._restore(np.load(io.BytesIO(saved)))

    @property
    def known(self) -> bool:
        return bool(self._covariance[0, 0] > 0)

    def curve(self, load: Load, drafts: int) -> Curve:
        """For at least that many drafts. It is kept until more is learnt, so that most cycles compute nothing."""
        curve = self._curves.get(key := _likeness(load))
        if curve is None or len(curve.seconds) <= drafts:
            counts = np.arange(2.0 * drafts + 16)
            seconds = self._estimate(load, counts)
            cheapest = ((seconds[1:] - seconds[0]) / counts[1:]).min() * load.num_requests / seconds[0]
            curve = self._curves[key] = Curve(
                seconds.tolist(), max(0, float(self._weights[-5])) / KEYS, float(cheapest)
            )
        return curve

    def note(self, load: Load, drafts: int, draft_keys: int, seconds: float) -> None:
        """Keeps a timing. Learning several at a time is quicker, but at first and after a surprise none waits."""
        self._backlog.append((load, drafts, draft_keys, seconds))
        self._error += seconds / self.curve(load, drafts).seconds[drafts] - 1 if self.known else SLACK
        if abs(self._error) >= SLACK or len(self._backlog) >= min(BACKLOG, self.timings // 8):
            self._catch_up()

    def _catch_up(self) -> None:
        for timing in self._backlog:
            self.learn(*timing)
        self._backlog, self._error = [], 0

    def _estimate(self, load: Load, drafts: Floats) -> Floats:
        """Hopeful seconds for rising counts of drafts that begin with none."""
        terms = _terms(load, drafts, drafts * (load.context_len / load.num_requests))
        expected = max(float(terms[0] @ self._weights), 1e-6)
        base = max(expected - 0.5 * float(terms[0] @ self._covariance @ terms[0]) ** 0.5, 0.5 * expected)
        extra = terms - terms[0]
        doubt = np.sqrt(np.abs(((extra @ self._covariance) * extra).sum(1)))
        # A draft never costs as much as a request. So one wild timing cannot keep sure drafts from being tried again.
        hoped = np.minimum(extra @ self._weights - 0.5 * doubt, 0.9 * base / load.num_requests * drafts)
        costs: Floats = base + np.maximum.accumulate(hoped)
        return costs

    def learn(self, load: Load, drafts: int, draft_keys: int, seconds: float) -> None:
        terms = _terms(load, drafts, draft_keys)
        weights, covariance = self._weights, self._covariance
        shape = _PRIOR / (terms @ _PRIOR @ terms)  # adds 1 to the variance of this cycle's cost
        if not self.known:
            covariance += shape * seconds**2
        expected = float(terms @ weights) if self.known else seconds
        typical = min(seconds, max(expected, seconds / 8))
        covariance += shape * (CHANGE * typical) ** 2 + DRIFT**2 * weights[:, None] * weights
        surprise, noise = seconds - terms @ weights, (NOISE * typical) ** 2
        # Other programs can only slow a cycle down. So a slow one counts for little, and a fast one overrules the past.
        if surprise < -3 * (terms @ covariance @ terms + noise) ** 0.5:
            covariance += shape * surprise**2
        pull = covariance @ terms
        variance = terms @ pull + noise
        weights += pull * (min(surprise, 2 * variance**0.5) / variance)
        covariance -= pull[:, None] * (pull / variance)
        self._curves.clear()
        self.timings += 1

    def save(self) -> None:
        """Losing the file costs only a few poorly chosen cycles, so no error here is reported."""
        self._catch_up()
        if self._file and self.known:
            buffer = io.BytesIO()
            np.save(buffer, np.vstack([self._weights, self._covariance]))
            write_checked(self._file, buffer.getvalue())

    def _restore(self, saved: Floats) -> None:
        if saved.shape == (len(SPREAD) + 1, len(SPREAD)) and np.isfinite(saved).all():
            self._weights = saved[0]
            self._covariance = saved[1:] + 0.1 * np.outer(saved[0], saved[0])  # the machine may be more or less busy


def _likeness(load: Load) -> tuple[int, int, int]:
    return load.num_requests, load.num_drafting, load.context_len.bit_length()


def _terms(load: Load, drafts: Floats | int, draft_keys: Floats | int) -> Floats:
    """Drafts make the host wait for a step that it could otherwise have run ahead of, which has a term of its own."""
    requests, keys, drafted = load.num_requests, load.context_len / KEYS, load.num_drafting
    terms = np.empty((*np.shape(drafts), len(SPREAD)))
    terms[...] = 1, requests, 0, *[0] * len(KNOTS), keys, 0, 0, drafted > 0, drafted, keys * drafted / requests
    terms[..., 2] = requests + drafts
    terms[..., 3:-6] = np.maximum(terms[..., 2:3] - KNOTS, 0)  # past those timed, a token costs what the last did
    terms[..., -5] = draft_keys / KEYS
    terms[..., -4] = drafts + drafted > 0
    return terms
