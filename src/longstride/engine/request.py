"""A request's progress, and what a step reports about it."""

from dataclasses import dataclass, field

from longstride.cache.prefix_tree import Node
from longstride.engine.protocol import (
    Constraints,
    EngineError,
    EngineRequest,
    GrammarMatcher,
    SamplingSpec,
    TokenLimits,
    TokenLogprobs,
)


@dataclass(eq=False, slots=True)
class Request:
    request_id: int
    tokens: list[int]  # the prompt, then the generated tokens that the host has seen
    prompt_length: int
    max_length: int
    params: SamplingSpec
    cache_salt: str | None
    arrival_time: float
    stop_tokens: frozenset[int]
    next_output: int  # the first position whose logits no launched step computes
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    guide: GrammarMatcher | None = None  # set before it is submitted
    limits: TokenLimits | None = None
    cached_tokens: int = 0  # of its prompt, known by its first token
    finished: bool = False
    failure: EngineError | None = None
    queue_seconds: float = 0
    isolated: bool = False  # it met non-finite logits, so it shares no pages and verifies no drafts
    started: bool = False
    keys: list[bytes] = field(default_factory=list)  # of its pages in the prefix tree

    # Held while it runs.
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    path: list[Node] = field(default_factory=list)  # its first pages, which are in the prefix tree
    cuts: list[int] = field(default_factory=list)  # where its rows must yet end, so that its state can be saved
    computed: int = 0  # the tokens that launched steps put into the cache, drafts aside
    accepted: int = 0  # the drafts of its last row that proved right

    @property
    def length(self) -> int:
        """Its tokens on the device once the launched steps end."""
        return self.next_output + 1 if self.next_output >= self.prompt_length else self.prompt_length


def new_request(message: EngineRequest, constraints: Constraints, arrival_time: float) -> Request:
    prompt_length = len(message.prompt_token_ids)
    return Request(
        request_id=message.request_id,
        tokens=list(message.prompt_token_ids),
        prompt_length=prompt_length,
        max_length=prompt_length + message.max_tokens,
        params=message.sampling,
        cache_salt=message.cache_salt,
        arrival_time=arrival_time,
        stop_tokens=message.stop_token_ids,
        next_output=prompt_length - 1 if message.sampling.prompt_logprobs is None else 0,
        guide=constraints.grammar,
        limits=constraints.token_limits,
    )
