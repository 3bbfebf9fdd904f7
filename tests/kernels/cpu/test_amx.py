"""The AMX kernels on an emulation of the tile instructions, and the request for permission to use real ones."""

import ctypes
import errno
import os
import platform
import signal
import struct
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from longstride.kernels.cpu import CpuKernels, _native, available_isas
from longstride.kernels.weights import WeightFormat
from tests.kernels.cpu import test_arithmetic
from tests.kernels.harness import assert_near, same_bits
from tests.kernels.matrices import KINDS, Kind, random_weight
from tests.kernels.ops import test_linear
from tests.kernels.ops.test_linear import run_linear
from tests.kernels.ops.test_moe import MoECase

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() != "x86_64",
    reason="AMX is used only on Linux on x86-64",
)

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
EMULATED_ISA = "emulated_amx"

BFLOAT16 = Kind(WeightFormat.BFLOAT16)
INTEGER_KINDS = [kind for kind in KINDS if kind.format.dtype in (torch.int8, torch.uint8, torch.int32)]
every_amx_kind = pytest.mark.parametrize("kind", [BFLOAT16, *INTEGER_KINDS], ids=str)


class Tile(NamedTuple):
    rows: int
    row_bytes: int


TILE_CONFIG_BYTES = 64
RELEASED_TILES = bytes(TILE_CONFIG_BYTES)


def tile_config(*tiles, palette=1):
    """Encodes the operand of `ldtilecfg`, which has room for 16 tiles."""
    all_tiles = [*tiles, *[Tile(0, 0)] * (16 - len(tiles))]
    row_bytes = [tile.row_bytes for tile in all_tiles]
    rows = [tile.rows for tile in all_tiles]
    return struct.pack("B15x16H16B", palette, *row_bytes, *rows)


def compile_cpp(name, folder, *flags):
    """Compiles a C++ file of this folder, and returns the path of the result."""
    compiler = os.environ.get("CXX", "c++")
    common_flags = ["-std=c++20", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-psabi", "-I", CSRC]
    output = folder / name
    subprocess.run([compiler, *common_flags, *flags, HERE / f"{name}.cpp", "-o", output], check=True)
    return str(output)


@pytest.fixture(scope="module")
def emulation(tmp_path_factory):
    """Builds the emulation's library, and makes the back end offer it as an instruction set."""
    flags = ["-O1", "-fno-inline", "-shared", "-fPIC"]
    if "avx2" in available_isas():
        flags += ["-mavx2", "-mfma"]
    library = ctypes.CDLL(compile_cpp("amx_emulation", tmp_path_factory.mktemp("amx"), *flags))
    library.op_table.restype = ctypes.c_void_p

    isas = [*_native.supported_isas(), _native.Isa(EMULATED_ISA, library.op_table())]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_native, "supported_isas", lambda: isas)
        yield library


@pytest.fixture
def kernels(emulation):
    """A back end with no thread but the caller's, whose tile state a test can therefore see."""
    return CpuKernels(torch.bfloat16, num_threads=1, isa=EMULATED_ISA)


@every_amx_kind
@pytest.mark.parametrize("shape", [(1, 200, 96), (5, 7, 32), (70, 83, 544)], ids=str)
def test_gemm_matches_numpy(emulation, kind, shape):
    test_linear.test_a_gemm_matches_numpy(EMULATED_ISA, kind, *shape)


@every_amx_kind
def test_fused_epilogues_and_extreme_values_are_right(emulation, kind):
    test_linear.test_fused_norm_swiglu_bias_output_scale_and_residual(EMULATED_ISA, kind, 19)
    test_arithmetic.test_huge_rows_stay_finite_and_nan_stays_in_its_row(EMULATED_ISA, kind.format)
    if kind != BFLOAT16:
        test_arithmetic.test_the_largest_codes_times_the_largest_activations_do_not_overflow(
            EMULATED_ISA, kind.format, num_tokens=30
        )


@every_amx_kind
def test_a_row_keeps_its_bits_in_tiles_of_every_height(kernels, kind):
    """With integer weights a single row takes no tiles, so this also compares AMX with vectors."""
    in_features = 352 if kind.group_size == 32 else 256
    weight, _ = random_weight(kernels, 40, in_features, kind.format, group_size=kind.group_size)
    x = torch.randn(66, in_features)
    one_by_one = torch.cat([run_linear(kernels, row[None], weight) for row in x])

    step = 1 if kind.format in (WeightFormat.BFLOAT16, WeightFormat.INT8) else 7
    for num_tokens in range(2, 67, step):
        output = run_linear(kernels, x[-num_tokens:], weight)
        assert same_bits(output, one_by_one[-num_tokens:]), num_tokens


