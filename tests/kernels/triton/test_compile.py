"""The interpreter accepts code that the compiler does not, so the kernels are also compiled without a card."""

import json
import os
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
