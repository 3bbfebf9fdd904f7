"""Every benchmark can be imported, and none depends on the tests."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import benchmarks

MODULES = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, prefix="benchmarks.")]
# The dev extra installs no Schemathesis, and Triton only on Linux.
OPTIONAL_PACKAGES = ("schemathesis", "triton")


def test_each_benchmark_can_be_imported():
    assert "benchmarks.engine.gpu_step" in MODULES
    for name in MODULES:
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name in OPTIONAL_PACKAGES:
                continue
            raise
        assert module.__doc__, f"{name} does not say what it is"


def test_no_benchmark_imports_a_test():
    [folder] = benchmarks.__path__
    for file in Path(folder).rglob("*.py"):
        if re.search(r"^\s*(from|import) tests\b", file.read_text(), re.MULTILINE):
            pytest.fail(f"{file} imports from tests/")
