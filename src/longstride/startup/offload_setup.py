"""Sizes the host cache and the disk cache, and starts them on each rank."""

import math
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from longstride.cache.offload.copier import Copier, new_copier
from longstride.cache.offload.disk_cache import DiskCache
from longstride.cache.offload.files import CacheFiles, list_stored_files
from longstride.cache.offload.host_cache import HostCache, HostLayout
from longstride.cache.offload.worker import TransferWorker
from longstride.config.options import EngineOptions
from longstride.engine.model_runner import ModelRunner
from longstride.engine.transfers import OffloadPlan, Transfers
from longstride.errors import LongstrideError, format_bytes
from longstride.parallel.ranks import RankCoordinator
from longstride.platform.memory import host_memory
from longstride.platform.replica import this_replica
from longstride.platform.user_cache import private_folder
from longstride.startup.capacity_plan import Notice
from longstride.startup.fingerprint import digest

DEFAULT_HOST_FRACTION = 0.25  # of the memory that is free once the weights are loaded
MAX_HOST_FRACTION = 0.8
MIN_FREE_FRACTION = 0.125  # the host cache stops growing while less than this much of that memory is left
DEFAULT_DISK_BYTES = 100 * 2**30
MIN_GPU_TOKENS = 256  # a GPU computes fewer sooner than it loads them


def check_cache_dir(options: EngineOptions) -> Path | None:
    """Returns the disk cache's folder, if there is one. It refuses one that cannot be used."""
    if options.prefix_cache_dir is None:
        return None
    if options.disable_radix_cache:
        raise LongstrideError("--prefix-cache-dir needs the prefix cache; leave out --disable-radix-cache")

    cache_dir = Path(options.prefix_cache_dir).expanduser().absolute()
    try:
        private_folder(cache_dir)
    except OSError as error:
        raise LongstrideError(f"cannot use --prefix-cache-dir {cache_dir}: {error}; choose another folder") from None
    return cache_dir


def start_offload(
    options: EngineOptions, runner: ModelRunner, ranks: RankCoordinator, describe: Callable[[], object], notice: Notice
) -> Transfers | None:
    """Returns None if neither cache is on. `describe` gives all that this rank's cached bits depend on.

    It takes no memory yet, and all ranks call it together.
    """
    device = runner.kernels.device
    is_on_gpu = device.type != "cpu"
    has_host_cache = is_on_gpu if options.host_cache_bytes is None else options.host_cache_bytes > 0
    cache_dir = check_cache_dir(options)
    if not runner.capacity.prefix_caching or not (has_host_cache or cache_dir):
        return None

    copier = new_copier(runner.cache, device)
    num_local_ranks = ranks.placement.local_world_size
    free_bytes = host_memory(num_local_ranks).free

    layout = None
    if has_host_cache:
        layout = _plan_host_cache(_host_bytes(options, free_bytes, num_local_ranks, notice), copier, ranks)
    host = HostCache(layout, copier) if layout else None
    disk = _open_disk_cache(cache_dir, options, describe, copier, ranks) if cache_dir else None
    if host is None and disk is None:
        return None

    plan = OffloadPlan(
        host=layout,
        has_free_memory=partial(_has_free_memory, int(free_bytes * MIN_FREE_FRACTION), num_local_ranks),
        min_pages=math.ceil(MIN_GPU_TOKENS / runner.capacity.page_size) if is_on_gpu else 1,
        has_page_bytes=copier.page_bytes > 0,
    )
    return Transfers(plan, TransferWorker(copier, host, disk), runner.broadcast, ranks)


def _host_bytes(options: EngineOptions, free_bytes: int, num_local_ranks: int, notice: Notice) -> int:
    """Returns one rank's share. `free_bytes` is its share of the free memory."""
    if options.host_cache_bytes is None:
        return int(free_bytes * DEFAULT_HOST_FRACTION)

    asked = options.host_cache_bytes // num_local_ranks
    allowed = int(free_bytes * MAX_HOST_FRACTION)
    if asked > allowed:
        notice("the host cache is lowered to %s, to fit in the free memory", format_bytes(allowed * num_local_ranks))
    return min(asked, allowed)


def _plan_host_cache(num_bytes: int, copier: Copier, ranks: RankCoordinator) -> HostLayout | None:
    """Ranks may differ in memory and in the sizes of their shards, and all take the fewest blocks that any has."""
    page_bytes = copier.page_bytes or copier.snapshot_bytes
    blocks_per_snapshot = ranks.broadcast_object(lambda: math.ceil(copier.snapshot_bytes / page_bytes))
    block_bytes = max(copier.page_bytes, math.ceil(copier.snapshot_bytes / max(1, blocks_per_snapshot)))

    block_counts = ranks.gather_object(num_bytes // block_bytes)
    num_blocks = ranks.broadcast_object(lambda: min(block_counts))
    return HostLayout(num_blocks, blocks_per_snapshot, block_bytes) if num_blocks else None


def _has_free_memory(min_free_bytes: int, num_local_ranks: int) -> bool:
    return host_memory(num_local_ranks).free > min_free_bytes


def _open_disk_cache(
    cache_dir: Path, options: EngineOptions, describe: Callable[[], object], copier: Copier, ranks: RankCoordinator
) -> DiskCache:
    """A rank's bits depend on the other ranks too, so its fingerprint covers them all."""
    ranks.is_loading = True
    own_digest = digest(describe())
    ranks.is_loading = False
    digests = ranks.gather_object(own_digest.hex())
    fingerprint = digest([ranks.broadcast_object(lambda: digests), ranks.parallel.rank])

    num_local_ranks = ranks.placement.local_world_size
    max_bytes = options.disk_cache_bytes or _default_disk_bytes(cache_dir)
    files = CacheFiles(cache_dir, fingerprint, max_bytes, num_local_ranks * this_replica().dp_size)
    return DiskCache(files, copier, is_interrupted=lambda: ranks.is_interrupted)


def _default_disk_bytes(cache_dir: Path) -> int:
    own_bytes = sum(file.num_bytes for file in list_stored_files(private_folder(cache_dir)))
    return min(DEFAULT_DISK_BYTES, (shutil.disk_usage(cache_dir).free + own_bytes) // 2)
