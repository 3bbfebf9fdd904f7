"""Dividing a host's CPUs among its ranks."""

import pytest

from longstride.platform import cores
from longstride.platform.affinity import select_cpus

ALL_CPUS = set(range(16))


@pytest.fixture(autouse=True)
def two_numa_nodes(tmp_path, monkeypatch):
    """Cores 0 to 7 alternate between the nodes, and CPU n + 8 is the second thread of core n."""
    for cpu in ALL_CPUS:
        folder = tmp_path / f"cpu{cpu}"
        (folder / f"node{cpu % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        core = cpu % 8
        (folder / "topology/thread_siblings_list").write_text(f"{core},{core + 8}")
    monkeypatch.setattr(cores, "TOPOLOGY", tmp_path)


@pytest.mark.parametrize(
    ("allowed_cpus", "cpus_by_rank"),
    [
        (ALL_CPUS, [ALL_CPUS]),
        (ALL_CPUS, [{0, 2, 4, 6, 8, 10, 12, 14}, {1, 3, 5, 7, 9, 11, 13, 15}]),
        (ALL_CPUS, [{0, 2, 8, 10}, {4, 6, 12, 14}, {1, 3, 9, 11}, {5, 7, 13, 15}]),
        ({3, 5, 7, 11}, [{3, 5, 11}, {7}]),  # a second server, confined to a part of one node
        ({1, 2, 3, 5, 7}, [{1, 3}, {5, 7}, {2}]),
        ({4, 12}, [{4, 12}, {4, 12}]),
    ],
)
def test_each_rank_gets_whole_cores_of_one_node(allowed_cpus, cpus_by_rank):
    num_ranks = len(cpus_by_rank)
    assert [select_cpus(allowed_cpus, rank, num_ranks) for rank in range(num_ranks)] == cpus_by_rank
