"""The operations on several residual streams: hyper-connections, and the n-gram tables that feed them.

Streams are float32 [tokens, streams, width], with any strides between tokens and streams, 0 too. There are at most
MAX_STREAMS. The width is a multiple of 16. `live[0]` tokens count.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from longstride.kernels.layout import Layout

MAX_STREAMS = 4


@dataclass(frozen=True)
class HyperConnection:
    """Gives a token its gates. With S streams there are S read gates, then perhaps S write gates and an S by S mix.

    With x all its streams in one vector, and m = weight @ x / sqrt(mean(x^2) + norm_eps) * scales + biases:

        read = sigmoid(m) + eps
        write = 2 * sigmoid(m)
        mix = softmax(m, within a row) + eps

    The mix's columns, and then `rounds` - 1 times its rows and its columns, are divided by their sum plus eps.
    """

    weight: Tensor  # [gates, S * width]; all three are dense float32
    scales: Tensor  # [gates]
    biases: Tensor  # [gates]
    norm_eps: float
    eps: float
    sinkhorn_iterations: int


@dataclass(frozen=True)
class NgramHash:
    """Column c of a token is offsets[c] + (the xor over i <= 1 + c // heads of code(i) * multipliers[i]) % primes[c].

    code(i) is that of the token i places back, or `padding` before the start. No product reaches 2^63.
    """

    codes: Tensor  # int32 [vocabulary]
    padding: int
    multipliers: Tensor  # int64 [longest n-gram]
    primes: Tensor  # int32 [(longest n-gram - 1) * heads]
    offsets: Tensor  # int32, as many


@dataclass(frozen=True)
class HostTable:
    """Dense rows in host memory, which may be a mapped file of any size. Only the rows looked up are touched."""

    values: Tensor  # [rows, width]: float32, bfloat16 or float16, or with scales e4m3
    scales: Tensor | None = None  # uint8 [rows, width / 32]: a byte b is 2^(b - 127)


class HyperConnectionOps(ABC):
    @abstractmethod
    def mhc_reduce(self, streams: Tensor, reads: Tensor, live: Tensor) -> Tensor:
        """The sum of the streams times float32 `reads` [tokens, streams], whose rows have any stride: float32."""

    @abstractmethod
    def mhc_pre(
        self, streams: Tensor, mixer: HyperConnection, live: Tensor, reads: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`mhc_reduce` by `reads`, or else by the mixer's own read gates; and all its gates, in float32."""

    @abstractmethod
    def mhc_post(self, streams: Tensor, y: Tensor, gates: Tensor, live: Tensor) -> Tensor:
        """New streams: the j-th is write[j] * y plus the sum over i of mix[i, j] * the i-th. `y` is float32."""

    @abstractmethod
    def hash_ngrams(self, hash: NgramHash, layout: Layout) -> Tensor:
        """int32 [tokens, columns], from the tokens of each one's slot."""

    @abstractmethod
    def host_embedding(self, table: HostTable, rows: Tensor, live: Tensor) -> Tensor:
        """The table's rows at dense int32 [tokens, columns], side by side, in the activations' type."""

    @abstractmethod
    def engram_gate(self, streams: Tensor, offer: Tensor, weight: Tensor, eps: float, live: Tensor) -> Tensor:
        """New streams, each with the value added as far as it agrees with its own key.

        `offer` is [tokens, streams + 1, width] of the activations' type: the keys, then the value. With stream and key
        normalised without a weight, and d their product's sum by dense float32 `weight` [streams, width] over
        sqrt(width), the value's share is sigmoid(sqrt(max(|d|, 1e-6)) with the sign of d).
        """
