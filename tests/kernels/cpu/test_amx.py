"""The AMX products on a model of the tile instructions, and the request for permission to use real ones."""

import ctypes
import errno
import os
import platform
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from longstride.kernels.cpu import CpuKernels, _native, available_isas
from longstride.kernels.weights import WeightFormat
from tests.kernels import test_linear
from tests.kernels.cpu import test_arithmetic
from tests.kernels.harness import assert_near, same_bits
from tests.kernels.matrices import KINDS, Kind, random_weight
from tests.kernels.test_experts import Layer
from tests.kernels.test_linear import product

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="AMX is used only on Linux on x86-64"
)
HERE, MODEL = Path(__file__).parent, "amx_model"
BFLOAT16 = Kind(WeightFormat.BFLOAT16)
INTEGERS = [kind for kind in KINDS if kind.format.dtype in (torch.int8, torch.uint8)]


def build(name, folder, *flags):
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-psabi"]
    subprocess.run(
        [*compiler, *flags, "-I", HERE.parents[2] / "csrc", HERE / f"{name}.cpp", "-o", folder / name], check=True
    )
    return str(folder / name)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The model's library. Meanwhile the back end offers it as an instruction set."""
    flags = ["-O1", "-fno-inline", "-shared", "-fPIC", *["-mavx2", "-mfma"] * ("avx2" in available_isas())]
    library = ctypes.CDLL(build(MODEL, tmp_path_factory.mktemp("amx"), *flags))
    library.table.restype = ctypes.c_void_p
    sets = [*_native.instruction_sets(), _native.InstructionSet(MODEL, library.table())]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_native, "instruction_sets", lambda: sets)
        yield library


def configuration(*shapes, palette=1):
    """Shapes are (rows, bytes in a row)."""
    rows, widths = zip(*shapes, *[(0, 0)] * (16 - len(shapes)), strict=True)
    return struct.pack("B15x16H16B", palette, *widths, *rows)


@pytest.mark.parametrize("kind", [BFLOAT16, *INTEGERS], ids=str)
@pytest.mark.parametrize("shape", [(1, 200, 96), (5, 7, 32), (70, 83, 544)], ids=str)
def test_products_match_numpy(model, kind, shape):
    test_linear.test_product_matches_numpy(MODEL, kind, *shape)


@pytest.mark.parametrize("kind", [BFLOAT16, *INTEGERS], ids=str)
def test_fused_steps_and_extreme_values(model, kind):
    test_linear.test_fused_norm_gate_bias_gain_and_residual(MODEL, kind, 19)
    test_arithmetic.test_huge_rows_stay_finite_and_nan_stays_in_its_row(MODEL, kind.format)
    if kind != BFLOAT16:
        test_arithmetic.test_the_largest_codes_times_the_largest_activations_do_not_overflow(MODEL, kind.format, 30)


@pytest.mark.parametrize("kind", [BFLOAT16, *INTEGERS], ids=str)
def test_a_row_keeps_its_bits_in_tiles_of_every_height(model, kind):
    """Integer rows are multiplied without tiles when they are alone."""
    kernels, inputs = CpuKernels(torch.bfloat16, 1, MODEL), 352 if kind.group == 32 else 256
    weight, _ = random_weight(kernels, 40, inputs, kind.format, group=kind.group)
    x = torch.randn(66, inputs)
    alone = torch.cat([product(kernels, row[None], weight) for row in x])
    for rows in range(2, 67, 1 if kind.format in (WeightFormat.BFLOAT16, WeightFormat.INT8) else 7):
        assert same_bits(product(kernels, x[-rows:], weight), alone[-rows:]), rows


@pytest.mark.parametrize("kind", [BFLOAT16, Kind(WeightFormat.INT8), Kind(WeightFormat.MXFP4)], ids=str)
def test_experts_conform(model, kind):
    layer = Layer(CpuKernels(torch.bfloat16, 3, MODEL), kind, extras=("shared", "bias"))
    x = layer.rows(100)
    whole = layer.run(x)
    layer.check(whole, x)
    assert all(same_bits(layer.run(x[:rows]), whole[:rows]) for rows in (1, 16))


def test_even_and_odd_inputs_are_summed_apart_and_subnormal_ones_are_zero(model):
    kernels, x = CpuKernels(torch.bfloat16, 1, MODEL), torch.zeros(2, 32)
    weight = kernels.new_weight(1, 32, WeightFormat.BFLOAT16)
    kernels.pack(weight, 0, torch.full((1, 32), 2.0**20, dtype=torch.bfloat16))
    x[0, :3], x[1] = torch.tensor([2.0**30, 1, -(2.0**30)]), 2.0**-130
    assert product(kernels, x, weight).tolist() == [[2.0**20], [0]]


@pytest.mark.parametrize("format", [WeightFormat.BFLOAT16, WeightFormat.INT8], ids=lambda format: format.value)
def test_another_library_may_configure_or_release_the_callers_tiles(model, format):
    kernels, x = CpuKernels(torch.bfloat16, 1, MODEL), torch.randn(16, 64)
    weight, exact = random_weight(kernels, 40, 64, format)
    for theirs in (configuration((3, 8), (2, 12)), bytes(64), configuration(*[(16, 64)] * 8), bytes(64)):
        model.configure(theirs)
        assert_near(product(kernels, x, weight), x.double() @ exact.T, torch.bfloat16)
        model.configuration(after := ctypes.create_string_buffer(64))
        assert after.raw == theirs


def test_the_model_faults_where_the_processor_would(model):
    def outcome(config):
        code = "import ctypes, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
        code += f"model = ctypes.CDLL({model._name!r}); model.configure({config!r}); model.multiply_first_tiles()"
        return -subprocess.run([sys.executable, "-S", "-c", code]).returncode

    c, a, b = (5, 64), (5, 32), (8, 64)
    assert outcome(configuration(c, a, b)) == 0
    for shapes in [(c, a), (c, (4, 32), b), (c, a, (7, 64)), (c, a, (8, 60)), (c, (5, 33), b)]:
        assert outcome(configuration(*shapes)) == signal.SIGILL
    assert outcome(configuration(c, a, b, palette=0)) == signal.SIGILL
    for extra in [[(17, 64)], [(1, 68)], [(0, 4)], [c] * 6]:
        assert outcome(configuration(c, a, b, *extra)) == signal.SIGSEGV
    assert outcome(configuration(c, a, b, palette=3)) == signal.SIGSEGV


def test_a_refusal_of_tiles_leaves_avx512(tmp_path):
    program = build("amx_permission", tmp_path)

    def best(answer):
        request, first, *_ = subprocess.check_output([program, str(answer)], text=True).splitlines()
        assert request == "asked 158 0x1023 18"  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
        return first

    assert best(0) == "amx"
    assert {best(error) for error in (errno.EINVAL, errno.ENOSPC, errno.EPERM)} == {"avx512_vnni_bf16"}
    if "amx_tile" not in Path("/proc/cpuinfo").read_text():
        assert best("real") == "avx512_vnni_bf16"
