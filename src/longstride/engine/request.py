"""A request's progress, and what a step reports about it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longstride.engine.guide import Guide
from longstride.engine.params import SamplingParams

FinishReason = Literal["stop", "length", "error"]


class TokenLogprobs(NamedTuple):
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens, best first


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then the generated tokens that the host has seen
    prompt_length: int
    max_length: int
    params: SamplingParams
    settings: NDArray[np.int32]  # its `sampling.SETTINGS` record
    stop_tokens: frozenset[int]
    next_output: int  # the first position whose logits no launched step computes
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    guide: Guide | None = None  # set before it is submitted
    cached_tokens: int = 0  # of its prompt, known by its first token
    finished: bool = False
    failure: str | None = None  # why its guide ended it

    # Held while it runs.
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # the tokens that launched steps put into the cache, drafts aside
    accepted: int = 0  # the drafts of its last row that proved right

    @property
    def length(self) -> int:
        """Its tokens on the device once the launched steps end."""
        return max(self.prompt_length, self.next_output + 1)


class Update(NamedTuple):
    """One generated token. With the reason "error" there is none: it is -1, and the request has its `failure`."""

    request: Request
    token: int
    logprobs: TokenLogprobs | None
    finish_reason: FinishReason | None
