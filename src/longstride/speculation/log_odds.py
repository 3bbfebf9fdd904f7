"""Arithmetic on log-odds, in which drafters state their confidence."""

import math

from longstride.speculation.constants import MAX_LOG_ODDS

_CERTAIN_LOGPROB = -1e-4  # nearer to 0, the conversion would divide by almost nothing
_CERTAIN_LOG_ODDS = 9.2  # those of that log-probability


def sigmoid(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))


def clamp_log_odds(log_odds: float) -> float:
    """Limits log-odds to +-MAX_LOG_ODDS. NaN becomes the lowest value."""
    if log_odds > MAX_LOG_ODDS:
        return MAX_LOG_ODDS
    if log_odds > -MAX_LOG_ODDS:
        return log_odds
    return -MAX_LOG_ODDS


def logprob_to_log_odds(logprob: float) -> float:
    if logprob < _CERTAIN_LOGPROB:
        return logprob - math.log(-math.expm1(logprob))
    return _CERTAIN_LOG_ODDS
