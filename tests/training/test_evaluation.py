import numpy as np

from longstride.training.evaluation import Evaluation


def test_calibration_finds_each_positions_true_odds_among_the_blocks_that_reach_it():
    rng = np.random.default_rng(0)
    true_calibration = np.array([(0.5, 1.0), (2.0, -1.5)])
    scales, shifts = true_calibration.T
    log_odds = rng.normal(size=(20_000, 2)) * 2
    hits = rng.random(log_odds.shape) < 1 / (1 + np.exp(-log_odds * scales - shifts))
    hits[~hits[:, 0], 1] = True  # hits after a miss must not count

    calibration = Evaluation([len(log_odds)], hits, log_odds).calibration()
    np.testing.assert_allclose(calibration, true_calibration, atol=0.1)


def test_a_position_that_no_block_reaches_is_left_uncalibrated():
    log_odds = np.random.default_rng(0).normal(size=(9, 2)) * 2
    assert Evaluation([9], np.zeros((9, 2), bool), log_odds).calibration()[1] == (1, 0)
