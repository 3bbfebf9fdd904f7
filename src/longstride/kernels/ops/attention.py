"""Paged attention."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values. The first dimension is the page; the order inside one is the back end's own.

    With `scales`, one for keys and one for values, it holds each number over its scale, clamped and rounded to e4m3.
    """

    keys: Tensor
    values: Tensor
    heads: int
    scales: tuple[float, float] | None = None


@dataclass(frozen=True)
class AttentionMask:
    """The keys that a token sees: up to itself, or if not `causal` up to its row's end."""

    causal: bool = True
    sliding_window: int = 0  # if not 0, only those fewer than this many positions away


CAUSAL = AttentionMask()
