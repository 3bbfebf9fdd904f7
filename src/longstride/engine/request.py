"""A request's progress, and what a step reports about it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longstride.cache.prefix_tree import Node
from longstride.config.sampling_params import SamplingParams
from longstride.engine.grammar_matcher import GrammarMatcher
from longstride.engine.token_limits import TokenLimits
from longstride.errors import LongstrideError

FinishReason = Literal["stop", "length", "error"]


class TokenLogprobs(NamedTuple):
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens, best first


@dataclass(eq=False, slots=True)
class Request:
    tokens: list[int]  # the prompt, then the generated tokens that the host has seen
    prompt_length: int
    max_length: int
    params: SamplingParams
    settings: NDArray[np.int32]  # its `sampling.SETTINGS` record
    stop_tokens: frozenset[int]
    next_output: int  # the first position whose logits no launched step computes
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    guide: GrammarMatcher | None = None  # set before it is submitted
    limits: TokenLimits | None = None
    cached_tokens: int = 0  # of its prompt, known by its first token
    finished: bool = False
    failure: LongstrideError | None = None  # a RequestError if its guide ended it, and otherwise a GenerationError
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


class Update(NamedTuple):
    """One generated token. With the reason "error" there is none: it is -1, and the request has its `failure`."""

    request: Request
    token: int
    logprobs: TokenLogprobs | None
    finish_reason: FinishReason | None
