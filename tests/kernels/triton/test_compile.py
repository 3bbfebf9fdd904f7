"""The interpreter accepts code that the compiler does not, so these tests compile the kernels without a GPU."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

LAUNCH_ONE_KERNEL_ON_A_TINY_GPU = """
import torch

from tests.kernels.triton.absent_gpu import AbsentGpu, AbsentKernels
from tests.kernels.triton.compile_for import find_faults

gpu = AbsentGpu("sm_86")
gpu.shared_memory_bytes = 64
token_ids = torch.empty(16, 64, dtype=torch.int32)
num_rows = torch.empty(1, dtype=torch.int32)
with gpu.activated():
    AbsentKernels(torch.bfloat16, gpu).scatter_logits(torch.empty(16, 64), token_ids, num_rows, 999)
print(*find_faults(gpu), sep="\\n")
"""


def run_python_without_interpreter(pytestconfig, *arguments):
    """Returns the output of a Python process in which Triton compiles its kernels."""
    environment = dict(os.environ)
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, *arguments]
    process = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def test_every_kernel_compiles_for_a_workstation_gpu_and_for_hopper(pytestconfig):
    """`compile_for` has the checks. One GPU takes the small tiles and has no FP8 instructions, unlike the other."""
    module = "tests.kernels.triton.compile_for"
    report = run_python_without_interpreter(pytestconfig, "-m", module, "--quick", "sm_86", "sm_90")
    assert report.count("| fused_moe_kernel |") == 2


def test_a_kernel_that_is_never_launched_or_does_not_fit_is_a_fault(pytestconfig):
    faults = run_python_without_interpreter(pytestconfig, "-c", LAUNCH_ONE_KERNEL_ON_A_TINY_GPU)
    assert "gemm_kernel was never launched" in faults
    assert "scatter_logits_kernel was never launched" not in faults
    assert "scatter_logits_kernel of" in faults
    assert "bytes of shared memory" in faults


def test_no_two_constants_share_a_name():
    """Triton orders namesakes by address in a kernel's cache key, so a second start could compile it again."""
    import triton.language as tl

    from tests.kernels.triton.compile_for import backend_globals

    constants = [(name, value.value) for name, value in backend_globals() if isinstance(value, tl.constexpr)]
    assert constants
    value_by_name = dict(constants)
    for name, value in constants:
        assert value == value_by_name[name], name
