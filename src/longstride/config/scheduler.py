"""The options that size the caches and the batch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from longstride.config.fields import Fraction, NonNegativeInt, PositiveInt, TokenCount, option
from longstride.config.limits import MAX_PRIORITY
from longstride.config.validation import Rule

SchedulingPolicyName = Literal["fair", "priority", "fcfs"]
Priority = Annotated[int, Rule(f"an integer from -{MAX_PRIORITY} to {MAX_PRIORITY}", ge=-MAX_PRIORITY, le=MAX_PRIORITY)]


@dataclass(frozen=True, kw_only=True)
class SchedulerOptions:
    """Says how much memory the engine takes, and how many requests and tokens it schedules."""

    context_length: TokenCount | None = option(
        None,
        "The most tokens in a prompt and its completion. Default: the model's, lowered to what fits.",
        aliases=("max_model_len",),
    )
    max_total_tokens: TokenCount | None = option(
        None,
        "The KV cache's capacity in tokens. Default: what fits.",
    )
    mem_fraction_static: Fraction | None = option(
        None,
        "The fraction of free memory that weights and caches may take. Default: 0.85, or more if they need it.",
        aliases=("gpu_memory_utilization",),
    )
    max_running_requests: PositiveInt | None = option(
        None,
        "The most requests that run at once. Default: 64, lowered to what fits.",
        aliases=("max_num_seqs",),
    )
    max_queued_requests: PositiveInt = option(
        4096,
        "The most requests that may wait in a server's queue.",
    )
    disable_radix_cache: bool = option(
        False,
        "Turn prefix caching off.",
        aliases=("no_enable_prefix_caching",),
    )
    chunked_prefill_size: TokenCount | None = option(
        None,
        "The most tokens in one step; a longer prompt is prefilled in chunks. Default: chosen for the device.",
        aliases=("max_num_batched_tokens",),
    )
    long_prefill_token_threshold: NonNegativeInt = option(
        0,
        "The most tokens of one prompt in a step, which shortens the pauses of running streams. 0 is no limit.",
    )
    scheduling_policy: SchedulingPolicyName = option(
        "fair",
        "fair (or priority) lets short and urgent requests pass. fcfs keeps the order of arrival.",
        aliases=("schedule_policy",),
    )
    enable_priority_scheduling: bool = option(
        False,
        "Read priorities as SGLang does, under any policy: higher values first, and requests without one last.",
    )
    schedule_low_priority_values_first: bool = option(
        False,
        "Put lower values first even with --enable-priority-scheduling.",
    )
    default_priority_value: Priority | None = option(
        None,
        "The priority of a request that gives none.",
    )
    priority_scheduling_preemption_threshold: NonNegativeInt = option(
        10,
        "A waiting request preempts a running one whose priority is worse by more than this.",
    )
    disable_priority_preemption: bool = option(
        False,
        "Never preempt a running request to admit a more urgent one.",
    )
