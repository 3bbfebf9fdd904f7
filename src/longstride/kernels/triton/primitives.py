"""Device functions that hide the differences between GPUs, and between a GPU and Triton's interpreter.

On Hopper and later GPUs every kernel is launched with programmatic dependent launch (PDL), so it may start while the
kernel before it is still running. It must call `pdl_wait` before it touches memory that an unfinished kernel uses.
Most kernels simply begin with `pdl_begin`. On other GPUs the PDL functions do nothing.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
MIN_SORT_KEY = tl.constexpr(-(2**31))  # below every result of `to_sort_key`
_MINUS_LOG2_E = tl.constexpr(-1.4426950408889634)

# Marks a function that kernels call. The interpreter spends a millisecond on each call of a jit function, and runs a
# plain one just as well.
device_function = (lambda function: function) if INTERPRETED else triton.jit

# Gives a `while` loop its compiler options, which the interpreter does not know.
while_condition = (lambda value, **options: value) if INTERPRETED else tl.condition


@triton.constexpr_function
def on_nvidia(major):
    """Returns whether this is being compiled for an NVIDIA GPU of at least that compute capability."""
    return not INTERPRETED and cuda_capability_geq(major)


# Programmatic dependent launch


@device_function
def pdl_launch_dependents():
    """Lets the next kernel start, and run as far as its `pdl_wait`."""
    if on_nvidia(9):
        gdc_launch_dependents()


@device_function
def pdl_wait():
    """Waits for all earlier kernels. Before this, read only constants, and other data through `load_before_wait`."""
    if on_nvidia(9):
        gdc_wait()


@device_function
def pdl_begin():
    """Lets the next kernel start, and waits for the earlier ones. Call it before a kernel's first access to memory."""
    pdl_launch_dependents()
    pdl_wait()


@device_function
def pdl_exit():
    """Ends a kernel whose idle programs never wait. One program must, as the next kernel waits for this one alone."""
    if tl.program_id(0) == 0:
        pdl_wait()


@device_function
def load_before_wait(ptr, mask=None, other=None):
    """Loads what a finished kernel wrote. It bypasses the L1 cache, whose stale lines only `pdl_wait` would drop."""
    return tl.load(ptr, mask, other, cache_modifier=".cg")


@device_function
def prefetch_l2(ptrs, num_elements):
    """Asks the L2 cache for `num_elements` from each pointer on. Both ends must lie at multiples of 16 bytes."""
    if on_nvidia(9):
        ELEMENT_BYTES: tl.constexpr = ptrs.dtype.element_ty.primitive_bitwidth // 8
        num_bytes = tl.cast(num_elements * ELEMENT_BYTES, tl.int32)
        PREFETCH: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2;"
        IF_THREAD_0: tl.constexpr = ".reg .pred p; .reg .u32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; @p "
        ASM: tl.constexpr = PREFETCH if ptrs.numel > 1 else "{" + IF_THREAD_0 + PREFETCH + "}"
        tl.inline_asm_elementwise(ASM, "=r,l,r", [ptrs, num_bytes], tl.int32, is_pure=False, pack=1)


# Work items. On a GPU a program takes one item at a time. The interpreter is faster with `Gpu.items_per_program` at
# once, which then lie along an axis in front of a tile's two.


@device_function
def program_items(first, end, ITEMS: tl.constexpr):
    """Returns item `first`, or in the interpreter ITEMS items from there on. Those past `end` repeat the last."""
    return tl.minimum(first + tl.arange(0, ITEMS)[:, None, None], end - 1) if INTERPRETED else first


@device_function
def max_over_items(x):
    """Returns the largest value among the items that the program takes at once."""
    return tl.max(x) if INTERPRETED else x


@device_function
def sum_per_item(x):
    """Returns the sum of each item's [1, n] values."""
    return tl.sum(x, -1, keep_dims=True) if INTERPRETED else tl.sum(x)


# Conversions


@device_function
def to_sort_key(x):
    """Maps float32 values to int32 in the same order. Both zeros give 0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@device_function
def round_to(x, dtype: tl.constexpr):
    """Rounds float32 to the nearest value of `dtype`, with ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter's own conversion truncates
        bits = x.to(tl.uint32, bitcast=True)
        last_kept_bit = (bits >> 16) & 1
        rounded = (bits + 0x7FFF + last_kept_bit) >> 16
        rounded = tl.where(x == x, rounded, 0x7FFF)  # a NaN stays one
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@device_function
def to_float32(x):
    if INTERPRETED and x.dtype == tl.bfloat16:  # the interpreter's own conversion is slow
        bits = x.to(tl.uint16, bitcast=True).to(tl.uint32)
        result = (bits << 16).to(tl.float32, bitcast=True)
    else:
        result = x.to(tl.float32)
    return result


@device_function
def store_rounded(ptr, x, mask):
    """Stores float32 values, rounded to the pointer's type."""
    tl.store(ptr, round_to(x, ptr.dtype.element_ty), mask)


# Tensor cores


@device_function
def dot(a, b, acc=None):
    """Returns acc + a @ b in float32. Float32 operands are not rounded to TF32."""
    if INTERPRETED:  # it would multiply the bits of bfloat16 as integers
        a = to_float32(a)
        b = to_float32(b)
    return tl.dot(a, b, acc, input_precision="ieee")


@device_function
def wgmma_wait(acc):
    """Makes a loop wait for the result of an asynchronous `dot` whose left operand is in registers.

    Triton would let the `dot` run on while the next iteration overwrites those registers, which now and then changes
    the result. An empty instruction that uses the result prevents that.
    """
    if on_nvidia(9):
        acc = tl.inline_asm_elementwise("", "=r,0", [acc], tl.float32, is_pure=True, pack=1)
    return acc


@device_function
def layout_barrier(x):
    """Returns `x`, whose layout Triton may convert only from here on. Otherwise it does so as early as it can."""
    if on_nvidia(8):
        PACK: tl.constexpr = 32 // x.dtype.primitive_bitwidth
        x = tl.inline_asm_elementwise("", "=r,0", [x], x.dtype, is_pure=False, pack=PACK)
    return x


# Arithmetic


@device_function
def cdiv(x, divisor):
    """Divides and rounds up. `tl.cdiv` is a jit function, and so is slow in the interpreter."""
    return (x + divisor - 1) // divisor


@device_function
def sigmoid(x):
    """Computes the sigmoid in a third of the instructions of `exp` and a division, and within a few roundings."""
    root = tl.rsqrt(1 + tl.exp2(x * _MINUS_LOG2_E))
    return root * root


@device_function
def silu(x):
    return x * sigmoid(x)


@device_function
def softplus(x):
    """Computes max(x, 0) + log(1 + u) with u = exp(-|x|). For a small u it takes the logarithm's series."""
    u = tl.exp(-tl.abs(x))
    series = u * (1 - u * (0.5 - u / 3))
    return tl.maximum(x, 0) + tl.where(u < 1e-2, series, tl.log(1 + u))
