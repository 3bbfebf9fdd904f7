"""A request inside the engine. Only the scheduler writes one, and nothing outside the engine holds one."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

from longstride.engine.protocol import (
    Constraints,
    EngineRequest,
    GrammarMatcher,
    ImageInput,
    LoraAdapter,
    SamplingSpec,
    TokenLimits,
    TokenLogprobs,
    unpack_token_ids,
)
from longstride.engine.routed_experts import RoutedExperts

NO_SLOT = -1


class RequestStatus(Enum):
    """Where a request stands."""

    WAITING = auto()  # it is new, or was preempted
    LOADING = auto()  # its prefix is coming from the host or disk cache, after which it is the first to wait
    RUNNING = auto()  # it has a slot and pages
    FINISHING = auto()  # its last step is in flight, and it has freed its slot and pages already
    FINISHED = auto()  # its last output is made
    ABORTED = auto()  # it ended without a last output


DONE = (RequestStatus.FINISHED, RequestStatus.ABORTED)


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    """One completion and its progress.

    The host may be a step ahead of the tokens that it has seen. So `tokens` tells what has come back from the device,
    and the positions tell what the launched steps will have done once they end, if they accept no draft token.
    """

    request_id: int
    prompt_length: int
    max_length: int  # of the prompt and the output together
    sampling: SamplingSpec
    cache_salt: str | None
    images: tuple[ImageInput, ...] = ()
    lora: LoraAdapter | None = None
    stop_token_ids: frozenset[int] = frozenset()
    grammar: GrammarMatcher | None = None
    token_limits: TokenLimits | None = None
    arrival_time: float = 0
    group_id: int = 0
    asked_priority: int | None = None  # in the client's sign
    forced_output: Sequence[int] = ()  # if given, its whole output, which is only scored
    routed_experts: RoutedExperts | None = None  # if it reports them

    status: RequestStatus = RequestStatus.WAITING
    priority: int = 0  # lower is more urgent; it falls if the request is promoted
    tokens: "array[int]"  # the prompt, then the output tokens that the host has seen
    # In the prefix cache. Once it has been admitted, there is one for each full page before its last token.
    page_keys: list[bytes] = field(default_factory=list)
    next_logits_position: int  # the first position whose logits are wanted and that no launched step computes
    num_drafts_in_flight: int = 0  # in launched rows whose results the host has not taken
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)

    num_pauses: int = 0  # the steps that it has sat out, in its slot, so that another request could run

    # Set by the loads since it began to wait.
    num_loads: int = 0
    num_resident_tokens: int = 0  # that the device had before the first of them
    has_read_disk: bool = False

    # Set when it is first admitted.
    queue_seconds: float | None = None
    cached_tokens: int = 0

    # Valid while it is running.
    slot: int = NO_SLOT
    num_computed_tokens: int = 0  # that the launched steps put into the cache, draft tokens aside
    num_accepted: int = 0  # draft tokens of its latest row that were accepted, once the host has seen that row

    # Set once it has met non-finite logits.
    is_isolated: bool = False  # it shares no pages and verifies no draft tokens
    first_valid_batch: int = 0  # its results from batches with lower numbers are dropped

    @classmethod
    def from_message(cls, message: EngineRequest, constraints: Constraints, arrival_time: float) -> Self:
        prompt_length = len(message.prompt_token_ids)
        scores_prompt = message.sampling.prompt_logprobs is not None
        return cls(
            request_id=message.request_id,
            prompt_length=prompt_length,
            max_length=prompt_length + message.max_tokens,
            sampling=message.sampling,
            cache_salt=message.cache_salt,
            images=message.images,
            lora=message.lora,
            stop_token_ids=message.stop_token_ids,
            grammar=constraints.grammar,
            token_limits=constraints.token_limits,
            arrival_time=arrival_time,
            group_id=message.request_id if message.group_id is None else message.group_id,
            asked_priority=message.priority,
            forced_output=unpack_token_ids(message.packed_forced_output) or (),
            routed_experts=RoutedExperts() if message.returns_routed_experts else None,
            tokens=array("i", message.packed_prompt),
            next_logits_position=0 if scores_prompt else prompt_length - 1,
        )

    @property
    def lora_digest(self) -> bytes | None:
        return self.lora.digest if self.lora else None

    @property
    def num_tokens(self) -> int:
        """The number of its tokens on the device once the launched steps end, draft tokens aside."""
        if self.next_logits_position < self.prompt_length:
            return self.prompt_length
        return self.next_logits_position + 1

    @property
    def max_num_tokens(self) -> int:
        """What `num_tokens` becomes if the launched steps accept all their draft tokens."""
        return self.num_tokens + self.num_drafts_in_flight

    @property
    def first_needed_position(self) -> int:
        """From here on it computes every token, even a cached one, for its logits or for its experts."""
        if self.routed_experts:
            return min(self.routed_experts.num_tokens, self.next_logits_position)
        return self.next_logits_position

    def num_full_pages(self, page_size: int) -> int:
        """Returns how many pages are full before the last token that the host has seen."""
        return (len(self.tokens) - 1) // page_size

    @property
    def finished(self) -> bool:
        return self.status in DONE

    def check_invariant(self) -> None:
        assert (
            0 <= self.num_computed_tokens <= self.next_logits_position < self.num_tokens
            and self.prompt_length <= len(self.tokens) <= min(self.num_tokens, self.max_length)
            and self.num_tokens <= self.max_length + 1  # a row that follows its last may be in flight
            and (self.slot != NO_SLOT) == (self.status is RequestStatus.RUNNING)
        )
