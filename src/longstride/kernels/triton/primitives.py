"""Device functions that hide the differences between cards, and between a card and Triton's interpreter."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
MIN_SORT_KEY = tl.constexpr(-(2**31))

# The interpreter spends a millisecond on each call of a jit function, and runs a plain one just as well.
device_function = (lambda function: function) if INTERPRETED else triton.jit

# Gives a `while` its options, which the interpreter does not know.
while_condition = (lambda value, **_: value) if INTERPRETED else tl.condition


@triton.constexpr_function
def on_nvidia(major):
    """Whether this is being compiled for an NVIDIA card of at least that compute capability."""
    return not INTERPRETED and cuda_capability_geq(major)


@device_function
def pdl_launch_dependents():
    """Lets the next kernel start, as far as its `pdl_wait`."""
    if on_nvidia(9):
        gdc_launch_dependents()


@device_function
def pdl_wait():
    """Waits for all earlier kernels. What a program reads before this must be `settled`, or never written."""
    if on_nvidia(9):
        gdc_wait()


@device_function
def pdl_exit():
    """Ends a kernel whose idle programs do not wait. One must, as the next kernel waits for this one alone."""
    if tl.program_id(0) == 0:
        pdl_wait()


@device_function
def load_before_wait(pointer, mask=None, other=None):
    """Loads what a finished kernel wrote, without waiting. Only waiting would drop old lines from the L1 cache."""
    return tl.load(pointer, mask, other, cache_modifier=".cg")


@device_function
def prefetch_l2(pointers, count):
    """Asks the L2 cache for that many elements from each pointer on. Both ends lie at multiples of 16 bytes."""
    if on_nvidia(9):
        size = tl.cast(count * (pointers.dtype.element_ty.primitive_bitwidth // 8), tl.int32)
        FETCH: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2;"
        ONCE: tl.constexpr = "{.reg .pred p; .reg .u32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; @p " + FETCH + "}"
        tl.inline_asm_elementwise(FETCH if pointers.numel > 1 else ONCE, "=r,l,r", [pointers, size], tl.int32, False, 1)


@device_function
def pdl_begin():
    """Comes before a kernel's first access to memory."""
    pdl_launch_dependents()
    pdl_wait()


@device_function
def program_items(first, end, ITEMS: tl.constexpr):
    """Item `first`. The interpreter takes `Gpu.batch` items at once, on an axis before a tile's two."""
    return tl.minimum(first + tl.arange(0, ITEMS)[:, None, None], end - 1) if INTERPRETED else first


@device_function
def max_over_items(x):
    """The largest among a batch's items."""
    return tl.max(x) if INTERPRETED else x


@device_function
def sum_per_item(x):
    """The sum of each item's [1, n] values."""
    return tl.sum(x, -1, keep_dims=True) if INTERPRETED else tl.sum(x)


@device_function
def cdiv(count, size):
    return (count + size - 1) // size


@device_function
def to_sort_key(x):
    """Integers in the order of float32 values, all above MIN_SORT_KEY. Both zeros give 0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@device_function
def round_to(x, dtype: tl.constexpr):
    """Rounds float32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter's own conversion truncates
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@device_function
def to_float32(x):
    """Converts to float32."""
    if INTERPRETED and x.dtype == tl.bfloat16:  # the interpreter's own conversion is slow
        result = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        result = x.to(tl.float32)
    return result


@device_function
def store_rounded(pointer, x, mask):
    """Stores float32 values in the pointer's type."""
    tl.store(pointer, round_to(x, pointer.dtype.element_ty), mask)


@device_function
def dot(a, b, total=None):
    """total + a @ b in float32, without rounding the operands."""
    if INTERPRETED:  # it would multiply the bits of bfloat16 as integers
        a, b = to_float32(a), to_float32(b)
    return tl.dot(a, b, total, input_precision="ieee")


@device_function
def wgmma_wait(product):
    """Makes a loop wait for a product whose left operand is in registers.

    Triton would let it run on while the next round overwrites them, which now and then changes the result.
    """
    if on_nvidia(9):
        product = tl.inline_asm_elementwise("", "=r,0", [product], tl.float32, True, 1)
    return product


@device_function
def layout_barrier(x):
    """`x`, whose layout Triton may change only from here on. It would otherwise do so as early as it can."""
    if on_nvidia(8):
        PACK: tl.constexpr = 32 // x.dtype.primitive_bitwidth
        x = tl.inline_asm_elementwise("", "=r,0", [x], x.dtype, False, PACK)
    return x


@device_function
def sigmoid(x):
    """In a third of the instructions that `exp` and a division take, and within a few roundings of them."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@device_function
def silu(x):
    return x * sigmoid(x)


@device_function
def softplus(x):
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
