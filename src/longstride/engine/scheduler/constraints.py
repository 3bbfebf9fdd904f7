"""Adds to a batch the bitmasks of its requests' grammars, token limits and logit biases."""

from collections.abc import Sequence

from msgspec import structs

from longstride.engine.batch import Batch, BatchPlan
from longstride.engine.protocol import EngineError, ErrorCode, TokenBitmask
from longstride.engine.request import Request
from longstride.engine.scheduler.state import SchedulerState
from longstride.engine.token_bitmasks import needs_bitmasks, token_bitmasks
from longstride.errors import RequestError


def add_bitmasks(plan: BatchPlan) -> None:
    """Adds the bitmasks that depend on no token in flight, and cuts draft tokens at the first that they ban."""
    for chunk in plan.chunks:
        request = chunk.request
        if not chunk.is_sampling or not needs_bitmasks(request):
            continue
        if len(request.tokens) < chunk.end:
            plan.awaiting_bitmasks.append(request)
            continue

        source = plan.drafts.get(request)
        draft_ids = source.lookahead[1:] if source else []
        bitmasks = _bitmasks_or_error(request, draft_ids, plan.errors)
        plan.bitmasks[request] = bitmasks
        if source:
            plan.drafts[request] = source._replace(num_drafts=len(bitmasks) - 1)


def add_late_bitmasks(state: SchedulerState, batch: Batch) -> Batch:
    """Returns the batch with the bitmasks that waited for the tokens of the batch before."""
    bitmasks = dict(batch.bitmasks)
    errors = dict(batch.errors)
    for request in batch.awaiting_bitmasks:
        if batch.is_valid_for(request):
            bitmasks[request] = _bitmasks_or_error(request, state.draft_ids(request, batch), errors)
    return structs.replace(batch, bitmasks=bitmasks, errors=errors, awaiting_bitmasks=())


def _bitmasks_or_error(
    request: Request, draft_ids: Sequence[int], errors: dict[Request, EngineError]
) -> list[TokenBitmask]:
    """If the constraints fail, it adds to `errors`. The row still runs, since its pages are in the prefix cache."""
    try:
        return token_bitmasks(request, draft_ids)
    except RequestError as error:
        errors[request] = EngineError(ErrorCode.CONSTRAINT, str(error))
        return [None]
