import pytest

from longstride.platform import cores
from longstride.platform.affinity import own_cpus

EVERY = set(range(16))


@pytest.fixture(autouse=True)
def two_nodes(tmp_path, monkeypatch):
    """Cores 0 to 7 alternate between the nodes, and CPU n + 8 is the second thread of core n."""
    for cpu in EVERY:
        (tmp_path / f"cpu{cpu}/node{cpu % 2}").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology").mkdir()
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}")
    monkeypatch.setattr(cores, "TOPOLOGY", tmp_path)


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        (EVERY, [EVERY]),
        (EVERY, [{0, 2, 4, 6, 8, 10, 12, 14}, {1, 3, 5, 7, 9, 11, 13, 15}]),
        (EVERY, [{0, 2, 8, 10}, {4, 6, 12, 14}, {1, 3, 9, 11}, {5, 7, 13, 15}]),
        ({3, 5, 7, 11}, [{3, 5, 11}, {7}]),  # a second server, confined to part of one node
        ({1, 2, 3, 5, 7}, [{1, 3}, {5, 7}, {2}]),
        ({4, 12}, [{4, 12}, {4, 12}]),
    ],
)
def test_ranks_take_whole_cores_of_one_node_from_those_allowed(allowed, expected):
    assert [own_cpus(allowed, rank, len(expected)) for rank in range(len(expected))] == expected
