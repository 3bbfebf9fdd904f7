"""One output's log-probabilities, from the summaries of its segments.

The log-softmax comes from the segments' maxima and sums. The likeliest tokens are taken one at a time, each from the
segment whose best remaining logit is highest, so only as many segments are read as tokens are wanted.
"""

import triton.language as tl

from longstride.kernels.triton.primitives import device_function
from longstride.kernels.triton.sampling.records import SAMPLE_LOGPROB, SAMPLE_TOP_LOGPROBS, SAMPLE_TOP_TOKENS
from longstride.kernels.triton.sampling.segments import NEG_INF, SEGMENT_SIZE, load_logits, max_and_lowest_id


@device_function
def store_logprobs(sample_ptr, token_id, num_top_logprobs, logits_ptr, vocab_size, max_logits, threshold, sum_exp):
    """Writes a token's log-probability, and the likeliest tokens with theirs, to a sample record.

    Only logits that reach the threshold count. `sum_exp` is the sum of their exp(logit - highest logit).
    """
    sample_floats_ptr = sample_ptr.to(tl.pointer_type(tl.float32))
    max_logit = tl.max(max_logits)
    log_sum = tl.log(sum_exp)
    logit = tl.load(logits_ptr + token_id)
    tl.store(sample_floats_ptr + SAMPLE_LOGPROB, tl.where(logit < threshold, NEG_INF, logit - max_logit - log_sum))

    # Each segment keeps its best remaining logit, and a cursor: the token with that logit comes after the cursor.
    cursors = tl.arange(0, max_logits.shape[0]) * SEGMENT_SIZE - 1
    for rank in range(num_top_logprobs):
        top_logit, cursor = max_and_lowest_id(max_logits, cursors)
        segment = (cursor + 1) // SEGMENT_SIZE
        token_ids = segment * SEGMENT_SIZE + tl.arange(0, SEGMENT_SIZE)
        logits = load_logits(logits_ptr, token_ids, vocab_size)
        is_match = (logits == top_logit) & (token_ids > cursor)
        top_token = tl.min(tl.where(is_match, token_ids, vocab_size - 1))
        tl.store(sample_ptr + SAMPLE_TOP_TOKENS + rank, top_token)
        top_logprob = tl.where(top_logit < threshold, NEG_INF, top_logit - max_logit - log_sum)
        tl.store(sample_floats_ptr + SAMPLE_TOP_LOGPROBS + rank, top_logprob)

        is_remaining = (logits < top_logit) | ((logits == top_logit) & (token_ids > top_token))
        next_logit, next_token = max_and_lowest_id(tl.where(is_remaining, logits, NEG_INF), token_ids)
        is_this_segment = cursors == cursor
        max_logits = tl.where(is_this_segment, next_logit, max_logits)
        cursors = tl.where(is_this_segment, next_token - 1, cursors)
