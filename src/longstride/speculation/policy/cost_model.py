"""Estimates how long a step takes, from the timings of the steps that serve requests."""

import hashlib
import io
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from longstride.platform.user_cache import cache_folder, read_checked, write_checked
from longstride.speculation import constants
from longstride.speculation.drafters.base import Floats
from longstride.speculation.policy.cost_terms import CONTEXT_UNIT, NUM_TERMS, Load, Term, cost_terms, prior_deviations

__all__ = ["CostCurve", "CostModel", "Load", "StepTiming"]

_PRIOR_COVARIANCE = np.diag(prior_deviations() ** 2)
_MIN_SECONDS = 1e-6


class StepTiming(NamedTuple):
    """How long a step of decode rows took, with its draft step and the host's work."""

    load: Load
    num_drafts: int  # the draft tokens that it verified
    draft_context_len: int  # the context lengths of those tokens, summed
    seconds: float


class CostCurve(NamedTuple):
    """The estimated cost of one load."""

    seconds: list[float]  # by the number of draft tokens, if their requests have the mean context length
    seconds_per_context_token: float  # for each token by which a draft token's context is longer than that
    cheapest_draft: float  # the lowest mean cost of a draft token at any number of them, as a fraction of a request's


class CostModel:
    """A Kalman filter over the weights of the terms in `cost_terms.py`. Nothing is measured at start-up.

    Estimates are optimistic where they are uncertain. So work that has never been timed gets tried, and thereby timed.
    """

    def __init__(self, identity: str | None = None) -> None:
        """What was learnt is kept in the user's cache under `identity`, which names the machine and the model."""
        self.num_timings = 0  # learnt since the start
        self._weights = np.zeros(NUM_TERMS)
        self._covariance = np.zeros((NUM_TERMS, NUM_TERMS))
        self._curves: dict[tuple[int, int, int], CostCurve] = {}
        self._pending: list[StepTiming] = []
        self._pending_error = 0.0  # of their estimates, in steps
        self._file = _cache_file(identity) if identity else None
        self._load_saved()

    @property
    def has_timings(self) -> bool:
        """Whether any step has been timed, in this run or an earlier one."""
        return bool(self._covariance[Term.STEP, Term.STEP] > 0)

    def curve(self, load: Load, max_drafts: int = 0) -> CostCurve:
        """Returns a curve that reaches at least `max_drafts`. Curves are cached, so most steps compute nothing."""
        key = (load.num_requests, load.num_drafting, load.context_len.bit_length())
        curve = self._curves.get(key)
        if curve is None or len(curve.seconds) <= max_drafts:
            curve = self._compute_curve(load, num_points=2 * max_drafts + 16)
            self._curves[key] = curve
        return curve

    def record(self, timing: StepTiming) -> None:
        """Takes a timing. Timings are learnt in groups, except at first and after a surprise."""
        if self.has_timings:
            estimate = self.curve(timing.load, timing.num_drafts).seconds[timing.num_drafts]
            self._pending_error += timing.seconds / estimate - 1
        self._pending.append(timing)

        group_size = min(constants.MAX_PENDING_TIMINGS, self.num_timings // 8)
        if len(self._pending) >= group_size or abs(self._pending_error) >= constants.MAX_PENDING_ERROR:
            self._learn_pending()

    def save(self) -> None:
        """Writes the costs for the next start. Losing them costs only a few poor steps, so no error is reported."""
        self._learn_pending()
        if self._file and self.has_timings:
            buffer = io.BytesIO()
            np.save(buffer, np.vstack([self._weights, self._covariance]))
            write_checked(self._file, buffer.getvalue())

    def _load_saved(self) -> None:
        contents = read_checked(self._file) if self._file else None
        if not contents:
            return
        saved = np.load(io.BytesIO(contents))
        if saved.shape == (1 + NUM_TERMS, NUM_TERMS) and np.isfinite(saved).all():
            self._weights = saved[0]
            self._covariance = saved[1:] + constants.RESTART_VARIANCE * np.outer(self._weights, self._weights)

    def _compute_curve(self, load: Load, num_points: int) -> CostCurve:
        num_drafts = np.arange(float(num_points))
        mean_context_len = load.context_len / load.num_requests
        terms = cost_terms(load, num_drafts, num_drafts * mean_context_len)
        base_seconds = self._estimate_base(terms[0])
        request_seconds = base_seconds / load.num_requests

        # What the draft tokens add. More of them never cost less.
        extra_seconds = self._estimate_extra(terms - terms[0])
        extra_seconds = np.minimum(extra_seconds, constants.MAX_DRAFT_COST * request_seconds * num_drafts)
        extra_seconds = np.maximum.accumulate(extra_seconds)

        context_weight = float(self._weights[Term.DRAFT_TOKEN_CONTEXT])
        seconds_per_draft = extra_seconds[1:] / num_drafts[1:]
        return CostCurve(
            seconds=(base_seconds + extra_seconds).tolist(),
            seconds_per_context_token=max(0, context_weight) / CONTEXT_UNIT,
            cheapest_draft=float(seconds_per_draft.min()) / request_seconds,
        )

    def _estimate_base(self, terms: Floats) -> float:
        """Returns an optimistic time for a step without draft tokens, but no less than half the expected one."""
        expected = max(float(terms @ self._weights), _MIN_SECONDS)
        deviation = math.sqrt(abs(terms @ self._covariance @ terms))
        return max(expected - constants.OPTIMISM * deviation, expected / 2)

    def _estimate_extra(self, extra_terms: Floats) -> Floats:
        """Returns an optimistic time for each row of further work."""
        variances = ((extra_terms @ self._covariance) * extra_terms).sum(1)
        deviations = np.sqrt(np.abs(variances))
        seconds: Floats = extra_terms @ self._weights - constants.OPTIMISM * deviations
        return seconds

    def _learn_pending(self) -> None:
        for timing in self._pending:
            self._learn(timing)
        self._pending.clear()
        self._pending_error = 0
        self._curves.clear()

    def _learn(self, timing: StepTiming) -> None:
        """Runs one predict and update of the filter."""
        weights = self._weights
        covariance = self._covariance
        terms = cost_terms(timing.load, timing.num_drafts, timing.draft_context_len)
        # Adding this to the covariance adds 1 to the variance of this step's cost, spread as in the prior.
        unit_covariance = _PRIOR_COVARIANCE / (terms @ _PRIOR_COVARIANCE @ terms)
        expected = float(terms @ weights)

        # Noise is in proportion to a step's usual time, which a stall must not inflate.
        if self.has_timings:
            usual_seconds = min(timing.seconds, max(expected, timing.seconds / 8))
        else:
            usual_seconds = timing.seconds
            covariance += unit_covariance * timing.seconds**2
        noise_variance = (constants.TIMING_NOISE * usual_seconds) ** 2

        # Predict: the costs may have drifted.
        covariance += unit_covariance * (constants.TERM_DRIFT * usual_seconds) ** 2
        covariance += constants.SPEED_DRIFT**2 * weights[:, None] * weights
        error = timing.seconds - expected
        deviation = (terms @ covariance @ terms + noise_variance) ** 0.5
        if error < -constants.FAST_OUTLIER_DEVIATIONS * deviation:
            covariance += unit_covariance * error**2

        # Update.
        cross_covariance = covariance @ terms
        variance = float(terms @ cross_covariance) + noise_variance
        gain = cross_covariance / variance
        weights += gain * min(error, constants.SLOW_OUTLIER_DEVIATIONS * math.sqrt(variance))
        covariance -= cross_covariance[:, None] * gain
        self.num_timings += 1


def _cache_file(identity: str) -> Path:
    digest = hashlib.sha256(identity.encode()).hexdigest()
    return cache_folder("costs") / f"{digest[:24]}.npy"
