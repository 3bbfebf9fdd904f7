"""Makes Triton's interpreter faster, and its matrix products independent of their place in a tile, as a GPU's are."""

import os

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
        _patch_language_once_per_launch(interpreter)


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


def _patch_language_once_per_launch(interpreter):
    """At each call of a function such as `tl.sum`, the interpreter searches the whole language for what to replace."""
    original_patch = interpreter._patch_lang
    original_launch = interpreter.GridExecutor.__call__
    scopes = {}

    def cached_patch(function):
        module = function.__module__
        if module not in scopes:
            scopes[module] = original_patch(function)
        return scopes[module]

    def launch(*args, **kwargs):
        scopes.clear()
        return original_launch(*args, **kwargs)

    interpreter._patch_lang = cached_patch
    interpreter.GridExecutor.__call__ = launch
