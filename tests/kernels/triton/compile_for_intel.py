"""Compiles the kernels with Intel's compilers, without a GPU: to SPIR-V, and if `ocloc` is installed to native code.

Usage: pip install --no-deps --target build/xpu triton-xpu==3.3.0b1
       python -m tests.kernels.triton.compile_for_intel [--quick] build/xpu

That release, PyPI's newest, is too old to read our Python. So the installed Triton turns each launch into Triton IR,
without the branches for NVIDIA, and a second process takes that IR through Intel's back end. The two processes import
different Tritons, which is why the imports are inside the functions.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from triton._C.libtriton import ir, passes

DEVICE_PROPERTIES = {
    "has_subgroup_2d_block_io": True,
    "has_subgroup_matrix_multiply_accumulate": True,
    "has_bfloat16_conversions": True,
    "sub_group_sizes": [16, 32],
}
SHARED_MEMORY_BYTES = 128 * 1024


def new_context(backend):
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    return context


def make_triton_ir(source, backend, options):
    """Returns the text of a kernel's inlined IR, in the spelling that the older Triton reads."""
    context = new_context(backend)
    codegen = backend.get_codegen_implementation(options)
    module = source.make_ir(backend.target, options, codegen, backend.get_module_map(), context)

    pass_manager = ir.pass_manager(context)
    passes.common.add_inliner(pass_manager)
    passes.common.add_canonicalizer(pass_manager)
    passes.common.add_symbol_dce(pass_manager)
    pass_manager.run(module, "")
    return module.str_nodebug().replace("ttg.barrier all", "gpu.barrier")


def write_triton_ir(folder, quick):
    """The first process: writes each variant's IR to `folder`, with its launch options beside it."""
    from triton.compiler import make_backend

    from longstride.kernels.triton.launch import INTEL_MIN_WARPS
    from tests.kernels.triton.absent_gpu import AbsentGpu
    from tests.kernels.triton.compile_for import all_kernels
    from tests.kernels.triton.workloads import launch_all

    gpu = AbsentGpu("sm_86", quick)
    gpu.capability = 0
    gpu.min_warps = INTEL_MIN_WARPS

    def compile_to_file(source, target, options):
        backend = make_backend(target)
        options = backend.parse_options(options)
        path = folder / f"{source.name}-{len(gpu.variants)}.ttir"
        path.write_text(make_triton_ir(source, backend, options))
        launch = {"workload": gpu.workload, "num_warps": options.num_warps, "num_stages": options.num_stages}
        path.with_suffix(".json").write_text(json.dumps(launch))
        return SimpleNamespace(hash=path)

    no_target = mock.Mock(return_value=None, __triton_builtin__=True)  # makes `on_nvidia` false
    with (
        gpu.activated(),
        mock.patch("triton.compiler.compile", compile_to_file),
        mock.patch("triton.language.target_info.current_target", no_target),
    ):
        launch_all(gpu)

    assert all_kernels() <= gpu.launched_kernels
    for path in gpu.variants:
        assert "inline_asm" not in path.read_text(), path.stem


def lower_to_spirv(path):
    """The second process: compiles one file of IR, and prints its line of the report."""
    from triton.backends.intel.compiler import XPUBackend, XPUOptions, intel

    intel.passes.ttir.add_remove_masks = lambda manager: None  # in this release it crashes on a ragged last tile
    launch = json.loads(path.with_suffix(".json").read_text())
    options = XPUOptions(num_warps=launch["num_warps"], num_stages=launch["num_stages"])
    backend = object.__new__(XPUBackend)
    context = new_context(backend)
    module = ir.parse_mlir_module(str(path), context)
    module.context = context

    metadata = {}
    module = backend.make_ttir(module, metadata, options)
    module = backend.make_ttgir(module, metadata, options, DEVICE_PROPERTIES)
    llvm_ir = backend.make_llir(module, metadata, options)
    spirv_path = path.with_suffix(".spv")
    spirv_path.write_bytes(backend.make_spv(llvm_ir, metadata, options))
    assert metadata["shared"] <= SHARED_MEMORY_BYTES, path.stem

    spills = count_spilled_registers(spirv_path) if shutil.which("ocloc") else "no ocloc"
    print(f"| {metadata['name']} | {launch['workload']} | {metadata['shared'] / 1024:.0f} KB | {spills} |", flush=True)


def count_spilled_registers(spirv_path):
    command = ["ocloc", "compile", "-file", spirv_path.name, "-spirv_input", "-device", "pvc"]
    command += ["-options", "-cl-intel-256-GRF-per-thread"]
    log = subprocess.check_output(command, cwd=spirv_path.parent)
    match = re.search(rb"spilled around (\d+)", log)
    return int(match[1]) if match else 0


def main():
    if sys.argv[1] == "--lower":
        print("| Kernel | First launched by | Shared memory | Spilled registers |")
        print("|---|---|---|---|")
        for path in sorted(Path(sys.argv[2]).glob("*.ttir")):
            lower_to_spirv(path)
        return

    intel_triton = os.path.abspath(sys.argv[-1])
    with tempfile.TemporaryDirectory() as folder:
        write_triton_ir(Path(folder), quick="--quick" in sys.argv)
        command = [sys.executable, __file__, "--lower", folder]
        sys.exit(subprocess.call(command, env=os.environ | {"PYTHONPATH": intel_triton}))


if __name__ == "__main__":
    main()
