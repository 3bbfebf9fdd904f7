"""The extension's interface agrees with what Python holds of it."""

import ast
from pathlib import Path

from nanobind.stubgen import StubGen

from longstride.kernels import cpu
from longstride.kernels.cpu import _native
from longstride.kernels.cpu.weights import native_format
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.weights import GROUP_SIZE, WeightFormat


def test_the_stub_is_up_to_date():
    generator = StubGen(_native)
    generator.put(_native)
    committed = Path(cpu.__file__).with_name("_native.pyi").read_text()

    # The committed stub is formatted, so only the syntax trees are equal.
    assert ast.unparse(ast.parse(committed)) == ast.unparse(ast.parse(generator.get())), "run `make stubs`"


def test_the_enums_and_the_group_size_are_pythons():
    assert set(_native.Format) == {native_format(format) for format in WeightFormat}
    assert _native.ElementwiseOp.__members__.keys() == ElementwiseOp.__members__.keys()
    assert _native.GROUP_SIZE == GROUP_SIZE
