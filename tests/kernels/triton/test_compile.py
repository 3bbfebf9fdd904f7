"""The interpreter accepts code that the compiler does not, so the kernels are also compiled without a card."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys

import pytest


@pytest.mark.gpu
@pytest.mark.parametrize(("capability", "shared_memory"), [(86, 99 * 1024), (90, 227 * 1024)])
def test_kernels_compile_within_shared_memory_and_dequantise_in_registers(capability, shared_memory, pytestconfig):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.triton.compile_for", str(capability), str(shared_memory)]
    done = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {"_multiply", "_multiply_experts", "_attend_prompts", "_scan", "_choose"} <= {
        kernel["name"] for kernel in kernels
    }
    assert [k for k in kernels if k["shared"] > shared_memory or k["unpacked"] or k["racing"]] == []


@pytest.mark.gpu
def test_no_two_constants_share_a_name():
    """Triton orders namesakes by address in a kernel's cache key, so a second start could compile it again."""
    import triton.language as tl

    from longstride.kernels import triton as package

    seen = {}
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        for name, value in vars(importlib.import_module(module.name)).items():
            if isinstance(value, tl.constexpr):
                assert seen.setdefault(name, value.value) == value.value, name
    assert seen
