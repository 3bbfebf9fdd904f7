"""What the engine has done and holds, for metrics and logs."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Stats:
    # Now.
    running: int = 0
    waiting: int = 0
    used_tokens: int = 0  # in the pages of running requests
    cached_tokens: int = 0  # in the pages that only the prefix cache holds
    cached_states: int = 0

    # Since the start.
    prompt_tokens: int = 0
    prompt_hits: int = 0  # those of them that came from the prefix cache
    generated_tokens: int = 0
    preemptions: int = 0
    non_finite_requests: int = 0  # that failed because their logits were NaN or infinite
    verifies: int = 0  # rows with drafts
    drafts: int = 0
    accepted: Counter[int] = field(default_factory=Counter)  # drafts, by their place in the chain from 0
