import math
import random
import statistics

import pytest

from longstride.speculation.drafters.base import Proposal
from longstride.speculation.policy.calibrator import Calibrator


@pytest.mark.parametrize(("claimed_log_odds", "accuracy"), [(4.0, 0.2), (-2.0, 0.9), (math.nan, 0.5)])
def test_a_drafter_that_is_too_sure_or_too_modest_is_corrected(claimed_log_odds, accuracy):
    calibrator = Calibrator()
    proposal = Proposal([1], [claimed_log_odds])
    rng = random.Random(0)
    estimates = []
    for _ in range(400):
        true_id = 1 if rng.random() < accuracy else 0
        calibrator.learn(proposal, [true_id])
        estimates += calibrator.accept_probs(proposal)
    assert statistics.mean(estimates[200:]) == pytest.approx(accuracy, abs=0.07)
