"""Describes several replicas as one engine."""

from collections.abc import Sequence

from msgspec import structs

from longstride.engine.protocol import EngineInfo, Stats
from longstride.errors import LongstrideError

# The fields of `Stats` that say what an engine holds now, and that replicas add up.
_GAUGES = (
    "num_running",
    "num_waiting",
    "num_waiting_tokens",
    "num_free_slots",
    "num_used_tokens",
    "num_evictable_tokens",
    "num_snapshots",
    "host_cache_bytes",
)
_SUMMED = [field.name for field in structs.fields(Stats) if field.type is int]

# The fields of `EngineInfo` that decide which requests an engine takes, or what it answers. Memory may change them.
_MUST_AGREE = ("device_type", "page_size", "vision", "lora", "speculative_algorithm", "max_drafts")


def merge_info(infos: Sequence[EngineInfo]) -> EngineInfo:
    """A request must fit on any replica, so the context is the shortest. Capacities add up."""
    first = infos[0]
    for dp_rank, info in enumerate(infos):
        for name in _MUST_AGREE:
            if getattr(info, name) != getattr(first, name):
                raise LongstrideError(
                    f"replicas 0 and {dp_rank} differ in their {name}; give them equal devices and free memory"
                )

    return structs.replace(
        first,
        dp_size=len(infos),
        max_model_len=min(info.max_model_len for info in infos),
        max_batch_tokens=min(info.max_batch_tokens for info in infos),
        max_running_requests=sum(info.max_running_requests for info in infos),
        kv_cache_tokens=sum(info.kv_cache_tokens for info in infos),
        num_cpu_threads=sum(info.num_cpu_threads for info in infos),
    )


def merge_stats(all_stats: Sequence[Stats]) -> Stats:
    merged = structs.replace(all_stats[0])
    for name in _SUMMED:
        setattr(merged, name, sum(getattr(stats, name) for stats in all_stats))
    merged.window_usage = sum(stats.window_usage for stats in all_stats) / len(all_stats)
    merged.disk_cache_bytes = max(stats.disk_cache_bytes for stats in all_stats)  # they share one folder
    merged.control_error = next(filter(None, (stats.control_error for stats in all_stats)), None)

    by_position = zip(*(stats.num_accepted_by_position for stats in all_stats), strict=True)
    merged.num_accepted_by_position = [sum(counts) for counts in by_position]
    return merged


def without_gauges(stats: Stats) -> Stats:
    """Returns the stats of a replica that has failed. What it has done still counts, so that no counter falls."""
    return structs.replace(stats, **dict.fromkeys(_GAUGES, 0), window_usage=0.0, control_error=None)
