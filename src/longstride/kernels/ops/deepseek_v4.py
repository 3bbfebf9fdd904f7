"""The operations of latent attention, in which one vector a token is both key and value for all heads.

A token attends to a window of recent tokens and to *entries*, each of which sums up a group of `ratio` tokens.

A *ring* is [slots, size, width], and holds what a slot's token at position p had at index p % size. It is longer than
what is read from it by the most drafts, so a rejected draft overwrites nothing that is still needed. An operation takes
its own row's tokens from the step and earlier ones from the ring, and `remember` comes after it.

Here `rotary` is from `Kernels.rope_cos_sin` with F frequencies, and *turning* a vector rotates the adjacent pairs of its last
2F numbers. Sizes are multiples of 16, up to MAX_SIZE. One rank holds all positions.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.weights import RMSNorm

MAX_SIZE = 512


@dataclass(frozen=True)
class CompressedKV:
    """Paged like a KV cache, in `Kernels.dtype`. The first dimension is the page; the order inside is the back end's.

    Entry e lies in the page of its group's last token, (e + 1) * ratio - 1, so a shared page depends on no later token.
    The token at position p sees the first (p + 1) // ratio entries.
    """

    data: Tensor
    ratio: int
    size: int


@dataclass(frozen=True)
class SlidingWindow:
    """A token sees the `span` positions up to its own. In a `block`, it sees its row and the `span` before that."""

    cache: Tensor  # of the activations' type
    span: int
    block: bool = False


@dataclass(frozen=True)
class CandidateBlocks:
    """A shortlist of entries, in aligned runs of `size`."""

    size: int
    count: int
    listed: Tensor | None = None  # int32 [tokens, count]: rising block numbers, then -1; None asks for such a list


class SparseMlaOps(ABC):
    @abstractmethod
    def new_compressed_kv(self, pages: int, ratio: int, size: int) -> CompressedKV:
        """Unwritten pages, each with room for ceil(page size / ratio) entries."""

    @abstractmethod
    def rms_norm_rope(self, x: Tensor, norm: RMSNorm, rotary: Tensor, live: Tensor) -> Tensor:
        """Float32 [tokens, size], normalised and turned, in the activations' type."""

    @abstractmethod
    def write_window_cache(self, x: Tensor, ring: Tensor, layout: Layout) -> None:
        """Copies each row's last tokens, as many as fit, to a ring of the same type and width."""

    @abstractmethod
    def compress_kv(self, x: Tensor, ring: Tensor, bias: Tensor, size: int, layout: Layout) -> Tensor:
        """For each token that ends a group, the group's weighted mean: [tokens, size]. Other tokens get zeros.

        All is float32. `x` holds a token's values and then as many scores, to which `bias` [ratio, values] adds the row
        of its place in the group. Each channel has its own softmax over the tokens. With 2 * `size` values, a group
        pools the second half of its own tokens' and the first half of the preceding group's, if there is one.
        """

    @abstractmethod
    def store_compressed_kv(
        self, x: Tensor, norm: RMSNorm, frequencies: Tensor, entries: CompressedKV, layout: Layout
    ) -> None:
        """Stores each row of float32 `x` that ends a group, normalised, and turned as at the group's first position."""

    @abstractmethod
    def indexer_top_k(
        self,
        q: Tensor,
        weights: Tensor,
        rotary: Tensor,
        keys: CompressedKV,
        top: int,
        layout: Layout,
        blocks: CandidateBlocks | None = None,
    ) -> tuple[Tensor, CandidateBlocks | None]:
        """The `top` best entries of those that each token sees: int32 [tokens, top], rising, then -1.

        q is [tokens, heads, size] and is turned first. An entry scores the sum over heads of float32 `weights`
        [tokens, heads] times relu(q . key). A tie goes to the lowest entry, and even from NaN the picks are valid.

        Where `blocks` are listed, only their entries count. Where they are not, all do, and they come back listed: the
        block of the token's newest entry, and the others that hold the best scores. Ties go to the lowest again.
        Scratch memory is bounded, however many tokens and however long the context.
        """

    @abstractmethod
    def sparse_mla(
        self,
        q: Tensor,
        eps: float | None,
        rotary: Tensor,
        keys: Tensor,
        window: SlidingWindow,
        sinks: Tensor,
        layout: Layout,
        entries: CompressedKV | None = None,
        picks: Tensor | None = None,
    ) -> Tensor:
        """One softmax over a token's window and entries, turned back: [tokens, heads * size].

        q is [tokens, heads, size]. With `eps` each head is first normalised without a weight; then it is turned. `keys`
        are the step's own, from `turn`. Scores are over sqrt(size). Each head's float32 sink is one more score, whose
        value is zero. Without `picks`, a token attends to all the entries that it sees.
        """
