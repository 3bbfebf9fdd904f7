"""Turns a step's results into its requests' new tokens and outputs."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from longstride.engine.batch import Batch
from longstride.engine.protocol import EngineError, EngineOutput, ErrorCode, PrefillReport
from longstride.engine.request import NO_SLOT, Request, RequestStatus
from longstride.engine.scheduler.state import SchedulerState
from longstride.engine.step_results import StepResults
from longstride.engine.token_bitmasks import needs_bitmasks
from longstride.errors import RequestError
from longstride.kernels.layout import UNKNOWN_ACCEPTED, Row

log = logging.getLogger("longstride")

NON_FINITE = EngineError(
    ErrorCode.NON_FINITE_LOGITS,
    "the model computed logits that are NaN or infinite; "
    "use --dtype bfloat16 if it runs in float16, or else another checkpoint",
)
BANNED_FORCED_TOKEN = EngineError(ErrorCode.CONSTRAINT, "the request's constraints ban one of its forced_token_ids")


def process_results(state: SchedulerState, batch: Batch, results: StepResults) -> list[EngineOutput]:
    """Takes the results of each row that has any, unless its request has ended or begun again since."""
    draft_samples = dict(zip(batch.drafting, results.draft_samples, strict=True))
    has_failures = any(results.non_finite) or bool(batch.errors)
    outputs = []
    if results.routed_experts is not None:
        _record_routed_experts(batch, results.routed_experts)

    end = 0
    for request, row in batch.rows.items():
        start = end
        end += row.num_outputs
        if start == end or not batch.is_valid_for(request):
            continue

        if has_failures and (request in batch.errors or any(results.non_finite[start:end])):
            output = _process_failure(state, request, batch.errors.get(request))
        else:
            output = _process_row(state, request, row, state.draft_ids(request, batch), results, start)
        if output is None:
            continue

        outputs.append(output)
        if request.routed_experts and output.token_ids:
            output.routed_experts = request.routed_experts.take(len(request.tokens) - 1)
        if state.speculator and output.token_ids and not request.forced_output:
            state.speculator.propose(request, output.token_ids, draft_samples.get(request))
        if output.finish_reason:
            state.end(request, RequestStatus.FINISHED)
    return outputs


def _record_routed_experts(batch: Batch, experts: NDArray[np.int32]) -> None:
    """Gives requests their rows of a step's [layers, tokens, top_k], before they get the step's tokens."""
    end = 0
    for request, row in batch.rows.items():
        start = end
        end += row.length
        if request.routed_experts and batch.is_valid_for(request):
            has_moved = row.num_accepted == UNKNOWN_ACCEPTED  # on the device, to the newest token
            position = len(request.tokens) - 1 if has_moved else row.position
            request.routed_experts.record(position, experts[:, start:end].swapaxes(0, 1))


def _process_row(
    state: SchedulerState, request: Request, row: Row, drafts: Sequence[int], results: StepResults, start: int
) -> EngineOutput | None:
    """Takes a row's results, which begin at output `start` of the step. Returns None if it samples no token."""
    output = EngineOutput(request.request_id, [])
    if row.position < row.prompt_length:
        ends_prompt = row.position + row.length == row.prompt_length
        num_scored = row.num_outputs - 1 if ends_prompt else row.num_outputs
        request.prompt_logprobs += results.logprobs(start, num_scored, request.sampling.prompt_logprobs or 0)
        if not ends_prompt:
            return None
        start += num_scored
        output.prefill = PrefillReport(request.cached_tokens, request.queue_seconds or 0, request.prompt_logprobs)
        if results.embeddings is not None:
            output.embedding = results.embeddings[start].tobytes()
            output.finish_reason = "stop"
            return output
    elif request.forced_output:
        drafts = results.token_ids[start : start + row.num_outputs - 1]  # all of which are accepted

    # The token after a draft token counts only if the target has sampled that draft token too.
    _append_token(state, request, results.token_ids[start], output)
    num_accepted = 0
    for draft in drafts:
        if output.finish_reason or draft != output.token_ids[-1]:
            break
        num_accepted += 1
        _append_token(state, request, results.token_ids[start + num_accepted], output)
    if row.num_drafts:
        _accept_drafts(state, request, row.num_drafts, num_accepted)

    if request.sampling.logprobs is not None:
        output.logprobs = results.logprobs(start, 1 + num_accepted, request.sampling.logprobs)
    state.stats.num_generated_tokens += 1 + num_accepted
    return output


def _append_token(state: SchedulerState, request: Request, token_id: int, output: EngineOutput) -> None:
    """Adds a token to a request and to its output, which gets a finish reason if the token is the last."""
    position = len(request.tokens)
    request.tokens.append(token_id)
    output.token_ids.append(token_id)
    if position % state.capacity.page_size == 0:
        state.hash_pages(request, limit=1)

    if token_id in request.stop_token_ids:
        output.finish_reason = "stop"
    elif position + 1 == request.max_length:
        output.finish_reason = "length"
    elif request.grammar:
        try:
            request.grammar.advance(token_id)
        except RequestError as error:
            output.finish_reason = "error"
            output.error = EngineError(ErrorCode.CONSTRAINT, str(error))


def _accept_drafts(state: SchedulerState, request: Request, num_drafts: int, num_accepted: int) -> None:
    request.num_drafts_in_flight -= num_drafts
    request.next_logits_position += num_accepted
    if request.slot != NO_SLOT:
        request.num_computed_tokens += num_accepted
        if len(request.tokens) == request.num_tokens:  # if not, its next row is launched, and needs no telling
            request.num_accepted = num_accepted

    state.stats.num_verifies += 1
    state.stats.num_draft_tokens += num_drafts
    for position in range(num_accepted):
        state.stats.num_accepted_by_position[position] += 1


def _process_failure(state: SchedulerState, request: Request, error: EngineError | None) -> EngineOutput | None:
    """Fails a request with its constraints' error. Without one, its row had non-finite logits.

    NaN spreads to earlier tokens of a row, since masked attention multiplies it by zero. So the cause may be a
    rejected draft token, or another request that wrote a shared page, and neither may change an output. The request
    is therefore recomputed in isolation, and fails only if its logits are non-finite again.
    """
    if error is None and request.forced_output and needs_bitmasks(request):
        error = BANNED_FORCED_TOKEN  # its logit is -inf
    if error is None:
        if not request.is_isolated:
            _isolate(state, request)
            return None
        log.error("A request has failed: %s", NON_FINITE.message)
        state.stats.num_non_finite_requests += 1
        error = NON_FINITE
    return EngineOutput(request.request_id, [], finish_reason="error", error=error)


def _isolate(state: SchedulerState, request: Request) -> None:
    """Has a request recomputed in pages of its own, from the last output that the host has taken."""
    state.release(request, RequestStatus.WAITING)
    state.kv_cache.discard_prefix(request)
    request.is_isolated = True
    request.first_valid_batch = state.num_batches + 1
    request.num_drafts_in_flight = 0

    has_output = len(request.tokens) > request.prompt_length
    if has_output or request.sampling.prompt_logprobs is None:
        request.next_logits_position = len(request.tokens) - 1
    else:
        request.next_logits_position = len(request.prompt_logprobs)
    state.waiting.prepend(request)
