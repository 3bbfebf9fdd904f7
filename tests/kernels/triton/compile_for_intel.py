"""Compiles the kernels with Intel's compilers, without a card: to SPIR-V, and if `ocloc` is installed to native code.

Usage: pip install --no-deps --target build/xpu triton-xpu==3.3.0b1
       python -m tests.kernels.triton.compile_for_intel [--quick] build/xpu

That release, PyPI's newest, is too old to read our Python. So the installed Triton turns each launch into its
intermediate code, without NVIDIA's branches, and a second process takes that through Intel's back end.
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

FEATURES = ("has_subgroup_2d_block_io", "has_subgroup_matrix_multiply_accumulate", "has_bfloat16_conversions")


def new_context(backend):
    ir.load_dialects(context := ir.context())
    backend.load_dialects(context)
    return context


def translate(folder, quick):
    from triton.compiler import make_backend

    from tests.kernels.triton.compile_for import AbsentCard, absent, every_kernel, launch_all

    def write(source, target, options):
        backend = make_backend(target)
        options, context = backend.parse_options(options), new_context(backend)
        parts = (backend.get_codegen_implementation(options), backend.get_module_map(), context)
        module, manager = source.make_ir(target, options, *parts), ir.pass_manager(context)
        for add in (passes.common.add_inliner, passes.common.add_canonicalizer, passes.common.add_symbol_dce):
            add(manager)
        manager.run(module, "")
        file = folder / f"{source.name}-{len(gpu.compiled)}.ttir"
        file.write_text(module.str_nodebug().replace("ttg.barrier all", "gpu.barrier"))
        file.with_suffix(".json").write_text(json.dumps([gpu.doing, options.num_warps, options.num_stages]))
        return SimpleNamespace(hash=file)

    gpu = AbsentCard("sm_86", quick)
    gpu.capability, gpu.min_warps = 0, gpu.INTEL_WARPS
    with (
        absent(gpu),
        mock.patch("triton.compiler.compile", write),
        mock.patch("triton.language.target_info.current_target", mock.Mock(return_value=None, __triton_builtin__=True)),
    ):
        launch_all(gpu)
    assert every_kernel() <= gpu.launched and not any("inline_asm" in file.read_text() for file in gpu.compiled)


def lower(file):
    from triton.backends.intel.compiler import XPUBackend, XPUOptions, intel

    intel.passes.ttir.add_remove_masks = lambda manager: None  # this release's crashes on a ragged last tile
    doing, warps, stages = json.loads(file.with_suffix(".json").read_text())
    backend, options, facts = object.__new__(XPUBackend), XPUOptions(num_warps=warps, num_stages=stages), {}
    module = ir.parse_mlir_module(str(file), context := new_context(backend))
    module.context = context
    device = dict.fromkeys(FEATURES, True) | {"sub_group_sizes": [16, 32]}
    module = backend.make_ttgir(backend.make_ttir(module, facts, options), facts, options, device)
    file.with_suffix(".spv").write_bytes(backend.make_spv(backend.make_llir(module, facts, options), facts, options))
    assert facts["shared"] <= 128 * 1024, file.stem
    spilled = "no ocloc"
    if shutil.which("ocloc"):
        command = ["ocloc", "compile", "-file", f"{file.stem}.spv", "-spirv_input", "-device", "pvc"]
        log = subprocess.check_output([*command, "-options", "-cl-intel-256-GRF-per-thread"], cwd=file.parent)
        spilled = int(found[1]) if (found := re.search(rb"spilled around (\d+)", log)) else 0
    print(f"| {facts['name']} | {doing} | {facts['shared'] / 1024:.0f} KB | {spilled} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--lower":
        print("| Kernel | First launched by | Shared memory | Spilled registers |\n|---|---|---|---|")
        for file in sorted(Path(sys.argv[2]).glob("*.ttir")):
            lower(file)
    else:
        with tempfile.TemporaryDirectory() as folder:
            translate(Path(folder), "--quick" in sys.argv)
            command = [sys.executable, __file__, "--lower", folder]
            sys.exit(subprocess.call(command, env=os.environ | {"PYTHONPATH": os.path.abspath(sys.argv[-1])}))
