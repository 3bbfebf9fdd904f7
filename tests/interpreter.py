"""Makes Triton's interpreter faster, and its matrix products independent of their place in a tile, as a GPU's are."""

import os
from dataclasses import replace

import numpy as np


def use_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    try:
        import triton.runtime.interpreter
    except ImportError:
        return

    interpreter = triton.runtime.interpreter
    _compute_dot_in_float64(interpreter)
    if triton.__version__.startswith("3.7."):  # the rest patches its internals
        _cache_block_types(triton.language)
        _cache_tensor_attributes(triton.language)
        _cache_numpy_dtypes(interpreter)
        _patch_language_once(interpreter)
        _skip_unused_overflow_checks(interpreter)
        _skip_promotion_between_equal_types(triton.language, interpreter)


def _compute_dot_in_float64(interpreter):
    """BLAS sums a tile's edges in another order than its middle. Rounding from float64 hides that."""

    def create_dot(self, a, b, accumulator, *_):
        exact = a.data.astype(np.float64) @ b.data.astype(np.float64) + accumulator.data
        rounded = exact.astype(accumulator.data.dtype)
        return interpreter.TensorHandle(rounded, accumulator.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = create_dot


def _cache_block_types(tl):
    original_init = tl.block_type.__init__
    attributes = {}

    def cached_init(self, element_ty, shape):
        key = (element_ty.name, *map(int, shape))
        if key not in attributes:
            original_init(self, element_ty, shape)
            attributes[key] = vars(self).copy()
        vars(self).update(attributes[key], element_ty=element_ty)

    tl.block_type.__init__ = cached_init


def _cache_tensor_attributes(tl):
    original_init = tl.tensor.__init__
    attributes = {}

    def cached_init(self, handle, type):
        if type.name not in attributes:
            original_init(self, handle, type)
            attributes[type.name] = vars(self).copy()
        vars(self).update(attributes[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.tensor.__init__ = cached_init


def _cache_numpy_dtypes(interpreter):
    original_lookup = interpreter._get_np_dtype
    dtypes = {}

    def cached_lookup(type):
        if type.name not in dtypes:
            dtypes[type.name] = original_lookup(type)
        return dtypes[type.name]

    interpreter._get_np_dtype = cached_lookup


def _patch_language_once(interpreter):
    """At each launch and each call of a jit function, the interpreter searches the whole language for what to replace.

    It would undo that after the launch, for the compiler's sake, but this process compiles nothing.
    """
    original_patch = interpreter._patch_lang
    patched_modules = set()

    def patch_once(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            original_patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once


def _skip_unused_overflow_checks(interpreter):
    """Each integer operation is repeated in 64 bits, for an assertion that is dropped outside of debug mode."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _skip_promotion_between_equal_types(tl, interpreter):
    semantic = interpreter.interpreter_semantic
    original_check = semantic.binary_op_type_checking_impl
    never_promoted = {"int32", "int64", "fp32"}

    def check(lhs, rhs, *args, **kwargs):
        are_tensors = isinstance(lhs, tl.tensor) and isinstance(rhs, tl.tensor)
        if are_tensors and lhs.type.name == rhs.type.name and lhs.dtype.name in never_promoted:
            return lhs, rhs
        return original_check(lhs, rhs, *args, **kwargs)

    semantic.binary_op_type_checking_impl = check
