"""Checks that all ranks are set up alike, and finds the memory that every one of them has."""

import json
import zlib
from typing import NamedTuple

from longstride.checkpoint.config import ModelConfig
from longstride.config.fields import to_flag
from longstride.config.options import EngineOptions
from longstride.errors import LongstrideError
from longstride.kernels.ops.core import Kernels
from longstride.parallel.ranks import RankCoordinator
from longstride.speculation.drafters.base import Drafter

_SHARED_OPTIONS = (
    "quantization",
    "kv_cache_dtype",
    "load_format",
    "dcp_size",
    "dcp_comm_backend",
    "disable_custom_all_reduce",
    "ep_size",
    "enforce_eager",
    "speculative_draft_head",
    "speculative_draft_model_quantization",
)


class RankMemory(NamedTuple):
    """A rank's weights and its free memory, in bytes."""

    weight_bytes: int
    device_free: int
    host_free: int


def shared_settings(
    options: EngineOptions, kernels: Kernels, config: ModelConfig, drafter: Drafter | None
) -> dict[str, str]:
    """Returns what all ranks must share, since each samples for itself and must draw the same tokens."""
    settings = {to_flag(name): str(getattr(options, name)) for name in _SHARED_OPTIONS}
    settings["device"] = f"{kernels.device.type} ({kernels.target})"
    settings["--dtype"] = str(kernels.dtype)
    settings["host cache"] = {None: "the default", 0: "off"}.get(options.host_cache_bytes, "on")
    settings["disk cache"] = "on" if options.prefix_cache_dir else "off"
    settings["drafter"] = "none"
    if drafter:
        settings["drafter"] = f"{drafter.algorithm} of {drafter.num_drafts} to {drafter.max_drafts}"

    config_bytes = json.dumps(config.values, sort_keys=True).encode()
    settings["checksum of config.json"] = f"{zlib.crc32(config_bytes):08x}"
    return settings


def agree(ranks: RankCoordinator, memory: RankMemory, settings: dict[str, str]) -> RankMemory:
    """Returns, on rank 0, the most weights and the least free memory of any rank. It raises if a setting differs."""
    gathered = ranks.gather_object((memory, settings))
    for rank, (values, other_settings) in enumerate(gathered):
        _check_same(rank, settings, other_settings)
        other = RankMemory(*values)
        memory = RankMemory(
            weight_bytes=max(memory.weight_bytes, other.weight_bytes),
            device_free=min(memory.device_free, other.device_free),
            host_free=min(memory.host_free, other.host_free),
        )
    return memory


def _check_same(rank: int, settings: dict[str, str], other_settings: dict[str, str]) -> None:
    for name, value in settings.items():
        other_value = other_settings.get(name, value)  # a host with its own copy in a folder names no commit
        if other_value != value:
            raise LongstrideError(f"rank {rank}'s {name} is {other_value}, and rank 0's is {value}; make them equal")
