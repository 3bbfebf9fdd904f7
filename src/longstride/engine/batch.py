"""What the scheduler hands to the model runner, and the plan from which the scheduler makes it.

In chunked prefill a row holds only a part of its prompt. `scheduler.rows` chooses where that part ends.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from longstride.engine.protocol import EngineError, ImageInput, LoraAdapter, SamplingSpec, TokenBitmask
from longstride.engine.request import Request
from longstride.kernels.layout import Row
from longstride.speculation.draft_source import DraftSource

# The most pages of waiting prompts that are hashed before one step, which takes about a millisecond. It thereby also
# limits the cached pages that new requests look up and lock.
MAX_HASHES_PER_STEP = 1024


class Admission(NamedTuple):
    """A request that takes a slot in this step."""

    slot: int
    sampling: SamplingSpec
    token_ids: Sequence[int]
    forced_tokens: Sequence[int]  # those of its forced output that follow `token_ids`
    position: int  # of the first token that it computes
    snapshot: int | None  # the state snapshot that it starts from
    images: Sequence[ImageInput]
    lora: LoraAdapter | None
    lora_index: int


class Batch(Struct, frozen=True, kw_only=True):
    """One step. Nothing changes it, but `Scheduler.add_late_bitmasks` may replace it before it samples."""

    number: int  # batches are numbered in the order of their launches
    rows: Mapping[Request, Row]

    # What the device needs before the step.
    admitted: Sequence[Admission]
    page_tables: Mapping[int, Sequence[int]]  # by slot, those that have changed; a freed slot's is empty
    drafts: Mapping[Request, DraftSource]  # of the rows that have any

    # What the device needs before it samples. A constrained or biased row has a bitmask for its first sampled output,
    # and one after each draft token that it may accept.
    bitmasks: Mapping[Request, Sequence[TokenBitmask]]
    awaiting_bitmasks: Sequence[Request]  # theirs depend on tokens that were in flight when the batch was scheduled

    # What the device does after the step.
    drafting: Sequence[Request]  # the draft model runs for these
    snapshot_saves: Mapping[int, int]  # by snapshot, the slot whose state it gets

    # What the host needs to process the results.
    errors: Mapping[Request, EngineError]  # these requests fail in place of sampling

    def is_valid_for(self, request: Request) -> bool:
        """Returns False if the request has ended or begun again since this batch was scheduled."""
        return not request.finished and self.number >= request.first_valid_batch


class Chunk(Struct):
    """The tokens that a step computes for one request, before any draft tokens are added to make its row."""

    request: Request
    start: int
    end: int
    num_outputs: int  # how many of its last tokens need logits
    num_accepted: int  # draft tokens of the request's previous row, or UNKNOWN_ACCEPTED
    is_sampling: bool  # whether its last output is a new token


class BatchPlan:
    """A batch while it is being scheduled, and the budget that is left in it."""

    def __init__(self, max_tokens: int, max_outputs: int) -> None:
        self.tokens_left = max_tokens
        self.outputs_left = max_outputs
        self.decode_tokens_left = max_outputs  # a `Layout` holds no more decode tokens than outputs
        self.hashes_left = MAX_HASHES_PER_STEP

        self.paused: list[Request] = []  # running requests that have no row, and do not count as running
        self.chunks: list[Chunk] = []
        self.may_draft = True
        self.admitted: list[Admission] = []
        self.bitmasks: dict[Request, list[TokenBitmask]] = {}
        self.awaiting_bitmasks: list[Request] = []
        self.drafting: list[Request] = []
        self.snapshot_saves: dict[int, int] = {}
        self.drafts: dict[Request, DraftSource] = {}
        self.errors: dict[Request, EngineError] = {}

    def num_drafts(self, request: Request) -> int:
        return self.drafts[request].num_drafts if request in self.drafts else 0

    def freeze(self, number: int, page_tables: Mapping[int, Sequence[int]]) -> Batch:
        """Writes each chunk's row, with its draft tokens at the end."""
        rows = {}
        for chunk in self.chunks:
            request = chunk.request
            num_drafts = self.num_drafts(request)
            length = chunk.end - chunk.start + num_drafts
            num_outputs = chunk.num_outputs + num_drafts
            rows[request] = Row(
                request.slot, chunk.start, length, request.prompt_length, num_outputs, num_drafts, chunk.num_accepted
            )

        return Batch(
            number=number,
            rows=rows,
            admitted=self.admitted,
            page_tables=page_tables,
            drafts=self.drafts,
            bitmasks=self.bitmasks,
            awaiting_bitmasks=self.awaiting_bitmasks,
            drafting=self.drafting,
            snapshot_saves=self.snapshot_saves,
            errors=self.errors,
        )
