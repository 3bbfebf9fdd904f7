"""Counting the cores that a process may use."""

import os
import subprocess
import sys

import pytest

from longstride.platform import cgroup, cores


@pytest.fixture
def configure_machine(tmp_path, monkeypatch):
    """Fakes eight cores, where core n has CPUs n and n + 8. Returns a function that sets the mask and the cgroup."""
    for cpu in range(16):
        core = cpu % 8
        topology = tmp_path / f"cpus/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{core},{core + 8}\n")
    monkeypatch.setattr(cores, "TOPOLOGY", tmp_path / "cpus")
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroup, "MOUNT", tmp_path / "mount")

    def configure(affinity_mask, membership="0::/\n", cgroup_files=None):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity_mask), raising=False)
        cgroup.MEMBERSHIP.write_text(membership)
        for name, text in (cgroup_files or {}).items():
            file = cgroup.MOUNT / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)

    return configure


@pytest.mark.parametrize(
    ("affinity_mask", "expected"),
    [
        (range(16), 8),
        ([5, 6, 7], 3),
        ([3, 11], 1),
        ([3, 11, 12, 40], 3),
    ],
)
def test_hyperthreads_of_one_core_count_once(configure_machine, affinity_mask, expected):
    configure_machine(affinity_mask)
    assert cores.count_usable_cores() == expected


@pytest.mark.parametrize(
    ("membership", "cgroup_files", "expected"),
    [
        ("0::/pod/box\n", {"pod/box/cpu.max": "max 100000\n"}, 8),
        ("0::/pod/box\n", {"pod/box/cpu.max": "250000 100000\n"}, 2),
        ("0::/pod/box\n", {"pod/box/cpu.max": "600000 100000\n", "pod/cpu.max": "300000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "20000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 8),
        (
            "4:cpu,cpuacct:/box\n",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n", "cpu,cpuacct/cpu.cfs_period_us": "50000\n"},
            4,
        ),
        ("4:cpu:/box\n", {"cpu/box/cpu.cfs_quota_us": "-1\n", "cpu/box/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_a_cgroup_quota_caps_the_cores(configure_machine, membership, cgroup_files, expected):
    configure_machine(range(16), membership, cgroup_files)
    assert cores.count_usable_cores() == expected


def test_counting_cores_loads_neither_torch_nor_the_extension():
    code = "import sys, longstride.platform.cores; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert "longstride.platform.cores" in modules
    assert "torch" not in modules
    assert "longstride.kernels.cpu._native" not in modules
