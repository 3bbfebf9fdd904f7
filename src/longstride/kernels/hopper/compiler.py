"""Compiles a kernel with NVRTC, and keeps its machine code in the user's cache."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from importlib.resources import files

from cuda.bindings import nvrtc

from longstride.errors import LongstrideError
from longstride.kernels.hopper.wgmma import Wgmma
from longstride.platform.user_cache import cache_folder, read_checked, write_checked

# A product and a sum fuse only where the source says so: otherwise a token's bits could depend on its tile.
_OPTIONS = (b"--gpu-architecture=sm_90a", b"--std=c++20", b"--fmad=false")
_SOURCES = files("longstride.kernels.hopper")
_TMA_ALIGNMENT = 128
_SWIZZLE_ALIGNMENT = 1024


@dataclass(frozen=True)
class KernelSpec:
    """One variant of a kernel: all that decides its machine code and the shape of its blocks."""

    name: str  # as a profile shows it
    file: str
    constants: tuple[tuple[str, int | str], ...]  # the macros that the source expects
    wgmmas: tuple[Wgmma, ...]
    num_threads: int
    shared_bytes: int
    cluster_size: int = 1


def check_nvrtc(cuda_version: str) -> None:
    """Raises unless NVRTC loads, and is of the major version of CUDA that PyTorch has found to work with the driver."""
    try:
        _, major, _ = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise ImportError(f"NVRTC does not load: {error}") from None
    if str(major) != cuda_version.partition(".")[0]:
        raise ImportError(f"NVRTC is of CUDA {major}, and PyTorch of CUDA {cuda_version}")


def float_bits(value: float) -> int:
    """Returns the bits of a float32, for a macro, which must be an integer."""
    return int.from_bytes(struct.pack("<f", value), "little")


def ring_bytes(stage_parts: Sequence[int], num_stages: int) -> int:
    """Returns the size of a `Ring` (pipeline.cuh) whose stages have members of these sizes."""
    stage_bytes = sum(_round_up(num_bytes, _TMA_ALIGNMENT) for num_bytes in stage_parts)
    return num_stages * _round_up(stage_bytes, _SWIZZLE_ALIGNMENT) + _SWIZZLE_ALIGNMENT  # the last is for barriers


def _round_up(size: int, alignment: int) -> int:
    return size + -size % alignment


@cache
def compile_kernel(spec: KernelSpec) -> bytes:
    """Returns the kernel's cubin."""
    macros = {
        "KERNEL_NAME": spec.name,
        "NUM_THREADS": spec.num_threads,
        "SHARED_BYTES": spec.shared_bytes,
        "CLUSTER_SIZE": spec.cluster_size,
        **{name: value if isinstance(value, str) else int(value) for name, value in spec.constants},
    }
    options = [*_OPTIONS, *(f"-D{name}={value}".encode() for name, value in macros.items())]
    source = _SOURCES.joinpath(spec.file).read_bytes()
    headers = dict(_read_headers())
    headers[b"wgmma.cuh"] = "".join(wgmma.source() for wgmma in spec.wgmmas).encode()

    digest = sha256(repr((nvrtc.nvrtcVersion()[1:], options, source, headers)).encode()).hexdigest()
    cached = cache_folder("cubins") / digest
    cubin = read_checked(cached)
    if cubin is None:
        cubin = _run_nvrtc(spec, source, headers, options)
        write_checked(cached, cubin)
    return cubin


@cache
def _read_headers() -> dict[bytes, bytes]:
    names = sorted(path.name for path in _SOURCES.iterdir() if path.name.endswith(".cuh"))
    return {name.encode(): _SOURCES.joinpath(name).read_bytes() for name in names}


def _run_nvrtc(spec: KernelSpec, source: bytes, headers: dict[bytes, bytes], options: list[bytes]) -> bytes:
    _, program = nvrtc.nvrtcCreateProgram(source, spec.file.encode(), len(headers), [*headers.values()], [*headers])
    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise LongstrideError(f"NVRTC could not compile {spec.name}: {log[:-1].decode()}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
