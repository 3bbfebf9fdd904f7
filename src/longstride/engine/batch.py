"""What the scheduler hands to the model runner, and the plan from which the scheduler makes it.

In chunked prefill a row holds only a part of its prompt. `Scheduler._schedule_prefill` chooses where that part ends.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from longstride.engine.protocol import EngineError, ImageInput, SamplingSpec, TokenBitmask
from longstride.engine.request import Request
from longstride.kernels.layout import Row

# The most pages of waiting prompts that are hashed before one step, which takes about a millisecond. It thereby also
# limits the cached pages that new requests look up and lock.
MAX_HASHES_PER_STEP = 1024


class Admission(NamedTuple):
    """A request that takes a slot in this step."""

    slot: int
    sampling: SamplingSpec
    token_ids: Sequence[int]
    snapshot: int | None  # the state snapshot that it starts from
    images: Sequence[ImageInput]


class TokenWrite(NamedTuple):
    """Tokens that the host writes into a slot's sequence on the device."""

    slot: int
    position: int
    token_ids: Sequence[int]


class Batch(Struct, frozen=True, kw_only=True):
    """One step. Nothing changes it once it is scheduled."""

    number: int  # batches are numbered in the order of their launches
    rows: Mapping[Request, Row]
    needs_sync: bool  # whether the next batch cannot be scheduled before this one's tokens are seen

    # What the device needs before the step.
    admitted: Sequence[Admission]
    page_tables: Mapping[int, Sequence[int]]  # by slot, those that have changed
    draft_writes: Sequence[TokenWrite]  # each is a request's last token, and then its draft tokens
    bitmasks: Mapping[Request, Sequence[TokenBitmask]]  # for each sampled output of a constrained or biased request

    # What the device does after the step.
    drafting: Sequence[Request]  # the draft model runs for these
    snapshot_saves: Mapping[int, int]  # by snapshot, the slot whose state it gets

    # What the host needs to process the results.
    drafts: Mapping[Request, Sequence[int]]
    errors: Mapping[Request, EngineError]  # these requests fail in place of sampling


class Chunk(Struct):
    """The tokens that a step computes for one request, before any draft tokens are added to make its row."""

    request: Request
    start: int
    end: int
    num_outputs: int  # how many of its last tokens need logits
    num_accepted: int  # draft tokens of the request's previous row
    is_sampling: bool  # whether its last output is a new token


class BatchPlan:
    """A batch while it is being scheduled, and the budget that is left in it."""

    def __init__(self, max_tokens: int, max_outputs: int) -> None:
        self.tokens_left = max_tokens
        self.outputs_left = max_outputs
        self.decode_tokens_left = max_outputs  # a `Layout` holds no more decode tokens than outputs
        self.hashes_left = MAX_HASHES_PER_STEP

        self.chunks: list[Chunk] = []
        self.needs_sync = False
        self.admitted: list[Admission] = []
        self.bitmasks: dict[Request, list[TokenBitmask]] = {}
        self.drafting: list[Request] = []
        self.snapshot_saves: dict[int, int] = {}
        self.drafts: dict[Request, list[int]] = {}  # an empty list has only the last token written again
        self.errors: dict[Request, EngineError] = {}

    def freeze(self, number: int, page_tables: Mapping[int, Sequence[int]]) -> Batch:
        """Writes each chunk's row, with its draft tokens at the end."""
        rows = {}
        draft_writes = []
        for chunk in self.chunks:
            request = chunk.request
            num_drafts = 0
            if request in self.drafts:
                drafts = self.drafts[request]
                num_drafts = len(drafts)
                last = chunk.end - 1
                draft_writes.append(TokenWrite(request.slot, last, [request.tokens[last], *drafts]))

            length = chunk.end - chunk.start + num_drafts
            num_outputs = chunk.num_outputs + num_drafts
            rows[request] = Row(
                request.slot, chunk.start, length, request.prompt_length, num_outputs, num_drafts, chunk.num_accepted
            )

        return Batch(
            number=number,
            rows=rows,
            needs_sync=self.needs_sync,
            admitted=self.admitted,
            page_tables=page_tables,
            draft_writes=draft_writes,
            bitmasks=self.bitmasks,
            drafting=self.drafting,
            snapshot_saves=self.snapshot_saves,
            drafts=self.drafts,
            errors=self.errors,
        )
