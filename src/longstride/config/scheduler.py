"""The options that size the caches and the batch."""

from dataclasses import dataclass

from longstride.config.fields import Fraction, PositiveInt, TokenCount, option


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
