"""The routes from which routers read how busy a server is."""

import time

from fastapi import FastAPI, Response

from longstride.engine.protocol import EngineClient, EngineInfo, Stats
from longstride.platform.logs import format_time
from longstride.server.async_engine import AsyncEngine
from longstride.server.common.encoding import Json, json_response
from longstride.server.settings import GetLoadFormat
from longstride.server.stats_logger import Activity, StatsLogger


def add_routes(
    app: FastAPI, client: EngineClient, engine: AsyncEngine, stats_logger: StatsLogger, get_load_format: GetLoadFormat
) -> None:
    @app.get("/v1/loads")
    async def loads() -> Response:
        """SGLang's form, with an entry for each live replica."""
        recent = stats_logger.recent_activity()
        replicas = client.stats().of_each_replica()
        entries = []
        for dp_rank, stats in replicas.items():
            entries.append({"dp_rank": dp_rank} | _describe_load(stats, client.info, recent))
        return json_response({"timestamp": format_time(time.time()), "dp_rank_count": len(entries), "loads": entries})

    @app.get("/get_load")
    async def get_load() -> Response:
        """SGLang's older form, or vllm-router's. Each router refuses the other's, and their requests look the same."""
        if get_load_format == "vllm-router":
            return json_response({"load": engine.admission.num_admitted})

        entries = []
        for dp_rank, stats in client.stats().of_each_replica().items():
            entry = {
                "dp_rank": dp_rank,
                "num_reqs": stats.num_running + stats.num_waiting,
                "num_waiting_reqs": stats.num_waiting,
                "num_tokens": stats.num_used_tokens + stats.num_waiting_tokens,
            }
            entries.append(entry)
        return json_response(entries)

    @app.get("/load")
    async def load() -> Response:
        """vLLM's form."""
        return json_response({"server_load": engine.admission.num_admitted})


def _describe_load(stats: Stats, info: EngineInfo, recent: Activity) -> Json:
    """Capacities and the hit rate are means over the replicas.

    `gen_throughput` is left out. Ours is a mean over idle time too, and smg spreads requests less evenly with it.
    """
    kv_cache_tokens = info.kv_cache_tokens // info.dp_size
    max_running_requests = info.max_running_requests // info.dp_size
    return {
        "num_running_reqs": stats.num_running,
        "num_waiting_reqs": stats.num_waiting,
        "num_total_reqs": stats.num_running + stats.num_waiting,
        "num_used_tokens": stats.num_used_tokens,
        "num_total_tokens": stats.num_used_tokens + stats.num_waiting_tokens,
        "num_waiting_uncached_tokens": stats.num_waiting_tokens,  # a prompt is looked up only when its turn comes
        "max_total_num_tokens": kv_cache_tokens,
        "max_running_requests": max_running_requests,
        "token_usage": stats.kv_cache_usage(kv_cache_tokens),
        "utilization": stats.num_running / max_running_requests,
        "cache_hit_rate": recent.prefix_hit_rate,
    }
