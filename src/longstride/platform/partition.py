"""Divides things among ranks."""


def even_split(num_items: int, num_parts: int, index: int) -> range:
    """Returns one of `num_parts` consecutive parts whose sizes differ by at most 1. None is larger than the first."""
    start = -(-num_items * index // num_parts)
    stop = -(-num_items * (index + 1) // num_parts)
    return range(start, stop)
