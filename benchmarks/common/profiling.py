"""Prints where a GPU's time goes, by kernel."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Testbed

_MAX_NAME_LENGTH = 40
_MIN_SHARE = 0.01


class _Kernel(NamedTuple):
    """A kernel and its grid, which tells its uses apart."""

    name: str
    grid: tuple[int, ...]


class _Launch(NamedTuple):
    kernel: _Kernel
    start_us: float
    end_us: float


def print_profile(testbed: Testbed, title: str, step: Callable[[], object], num_steps: int) -> None:
    """Profiles some steps, and prints the kernels that take 1% of the time or more."""
    launches = _trace(testbed, step, num_steps)
    if not launches:
        print(f"\n{title}: the profiler saw no kernels")
        return

    # With PDL a kernel may start early and wait, so its time counts from the end of the one before.
    durations: dict[_Kernel, list[float]] = defaultdict(list)
    previous_end_us = 0.0
    for launch in sorted(launches, key=lambda launch: launch.end_us):
        start_us = max(previous_end_us, launch.start_us)
        durations[launch.kernel].append(launch.end_us - start_us)
        previous_end_us = launch.end_us

    totals = {kernel: sum(microseconds) for kernel, microseconds in durations.items()}
    total_us = sum(totals.values())
    print_header(title, "Grid", "Launches a step", "us each", "Share")
    for kernel in sorted(totals, key=totals.__getitem__, reverse=True):
        num_launches = len(durations[kernel])
        mean_us = totals[kernel] / num_launches
        share = totals[kernel] / total_us
        if share >= _MIN_SHARE:
            print_row(kernel.name, kernel.grid, num_launches // num_steps, f"{mean_us:.1f}", f"{share:.1%}")

    step_ms = total_us / num_steps / 1e3
    print_row(f"All, in {step_ms:.2f} ms", "", len(launches) // num_steps, f"{total_us / len(launches):.1f}", "")


def _trace(testbed: Testbed, step: Callable[[], object], num_steps: int) -> list[_Launch]:
    testbed.synchronize()
    with torch.profiler.profile() as profiler:
        testbed.time_calls(step, num_steps)

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(file))
        events = json.loads(file.read_text())["traceEvents"]

    launches = []
    for event in events:
        if event.get("cat") == "kernel":
            kernel = _Kernel(event["name"][:_MAX_NAME_LENGTH], tuple(event["args"].get("grid", ())))
            launches.append(_Launch(kernel, event["ts"], event["ts"] + event["dur"]))
    return launches
