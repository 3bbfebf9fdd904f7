"""Gives each CPU rank of a host cores of its own. Memory follows, as a page lies on the node that first writes it."""

from collections import defaultdict

from longstride.parallel.state import even_split
from longstride.platform import cores


def own_cpus(allowed: set[int], index: int, ranks: int) -> set[int]:
    """Whole cores, on one NUMA node if there are as many ranks as nodes. With too few cores, ranks share them all."""
    by_node: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for cpu in sorted(allowed):
        node = next((cores.TOPOLOGY / f"cpu{cpu}").glob("node[0-9]*"), None)
        by_node[node.name if node else ""][cores.siblings(cpu)].add(cpu)
    nodes = [list(node.values()) for node in by_node.values()]
    every = [core for node in nodes for core in node]
    if ranks > len(every):
        return allowed
    if ranks <= len(nodes):
        return set().union(*(core for node in even_split(len(nodes), ranks, index) for core in nodes[node]))
    takers = [1] * len(nodes)
    for _ in range(ranks - len(nodes)):  # each further rank goes where it gets the most cores
        takers[max(range(len(nodes)), key=lambda node: len(nodes[node]) / (takers[node] + 1))] += 1
    shares = [
        [node[i] for i in even_split(len(node), n, k)] for node, n in zip(nodes, takers, strict=True) for k in range(n)
    ]
    return set().union(*shares[index])
