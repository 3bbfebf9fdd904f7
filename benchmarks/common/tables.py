"""Prints Markdown tables a row at a time, so that a run that is cut short keeps its results."""

import statistics
from collections.abc import Sequence


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: object) -> None:
    text = " | ".join(str(cell) for cell in cells)
    print(f"| {text} |", flush=True)


def format_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Formats the median and the range of the ratios of paired measurements."""
    ratios = [above / below for above, below in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
