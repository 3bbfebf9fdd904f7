"""Turns the options into a rank's place among the others, and chooses how their collectives travel."""

import math
from dataclasses import replace

import torch

from longstride.config.options import EngineOptions
from longstride.kernels.ops.all_reduce import PeerMemoryOps
from longstride.kernels.ops.core import Kernels
from longstride.parallel.groups import DistributedGroup
from longstride.parallel.launch import RankPlacement
from longstride.parallel.links import Link
from longstride.parallel.ranks import RankCoordinator
from longstride.parallel.state import ParallelState
from longstride.platform.gpus import GpuPlatform
from longstride.startup.capacity_plan import Notice


def new_ranks(options: EngineOptions, place: RankPlacement, link: Link | None = None) -> RankCoordinator:
    ep_size = math.gcd(options.ep_size, options.tp_size)
    parallel = ParallelState(place.rank, options.tp_size, options.dcp_size, options.dcp_comm_backend, ep_size=ep_size)
    return RankCoordinator(parallel, place, options.watchdog_timeout, link)


def avoid_uncapturable_collectives(
    options: EngineOptions, gpus: GpuPlatform, parallel: ParallelState, notice: Notice
) -> EngineOptions:
    """Keeps out of graphs the collectives that these GPUs cannot capture. No bit changes."""
    if options.enforce_eager:
        return options
    library = gpus.dist_backend.upper()
    if not gpus.captures_all_gather:
        notice("torch %s cannot capture %s; using --enforce-eager", torch.__version__, library)
        return replace(options, enforce_eager=True)

    if not gpus.captures_all_to_all:
        if parallel.dcp_size > 1 and parallel.dcp_comm_backend == "a2a":
            notice("%s's all-to-all is not captured; using --dcp-comm-backend ag_rs", library)
        parallel.allows_all_to_all = False
        parallel.dcp_comm_backend = "ag_rs"
    return options


def set_up_peer_memory(options: EngineOptions, kernels: Kernels, parallel: ParallelState, notice: Notice) -> None:
    """Lets each group of NVIDIA GPUs on one host run its small collectives through peer memory. No bit changes."""
    is_nvidia = kernels.device.type == "cuda" and not torch.version.hip
    if options.disable_custom_all_reduce or not is_nvidia or not isinstance(kernels, PeerMemoryOps):
        return

    from longstride.parallel.peer_access import connect_peers  # only Linux has CUDA's bindings

    for group in dict.fromkeys([parallel.tp_group, parallel.dcp_group]):  # the two may be the same
        if isinstance(group, DistributedGroup):
            fault = connect_peers(kernels, group)
            if fault:
                notice("small steps use NCCL, since peer memory does not work: %s", fault)
