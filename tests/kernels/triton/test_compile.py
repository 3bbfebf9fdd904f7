"""The interpreter accepts code that the compiler does not, so the kernels are also compiled without a card."""

import importlib
import os
import pkgutil
import subprocess
import sys

import pytest


@pytest.mark.gpu
def test_every_kernel_compiles_for_a_workstation_card_and_for_hopper(pytestconfig):
    """`compile_for` has the checks. One card takes the small tiles and no FP8 instructions, the other the opposite."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.triton.compile_for", "--quick", "sm_86", "sm_90"]
    done = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("| _multiply_experts |") == 2


@pytest.mark.gpu
def test_a_kernel_that_is_not_covered_or_does_not_fit_is_a_fault(pytestconfig):
    script = """
from tests.kernels.triton.compile_for import *
card = AbsentCard("sm_86")
card.shared_memory = 64
with absent(card):
    AbsentKernels(torch.bfloat16, card).scatter(torch.empty(16, 64), *torch.empty(2, 16, 64, dtype=torch.int32), 999)
print(*find_faults(card))
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    faults = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=pytestconfig.rootpath)
    assert b"_multiply was never launched" in faults and b"_scatter was never" not in faults
    assert b"bytes of shared memory" in faults


@pytest.mark.gpu
def test_no_two_constants_share_a_name():
    """Triton orders namesakes by address in a kernel's cache key, so a second start could compile it again."""
    import triton.language as tl

    from longstride.kernels import triton as package

    seen = {}
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        for name, value in vars(importlib.import_module(module.name)).items():
            if isinstance(value, tl.constexpr):
                assert seen.setdefault(name, value.value) == value.value, name
    assert seen
