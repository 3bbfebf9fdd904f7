"""The terms of a step's cost. A step's time is modelled as the sum of each term's amount times a learnt weight."""

from typing import NamedTuple

import numpy as np

from longstride.speculation.drafters.base import Floats

# A step is bound by memory at first and by arithmetic later, so the cost of one more token may change at these counts.
# Past the counts that have been timed, a token is thus taken to cost what the last one did.
TOKEN_BREAKPOINTS = np.array([1.0, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256])
CONTEXT_UNIT = 32_768  # context is counted in units of this many tokens, which brings its terms near the others' size


class Load(NamedTuple):
    """The work that a step does however many draft tokens it verifies."""

    num_requests: int
    context_len: int  # of all requests together
    num_drafting: int = 0  # the requests in its draft step


class Term:
    """Each term's index. Saved costs depend on this order."""

    STEP = 0  # 1: launching the step and reading the weights
    REQUESTS = 1
    TOKENS = 2  # anchors and draft tokens
    TOKENS_PAST_BREAKPOINTS = slice(3, 15)
    CONTEXT = 15  # the anchors' attention
    DRAFT_TOKEN_CONTEXT = 16  # the draft tokens' attention
    SPECULATION = 17  # 1 if the step verifies or drafts at all
    DRAFT_STEP = 18  # 1 if the draft model runs
    DRAFTING_REQUESTS = 19
    DRAFTING_CONTEXT = 20  # the draft model's attention


NUM_TERMS = 21


def prior_deviations() -> Floats:
    """Returns how large each term's weight may be expected to be, as a fraction of the fixed cost of a step."""
    deviations = np.empty(NUM_TERMS)
    deviations[Term.STEP] = 1
    deviations[Term.REQUESTS] = 0.05
    deviations[Term.TOKENS] = 0.15
    deviations[Term.TOKENS_PAST_BREAKPOINTS] = 0.04
    deviations[Term.CONTEXT] = 1
    deviations[Term.DRAFT_TOKEN_CONTEXT] = 0.5
    deviations[Term.SPECULATION] = 0.1
    deviations[Term.DRAFT_STEP] = 0.5
    deviations[Term.DRAFTING_REQUESTS] = 0.25
    deviations[Term.DRAFTING_CONTEXT] = 0.5
    return deviations


def cost_terms(load: Load, num_drafts: Floats | int, draft_context_len: Floats | int) -> Floats:
    """Returns the amount of each term in a step: [NUM_TERMS], or [steps, NUM_TERMS] if the arguments are arrays."""
    context = load.context_len / CONTEXT_UNIT
    terms = np.empty((*np.shape(num_drafts), NUM_TERMS))
    terms[..., Term.STEP] = 1
    terms[..., Term.REQUESTS] = load.num_requests
    terms[..., Term.TOKENS] = load.num_requests + num_drafts
    num_tokens = terms[..., Term.TOKENS, None]
    terms[..., Term.TOKENS_PAST_BREAKPOINTS] = np.maximum(num_tokens - TOKEN_BREAKPOINTS, 0)
    terms[..., Term.CONTEXT] = context
    terms[..., Term.DRAFT_TOKEN_CONTEXT] = draft_context_len / CONTEXT_UNIT
    terms[..., Term.SPECULATION] = num_drafts + load.num_drafting > 0
    terms[..., Term.DRAFT_STEP] = load.num_drafting > 0
    terms[..., Term.DRAFTING_REQUESTS] = load.num_drafting
    terms[..., Term.DRAFTING_CONTEXT] = context * load.num_drafting / load.num_requests
    return terms
