import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from longstride import LLM, SamplingParams
from tests.frontend.vocabularies import write_model

ROOT = Path(__file__).parents[1]
SOURCES = [".gitignore", "CMakeLists.txt", "LICENSE", "Makefile", "README.md", "constraints.txt", "pyproject.toml"]
STRAYS = ["build/stray.o", "src/longstride/stray.so", "src/longstride/__pycache__/stray.pyc"]
# Runs in place of the compiler. Preprocessing still shows that the sdist has every header.
REUSE_OBJECTS = """#!/bin/sh
for word; do [ "$previous" = -o ] && object=$word; previous=$word; done
built=$(find "$EARLIER_BUILD/${object%%.dir/*}.dir" -name "${object##*/}" 2>/dev/null)
[ -f "$built" ] || exec "$@"
"$@" -E && cp "$built" "$object"
"""


@pytest.fixture
def checkout(tmp_path):
    for folder in ("csrc", "src"):
        shutil.copytree(ROOT / folder, tmp_path / "checkout" / folder)
    for file in SOURCES:
        shutil.copy(ROOT / file, tmp_path / "checkout")
    return tmp_path / "checkout"


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MAKEFLAGS")}
    return subprocess.run(command, capture_output=True, env=environment, **options)


@pytest.fixture
def reused_objects(tmp_path, monkeypatch):
    """Where `make` has just built these sources, they are not compiled again."""
    inputs = [ROOT / "CMakeLists.txt", *(ROOT / "csrc").rglob("*")]
    stamp = ROOT / ".venv/.installed"
    if stamp.exists() and all(file.stat().st_mtime <= stamp.stat().st_mtime for file in inputs):
        (launcher := tmp_path / "reuse").write_text(REUSE_OBJECTS)
        launcher.chmod(0o755)
        monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", str(launcher))
        monkeypatch.setenv("EARLIER_BUILD", str(ROOT / ".venv/build"))


def test_a_wheel_built_from_the_sdist_works_outside_the_checkout(checkout, tmp_path, reused_objects):
    for stray in STRAYS:
        (checkout / stray).parent.mkdir(exist_ok=True)
        (checkout / stray).touch()
    built = run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout, text=True)
    assert built.returncode == 0, built.stdout + built.stderr
    (sdist,), (wheel,) = tmp_path.glob("*.tar.gz"), tmp_path.glob("*.whl")
    with tarfile.open(sdist) as sources, zipfile.ZipFile(wheel) as files:
        products = [name for name in sources.getnames() + files.namelist() if name.endswith((".o", ".so", ".pyc"))]
    assert [name.partition(".")[0] for name in products] == ["longstride/kernels/cpu/_native"]
    shutil.rmtree(checkout)

    # The new environment borrows this one's packages, but not its editable install, which lives in .pth files.
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel, check=True)
    (site,) = home.glob("lib/*/site-packages")
    borrowed = [folder for folder in sys.path if folder.endswith("site-packages")]
    (site / "borrowed.pth").write_text("\n".join(borrowed))

    model = write_model(tmp_path / "model")
    flags = ["--seed", "0", "--max-tokens", "8", "--device", "cpu", "--threads", "1"]
    generated = run(home / "bin/longstride", "generate", model, "the", *flags, cwd=tmp_path)
    (expected,) = LLM(model, device="cpu", threads=1).generate("the", SamplingParams(seed=0, max_tokens=8))
    assert generated.stdout.decode() == expected.outputs[0].text + "\n", generated.stderr


def test_the_lock_satisfies_every_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = project["project"]["dependencies"] + project["project"]["optional-dependencies"]["dev"]
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    for requirement in map(Requirement, wanted + project["build-system"]["requires"]):
        name = canonicalize_name(requirement.name)
        versions = [clause.version for pin in pins if pin.name == name for clause in pin.specifier]
        assert versions and all(version in requirement.specifier for version in versions), f"run `make lock`: {name}"


def test_make_names_a_missing_tool(checkout):
    def complaint(setting):
        made = run("make", "serve", setting, cwd=checkout, text=True)
        assert made.returncode != 0
        return made.stderr

    assert "error: false is not Python 3.11 or newer" in complaint("PYTHON=false")
    (checkout / ".venv/bin").mkdir(parents=True)
    (checkout / ".venv/bin/pip").touch()
    assert "error: no C++ compiler named absent++" in complaint("CXX=absent++")
