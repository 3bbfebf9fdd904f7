"""The optional op set of manifold-constrained hyper-connections (mHC), and of the Engram tables that feed them.

With hyper-connections a model has several residual *streams* in place of one. They are float32 [tokens, num_streams,
hidden_size], with any strides between tokens and between streams, even 0. There are at most MAX_STREAMS, and
hidden_size is a multiple of 16. `num_tokens` is a `Layout`'s, which no op but `prepare_metadata` writes.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.branch import Branch
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import GROUP_SIZE, RMSNorm

MAX_STREAMS = 4


@dataclass(frozen=True)
class HyperConnection:
    """The parameters that give a token its gates around one sublayer.

    With S streams there are S *pre* gates, which mix the streams into the sublayer's input. They may be followed by S
    *post* gates, which weigh its output, and an S by S *comb* matrix, which mixes the streams with each other.

    With x all of a token's streams in one vector, and m = weight @ x / sqrt(mean(x^2) + norm_eps) * scales + biases:

        pre = sigmoid(m) + eps
        post = 2 * sigmoid(m)
        comb = softmax(m, within a row) + eps

    Sinkhorn normalization then divides comb's columns, and `sinkhorn_iterations` - 1 more times its rows and its
    columns, by their sum plus eps.
    """

    weight: Tensor  # [gates, S * hidden_size]; all three tensors are contiguous float32
    scales: Tensor  # [gates]
    biases: Tensor  # [gates]
    norm_eps: float
    eps: float
    sinkhorn_iterations: int


class SublayerInput(NamedTuple):
    """What a sublayer reads, and what `mhc_post` needs after it."""

    streams: Tensor
    gates: Branch[Tensor]  # they may be completed while the sublayer runs
    hidden_states: Tensor
    norm: RMSNorm | None  # None if it has been applied, and `hidden_states` have the activations' type


@dataclass(frozen=True)
class NgramHash:
    """Hashes the n-grams that end at a token to rows of an Engram table, with one column for each n and hash head.

    Let id(i) be the mapped id of the token i places back, or `pad_id` before the start. Column c is then

        offsets[c] + (the xor over i <= 1 + c // num_heads of id(i) * multipliers[i]) % primes[c]

    No product reaches 2^63. With `stops_at_pad`, an earlier token whose mapped id is `pad_id` counts as the start.
    """

    token_map: Tensor  # int32 [vocab_size]: each token's id in the compressed vocabulary
    pad_id: int
    multipliers: Tensor  # int64 [max_ngram_size]
    primes: Tensor  # int32 [(max_ngram_size - 1) * num_heads]
    offsets: Tensor  # int32, shaped like `primes`
    stops_at_pad: bool = False


class BlockEncoding(NamedTuple):
    """One of GGUF's ways to store 32 values, each of which is levels[code] * scale + minimum.

    A block holds its float16 scale, its float16 minimum if it has one, and its codes. Those of 8 bits are in order.
    Of the others, byte i has the low four bits of code i and then of code i + 16. Before those bytes, codes of 5 bits
    have their high bits in one 32-bit word.
    """

    levels: Tensor  # float32 [2^bits], on the back end's device
    has_minimum: bool = False

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    @property
    def block_bytes(self) -> int:
        header_bytes = 4 if self.has_minimum else 2
        return header_bytes + GROUP_SIZE * self.bits // 8


@dataclass(frozen=True)
class HostTable:
    """An embedding table in host memory. It may be mapped files of any size: only used rows are touched.

    Its values are one contiguous tensor, or several *shards* of consecutive rows. Only the last shard may be shorter.
    """

    values: Tensor | tuple[Tensor, ...]  # [rows, width]: float32, bfloat16, float16 or e4m3
    scales: Tensor | None = None  # of e4m3 values, uint8 [rows, width / 32]: a byte b means 2^(b - 127)
    encoding: BlockEncoding | None = None  # if the values are uint8, and each row is some whole blocks

    @property
    def width(self) -> int:
        """The number of values in a row."""
        stored_width = self.shards[0].shape[1]
        return stored_width // self.encoding.block_bytes * GROUP_SIZE if self.encoding else stored_width

    @property
    def shards(self) -> tuple[Tensor, ...]:
        return self.values if isinstance(self.values, tuple) else (self.values,)


class HyperConnectionOps(Kernels):
    """A back end that can run hyper-connections and Engram."""

    @abstractmethod
    def mhc_reduce(self, streams: Tensor, pre_gates: Tensor, num_tokens: Tensor) -> Tensor:
        """Sums the streams in float32, weighted by float32 `pre_gates` [tokens, num_streams] of any row stride."""

    @abstractmethod
    def mhc_pre(
        self, streams: Tensor, connection: HyperConnection, num_tokens: Tensor, pre_gates: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns a sublayer's input and all of the connection's gates, in float32.

        The input is `mhc_reduce` by `pre_gates` if they are given, and otherwise by the connection's own pre gates.
        """

    @abstractmethod
    def mhc_post(self, streams: Tensor, layer_output: Tensor, gates: Tensor, num_tokens: Tensor) -> Tensor:
        """Returns new streams. Stream j is post[j] * the float32 `layer_output` + the sum of comb[i, j] * stream i."""

    def mhc_post_pre(
        self,
        streams: Tensor,
        layer_output: Tensor,
        gates: Tensor,
        connection: HyperConnection,
        norm: RMSNorm,
        num_tokens: Tensor,
        pre_gates: Tensor | None = None,
    ) -> SublayerInput:
        """Computes `mhc_post` and the next sublayer's `mhc_pre`. A back end may fuse them, and that sublayer's norm."""
        streams = self.mhc_post(streams, layer_output, gates, num_tokens)
        hidden_states, gates = self.mhc_pre(streams, connection, num_tokens, pre_gates)
        return SublayerInput(streams, Branch(gates), hidden_states, norm)

    @abstractmethod
    def hash_ngrams(self, ngram_hash: NgramHash, layout: Layout) -> Tensor:
        """Returns each token's table rows, hashed from the tokens of its slot: int32 [tokens, columns]."""

    @abstractmethod
    def host_embedding(self, table: HostTable, indices: Tensor, num_tokens: Tensor) -> Tensor:
        """Concatenates the table's rows at contiguous int32 `indices` [tokens, columns], in the activations' type."""

    @abstractmethod
    def engram_gate(
        self, streams: Tensor, kv: Tensor, weight: Tensor, eps: float, num_tokens: Tensor, *, add_streams: bool = True
    ) -> Tensor:
        """Returns new streams. Each has the value added, gated by how well the stream matches its own key.

        `kv` is [tokens, num_streams + 1, hidden_size] of the activations' type: the keys, then the value. `weight` is
        contiguous float32 [num_streams, hidden_size]. Stream and key each get an RMSNorm without a weight, and then:

            score = sum(stream * key * weight) / sqrt(hidden_size)
            gate = sigmoid(sign(score) * sqrt(max(|score|, 1e-6)))

        Without `add_streams` it returns the gated values alone.
        """
