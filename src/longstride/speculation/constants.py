"""Every constant that tunes speculation, with the reason for it. None of them can change an output.

benchmarks/speculation/policy_ablation.py measures what each part of the policy gains.
"""

# Confidence

# A drafter's log-odds are clamped to this size (0.25% to 99.75%), so that experience can still outweigh them.
MAX_LOG_ODDS = 6
# The calibrator's step. Five confident misses lower its correction by 1. On real text, half this does as well.
CALIBRATION_RATE = 0.2
# Its nth step is this divided by n, while that is larger, so that a useless drafter is found out in a few steps.
CALIBRATION_WARMUP = 2

# N-gram matches

# A longer match is trusted no more, and the limit bounds the search.
MAX_MATCH_LEN = 64
# A match of this length is as likely to continue as to end. Its odds grow in proportion to its length.
EVEN_ODDS_MATCH_LEN = 2.5

# Mixing matches with a draft model's tokens

# The logistic regression's step. It is smaller than the calibrator's, since it multiplies log-odds of up to 6.
MIX_LEARNING_RATE = 0.01
# Mixing stops once a proposal is this unlikely to be accepted so far, since each further token costs a search.
MIX_MIN_ACCEPT_PROB = 0.15
# Those searches run several times a step, so they cover only this many of the latest tokens.
MIX_SEARCH_WINDOW = 2048

# A match that the host has found a step late replaces the draft model's tokens only from this length on. The
# regression's first weights put the two level there, if the draft model gives its token a probability of 0.6.
MIX_MIN_LOOKAHEAD_MATCH_LEN = 6

# Choosing widths a step late

# What a draft model is assumed to achieve before its first proposal: enough to be tried wherever drafts are cheap.
INITIAL_ACCEPT_PROBS = tuple(0.7**position for position in range(1, 9))
# The weight of a request's latest proposal in the forecast of its next. One proposal says little about the next one.
FORECAST_RATE = 0.25

# The verify budget

# A draft token that is less likely than this cannot repay even the host's work of ranking it.
MIN_ACCEPT_PROB = 0.02
# A step may always verify this many draft tokens, or one a request. Fewer might never repay the fixed cost of any.
# Beyond that the limit doubles, so that no step is far slower than any that has been timed.
INITIAL_MAX_DRAFTS = 4

# The draft gate

# The draft step must seem to beat plain decoding by this fraction, since the cost model's estimates are optimistic.
GATE_MARGIN = 0.06
# It is judged by this many of its latest proposals: enough that one poor proposal does not switch it off.
GATE_WINDOW = 16
# This fraction of the time goes to probes, which try the opposite of the gate's decision. It halves after the first.
PROBE_TIME_FRACTION = 0.01
# A probe is counted as costing at least this many plain steps, so that probes are ten steps or more apart.
MIN_PROBE_COST = 0.1

# The cost model. Deviations are standard deviations, as fractions of a step's time.

# One timing's deviation from the true cost.
TIMING_NOISE = 0.08
# How far the whole machine's speed may move from one step to the next, as other programs come and go.
SPEED_DRIFT = 0.01
# How far any one term may move from one step to the next.
TERM_DRIFT = 0.005
# The machine may be more or less busy than when the costs were saved. This is the variance of that factor.
RESTART_VARIANCE = 0.1
# Estimates lie this many deviations below the mean, so that work which has never been timed gets tried.
OPTIMISM = 0.5
# A draft token is never estimated above this fraction of a request's cost, so one wild timing cannot stop sure drafts.
MAX_DRAFT_COST = 0.9
# Other programs can only slow a step down. So a slow timing counts as at most this many deviations,
SLOW_OUTLIER_DEVIATIONS = 2
# and one that is this many deviations too fast overrules the past.
FAST_OUTLIER_DEVIATIONS = 3
# Learning discards the cached cost curves, so it waits for this many timings,
MAX_PENDING_TIMINGS = 16
# or until the errors of their estimates add up to this many steps.
MAX_PENDING_ERROR = 0.5
