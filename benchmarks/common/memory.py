"""Measures the peak memory of this process, on Linux."""

from pathlib import Path
from typing import Any, NamedTuple

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.startup.build import build_engine

MIB = 2**20


class LoadMemory(NamedTuple):
    weight_bytes: int
    peak_bytes: int  # above the interpreter's own


def peak_resident_bytes() -> int:
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith("VmHWM:"):
            _, kibibytes, _ = line.split()
            return int(kibibytes) * 1024
    raise OSError("/proc/self/status has no VmHWM")


def measure_load(model: str, **options: Any) -> LoadMemory:
    """Loads a model on the CPU. Call it in a new process, since a peak never falls."""
    source = ModelSource(model)
    interpreter_bytes = peak_resident_bytes()
    engine = build_engine(source, EngineOptions(device="cpu", **options))
    return LoadMemory(engine.weight_bytes, peak_bytes=peak_resident_bytes() - interpreter_bytes)
