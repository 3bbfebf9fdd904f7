"""Compiles the kernels for GPUs that need not be present, at the shapes of real models, and checks what they use.

Usage: python -m tests.kernels.triton.compile_for [--quick] [TARGET ...]

It fails if a kernel does not compile, needs more shared memory than the GPU has, or was never launched. Nothing runs.
"""

import argparse
import ast
import importlib
import pkgutil
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import triton

from longstride.kernels import triton as triton_backend
from tests.kernels.triton import workloads
from tests.kernels.triton.absent_gpu import SHARED_MEMORY_KB, AbsentGpu

DEFAULT_TARGETS = ["sm_86", "sm_89", "sm_120"]


def backend_globals():
    """Yields the name and the value of every global in the back end's modules."""
    for module in pkgutil.walk_packages(triton_backend.__path__, f"{triton_backend.__name__}."):
        yield from vars(importlib.import_module(module.name)).items()


def all_kernels():
    """Returns the back end's entry points: its jit functions that no other one calls."""
    functions = set()
    for _, value in backend_globals():
        if isinstance(value, triton.JITFunction) and value.__module__.startswith(triton_backend.__name__):
            functions.add(value)

    callees = set()
    for function in functions:
        names = [node.id for node in ast.walk(function.parse()) if isinstance(node, ast.Name)]
        used_globals = [function.__globals__.get(name) for name in names]
        callees.update(value for value in used_globals if isinstance(value, triton.JITFunction))
    return functions - callees


def spilled_bytes_per_thread(compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def find_faults(gpu):
    """Yields a message for each kernel that was not launched, and for each fault in one that was."""
    for kernel in all_kernels() - gpu.launched_kernels:
        yield f"{kernel.__name__} was never launched; add it to {workloads.__file__}"
    for workload, compiled in gpu.variants.values():
        for fault in find_faults_in_code(gpu, compiled):
            yield f"{compiled.name} of {workload} {fault}"


def find_faults_in_code(gpu, compiled):
    if compiled.metadata.shared > gpu.shared_memory_bytes:
        yield f"needs {compiled.metadata.shared} bytes of shared memory"

    ttgir = compiled.asm["ttgir"]
    takes_operands_from_registers = gpu.capability != 10
    if takes_operands_from_registers and "local_alloc %weights" in ttgir:  # the variable of `gemm_mainloop`
        yield "passes dequantized weights through shared memory"
    if re.search(r"warp_group_dot .*dot_op.*\n.*pendings = [1-9]", ttgir):
        yield "does not wait for a dot whose operand is in registers; see `primitives.wgmma_wait`"

    instructions = re.sub(r"(\.file|\.loc|//).*", "", compiled.asm["ptx"])
    if not gpu.has_fp8 and "e4m3" in instructions:
        yield "has FP8 instructions"


def report(gpu):
    variants_by_kernel = defaultdict(list)
    for variant in gpu.variants.values():
        variants_by_kernel[variant.compiled.name].append(variant)

    print(f"\n{gpu.name}: {len(gpu.variants)} kernels\n")
    print("| Kernel | Variants | Most shared memory | Worst spill |")
    print("|---|---|---|---|")
    for name, variants in sorted(variants_by_kernel.items()):
        shared_bytes = max(compiled.metadata.shared for _, compiled in variants)
        spilled_bytes, workload = max((spilled_bytes_per_thread(compiled), workload) for workload, compiled in variants)
        worst_spill = f"{spilled_bytes} bytes: {workload}" if spilled_bytes else ""
        print(f"| {name} | {len(variants)} | {shared_bytes / 1024:.0f} KB | {worst_spill} |")


def main():
    known_targets = ", ".join(SHARED_MEMORY_KB)
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("targets", nargs="*", default=DEFAULT_TARGETS, help=known_targets)
    parser.add_argument("--quick", action="store_true", help="every kernel, but in few formats and variants")
    arguments = parser.parse_args()
    for target in arguments.targets:
        if target not in SHARED_MEMORY_KB:
            parser.error(f"{target} is not one of {known_targets}")

    faults = []
    for target in arguments.targets:
        gpu = AbsentGpu(target, quick=arguments.quick)
        with gpu.activated():
            workloads.launch_all(gpu)
        report(gpu)
        faults += [f"{target}: {fault}" for fault in find_faults(gpu)]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
