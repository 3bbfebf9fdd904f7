"""Gives each CPU rank and each replica of a host cores of its own.

Memory follows the cores, because Linux puts a page on the NUMA node that first writes it.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from longstride.platform.cores import numa_node, physical_core
from longstride.platform.partition import even_split

Core = set[int]  # the logical CPUs of one physical core


class CpuBinding:
    """Binds the calling thread to one rank's CPUs while it computes. It does nothing until `claim` is called."""

    def __init__(self) -> None:
        self._own_cpus: set[int] | None = None
        self._unbound_cpus: set[int] | None = None

    def claim(self, local_rank: int, local_world_size: int) -> None:
        """Chooses this rank's CPUs among those that the thread may use, and binds the thread to them."""
        if hasattr(os, "sched_setaffinity"):
            self._own_cpus = select_cpus(os.sched_getaffinity(0), local_rank, local_world_size)
            self.bind()

    def bind(self) -> None:
        if self._own_cpus:
            self._unbound_cpus = os.sched_getaffinity(0)
            os.sched_setaffinity(0, self._own_cpus)

    def unbind(self) -> None:
        if self._unbound_cpus:
            os.sched_setaffinity(0, self._unbound_cpus)


def select_cpus(allowed_cpus: set[int], local_rank: int, local_world_size: int) -> set[int]:
    """Returns one rank's whole cores, which are on one NUMA node if there are at least as many ranks as nodes.

    With fewer cores than ranks, all ranks share all of them.
    """
    nodes = _cores_by_node(allowed_cpus)
    num_cores = sum(len(cores) for cores in nodes)
    if local_world_size > num_cores:
        return allowed_cpus

    if local_world_size <= len(nodes):
        own_nodes = even_split(len(nodes), local_world_size, local_rank)
        own_cores = [core for node in own_nodes for core in nodes[node]]
    else:
        own_cores = _split_nodes(nodes, local_world_size)[local_rank]
    return set().union(*own_cores)


def select_replica_cpus(dp_rank: int, dp_size: int) -> set[int] | None:
    """Returns one replica's CPUs, if the system can bind to them. With too few cores, replicas share single ones."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    allowed_cpus = os.sched_getaffinity(0)
    num_cores = len({physical_core(cpu) for cpu in allowed_cpus})
    num_parts = min(dp_size, num_cores)
    return select_cpus(allowed_cpus, dp_rank % num_parts, num_parts)


@contextmanager
def thread_bound_to(cpus: set[int] | None) -> Iterator[None]:
    """Binds the calling thread during the block. A process that it starts meanwhile stays bound."""
    if cpus is None:
        yield
        return

    previous_cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous_cpus)


def _cores_by_node(cpus: set[int]) -> list[list[Core]]:
    nodes: dict[str, dict[str, Core]] = defaultdict(dict)
    for cpu in sorted(cpus):
        cores = nodes[numa_node(cpu)]
        cores.setdefault(physical_core(cpu), set()).add(cpu)
    return [list(cores.values()) for cores in nodes.values()]


def _split_nodes(nodes: list[list[Core]], num_ranks: int) -> list[list[Core]]:
    """Returns each rank's cores. Every node gets a rank, and each further rank goes where it gets the most cores."""
    ranks_per_node = [1] * len(nodes)

    def cores_for_one_more_rank(node: int) -> float:
        return len(nodes[node]) / (ranks_per_node[node] + 1)

    for _ in range(num_ranks - len(nodes)):
        best_node = max(range(len(nodes)), key=cores_for_one_more_rank)
        ranks_per_node[best_node] += 1

    cores_by_rank = []
    for cores, num_node_ranks in zip(nodes, ranks_per_node, strict=True):
        for index in range(num_node_ranks):
            part = even_split(len(cores), num_node_ranks, index)
            cores_by_rank.append(cores[part.start : part.stop])
    return cores_by_rank
