"""How the fragment layout (see `packing`) stores the four codes that a thread has of one row and element.

Codes of 2, 4 or 8 bits lie side by side in one *plane*. Those of 3, 5 or 6 bits take two planes, each of a power of two
bits. Whole codes fill each from the bottom, so that a shift and a mask give most of them. One code fits in neither: its
high bits top the first plane, and its low bits the second.
"""

from functools import cache
from typing import NamedTuple

NUM_CODES = 4


class Plane(NamedTuple):
    """Its part of code p is `(plane >> shifts[p]) & masks[p]`."""

    bits_per_code: int  # a quarter of its bits
    shifts: tuple[int, ...]
    masks: tuple[int, ...]


@cache
def planes_of(code_bits: int) -> tuple[Plane, ...]:
    first_bits = 1 << (code_bits.bit_length() - 1)
    second_bits = code_bits - first_bits
    whole = 2**code_bits - 1
    if not second_bits:
        return (Plane(code_bits, tuple(code_bits * p for p in range(NUM_CODES)), (whole,) * NUM_CODES),)

    split_code, num_high_bits = divmod(NUM_CODES * first_bits, code_bits)
    low_mask = whole >> num_high_bits
    before = tuple(code_bits * p for p in range(split_code))
    after = tuple(code_bits * p for p in range(NUM_CODES - 1 - split_code))
    first = Plane(
        first_bits,
        shifts=(*before, NUM_CODES * first_bits - code_bits, *[0] * len(after)),
        masks=(*[whole] * len(before), whole - low_mask, *[0] * len(after)),
    )
    second = Plane(
        second_bits,
        shifts=(*[0] * len(before), code_bits * len(after), *after),
        masks=(*[0] * len(before), low_mask, *[whole] * len(after)),
    )
    return first, second


@cache
def plane_constants(code_bits: int) -> dict[str, int]:
    """Returns the shifts and the masks as two integers, for kernels. Byte 4i + p is of plane i and code p."""
    planes = planes_of(code_bits) if code_bits else ()
    return {
        "PLANE_SHIFTS": int.from_bytes([shift for plane in planes for shift in plane.shifts], "little"),
        "PLANE_MASKS": int.from_bytes([mask for plane in planes for mask in plane.masks], "little"),
    }
