import os
import subprocess
import sys

import pytest

from longstride.platform import cgroup, cores


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores of two CPUs each, n and n + 8, and a way to set the mask and the control group's files."""
    for cpu in range(16):
        topology = tmp_path / f"cpus/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    monkeypatch.setattr(cores, "TOPOLOGY", tmp_path / "cpus")
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroup, "MOUNT", tmp_path / "mount")

    def configure(mask, membership="0::/\n", files=None):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask), raising=False)
        cgroup.MEMBERSHIP.write_text(membership)
        for name, text in (files or {}).items():
            (cgroup.MOUNT / name).parent.mkdir(parents=True, exist_ok=True)
            (cgroup.MOUNT / name).write_text(text)

    return configure


@pytest.mark.parametrize(("mask", "expected"), [(range(16), 8), ([5, 6, 7], 3), ([3, 11], 1), ([3, 11, 12, 40], 3)])
def test_siblings_in_the_mask_count_once(machine, mask, expected):
    machine(mask)
    assert cores.usable_cores() == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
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
def test_a_quota_caps_the_cores(machine, membership, files, expected):
    machine(range(16), membership, files)
    assert cores.usable_cores() == expected


def test_counting_cores_loads_neither_torch_nor_the_extension():
    code = "import sys, longstride.platform.cores; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "longstride.platform.cores" in modules
    assert not {"torch", "longstride.kernels.cpu._native"} & set(modules)