@pytest.mark.parametrize("kind", [BFLOAT16, Kind(WeightFormat.INT8), Kind(WeightFormat.MXFP4)], ids=str)
def test_moe_is_right_and_independent_of_the_batch(emulation, kind):
    kernels = CpuKernels(torch.bfloat16, num_threads=3, isa=EMULATED_ISA)
    layer = MoECase(kernels, kind, extras=("shared", "bias"))
    x = layer.random_tokens(100)

    output = layer.run(x)
    layer.check(output, x)
    for num_tokens in (1, 16):
        assert same_bits(layer.run(x[:num_tokens]), output[:num_tokens])


def test_even_and_odd_inputs_are_summed_apart_and_subnormal_ones_are_zero(kernels):
    weight = kernels.new_weight(1, 32, WeightFormat.BFLOAT16)
    kernels.pack(weight, 0, torch.full((1, 32), 2.0**20, dtype=torch.bfloat16))

    x = torch.zeros(2, 32)
    x[0, :3] = torch.tensor([2.0**30, 1, -(2.0**30)])  # a sum in order would lose the 1
    x[1] = 2.0**-130
    assert run_linear(kernels, x, weight).tolist() == [[2.0**20], [0]]


@pytest.mark.parametrize("format", [WeightFormat.BFLOAT16, WeightFormat.INT8], ids=lambda format: format.value)
def test_another_librarys_tile_config_is_restored(emulation, kernels, format):
    weight, exact = random_weight(kernels, 40, 64, format)
    x = torch.randn(16, 64)
    small_tiles = tile_config(Tile(3, 8), Tile(2, 12))
    full_tiles = tile_config(*[Tile(16, 64)] * 8)

    for config in (small_tiles, RELEASED_TILES, full_tiles, RELEASED_TILES):
        emulation.set_tile_config(config)
        assert_near(run_linear(kernels, x, weight), x.double() @ exact.T, torch.bfloat16)

        config_after = ctypes.create_string_buffer(TILE_CONFIG_BYTES)
        emulation.get_tile_config(config_after)
        assert config_after.raw == config


def signal_from_multiplying(emulation, config):
    """Multiplies the first three tiles in a new process, and returns the signal that ends it, or 0."""
    code = f"""
import ctypes, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
emulation = ctypes.CDLL({emulation._name!r})
emulation.set_tile_config({config!r})
emulation.multiply_first_tiles()
"""
    return -subprocess.run([sys.executable, "-S", "-c", code]).returncode


def test_the_emulation_faults_where_the_processor_would(emulation):
    c = Tile(5, 64)
    a = Tile(5, 32)
    b = Tile(8, 64)
    assert signal_from_multiplying(emulation, tile_config(c, a, b)) == 0

    unfit_operands = [
        tile_config(c, a),
        tile_config(c, Tile(4, 32), b),
        tile_config(c, a, Tile(7, 64)),
        tile_config(c, a, Tile(8, 60)),
        tile_config(c, Tile(5, 33), b),
        tile_config(c, a, b, palette=0),
    ]
    for config in unfit_operands:
        assert signal_from_multiplying(emulation, config) == signal.SIGILL

    invalid_configs = [
        tile_config(c, a, b, Tile(17, 64)),
        tile_config(c, a, b, Tile(1, 68)),
        tile_config(c, a, b, Tile(0, 4)),
        tile_config(c, a, b, *[c] * 6),
        tile_config(c, a, b, palette=3),
    ]
    for config in invalid_configs:
        assert signal_from_multiplying(emulation, config) == signal.SIGSEGV


def test_avx512_is_chosen_if_linux_refuses_amx(tmp_path):
    program = compile_cpp("amx_permission", tmp_path)

    def best_isa(kernel_reply):
        syscall, *isas = subprocess.check_output([program, str(kernel_reply)], text=True).splitlines()
        assert syscall == "syscall 158 0x1023 18"  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
        return isas[0]

    assert best_isa(0) == "amx"
    for error in (errno.EINVAL, errno.ENOSPC, errno.EPERM):
        assert best_isa(error) == "avx512_vnni_bf16"
    if "amx_tile" not in Path("/proc/cpuinfo").read_text():
        assert best_isa("real") == "avx512_vnni_bf16"
