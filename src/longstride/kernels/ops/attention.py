"""The arguments of paged attention."""

from dataclasses import dataclass

from torch import Tensor

MAX_ATTENTION_HEAD_DIM = 512


@dataclass(frozen=True)
class KVCache:
    """One layer's paged keys and values. The first dimension is the page; the back end chooses the order inside one.

    An FP8 cache has `scales`, one for keys and one for values. It holds each number divided by its scale, clamped and
    rounded to e4m3.

    A sliding-window layer's cache has a `page_table` of its own, shaped like that of `Sequences`, which it replaces. A
    kernel reads no page that lies wholly before the window of a row's first token, so those may be recycled.
    """

    keys: Tensor
    values: Tensor
    num_kv_heads: int
    scales: tuple[float, float] | None = None
    page_table: Tensor | None = None


@dataclass(frozen=True)
class AttentionMask:
    """Says which keys a token sees: those up to itself or, if not `causal`, those up to the end of its row."""

    causal: bool = True
    sliding_window: int = 0  # if not 0, a token sees only keys fewer than this many positions away


CAUSAL = AttentionMask()


@dataclass(frozen=True)
class QueryScaling:
    """Llama 4's attention temperature: a factor of 1 + beta * ln(1 + position // period) on each token's queries."""

    beta: float
    period: int
