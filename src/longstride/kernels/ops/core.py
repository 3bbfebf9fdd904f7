"""The one interface that every back end implements. `latent` and `streams` hold two more parts of it.

A step is made of these operations and of tensor views, nothing else, so that any back end can capture it. For all of
them:

- Geometry comes from the `Layout`'s buffers when the kernel runs. Python sees only capacities.
- A token's result is the same, bit for bit, whatever the tier, the other rows, the length of its own row and the
  number of threads. Only whether it lies in the prompt may choose the arithmetic.
- Padding changes no cache or state. Padding rows of a result are undefined, as are unwritten cells and the state of an
  unused slot: any of them may hold NaN, which must not reach a live result.
- The residual stream, logits, norm weights and recurrent state are float32. Other activations have the type
  `Kernels.activation_dtype`. Their last dimension is dense, and the others may have any stride.
- Head sizes are multiples of 16, up to 256. Other sizes are free.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.kernels.communicator import Communicator
from longstride.kernels.layout import Layout
from longstride.kernels.ops.attention import CAUSAL, AttentionMask, KVCache
from longstride.kernels.ops.deepseek_v4 import SparseMlaOps
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.ops.hyper_connections import HyperConnectionOps
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.weights import GROUP, RMSNorm, Weight, WeightFormat, quantize
from longstride.platform.memory import Memory, host_memory


class Kernels(SparseMlaOps, HyperConnectionOps):
    """One back end, on one device, for a model whose unquantised weights and KV cache have the type `dtype`."""

    name: str  # for the log, such as "cpu (avx2, 8 threads)"
    target = ""  # the instruction set or GPU model that the kernels are compiled for; it decides the bits
    device: torch.device
    dtype: torch.dtype
    activation_dtype: torch.dtype
    page_size: int
    gdn_chunk_size: int  # see `delta_rule`
    state_write_interval = 1  # see `delta_rule`
    default_max_batch_tokens: int  # the default size of the largest step
    threads = 0  # of the host, that a step keeps busy
    prefill_matches_decode = False  # whether prompt and generated tokens have the same bits in a model without states
    max_batches_in_flight = 1  # 2 where launches return at once, so that the host prepares a step while another runs

    # Memory and transfers

    def memory(self, ranks: int = 1) -> Memory:
        """The device's memory for this rank, which is one of `ranks` on its host."""
        return host_memory(ranks)

    def upload(self, target: Tensor, values: NDArray[np.int32]) -> None:
        """Copies into a dense tensor, after the steps already launched, without waiting for them."""
        target.numpy()[...] = values

    def download(self, source: Tensor) -> Callable[[], NDArray[np.int32]]:
        """Starts a copy of what the steps already launched leave in `source`. Call the result once, to wait."""
        values = source.numpy().copy()
        return lambda: values

    @abstractmethod
    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Records the operations that `step` calls, and returns what replays them. It may run `step`.

        The caller keeps every tensor made outside `step` alive. Those made inside are scratch, which all captures of
        this back end may share: the largest is captured first, and two never run at once.
        """

    # Weights

    @abstractmethod
    def new_weight(
        self, outputs: int, inputs: int, format: WeightFormat, gated: bool = False, group: int = GROUP, experts: int = 1
    ) -> Weight:
        """Room for a matrix, which `pack` fills. `group` is one of `weights.GROUPS`, or as its format allows."""

    def weight_bytes(self, outputs: int, inputs: int, format: WeightFormat, group: int = GROUP) -> int:
        """About what `new_weight` takes for each expert."""
        return format.nbytes(outputs, inputs, group)

    def quantize(self, rows: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
        """`weights.quantize` of float32, bfloat16 or float16 rows on this device, up to rounding."""
        return quantize(rows, format)

    @abstractmethod
    def pack(
        self, weight: Weight, start: int, values: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None
    ) -> None:
        """Stores any number of rows from any row on, where expert e's begin at e * outputs.

        The parts have the format's `shapes` and types, and are on this device. A K format's factors come as `zeros`.
        """

    @abstractmethod
    def unpack(self, weight: Weight) -> Tensor:
        """What `pack` stored, in float32: [experts * outputs, inputs]."""

    @abstractmethod
    def new_kv_cache(
        self, pages: int, heads: int, head_size: int, scales: tuple[float, float] | None = None
    ) -> KVCache:
        """Unwritten pages: of `dtype`, or with `scales` of one byte a number."""

    def buffered_update_width(self, key_heads: int, value_heads: int, key_size: int, value_size: int) -> int:
        """The floats in which `delta_rule` holds one token. By default, each value head's key, correction and decay."""
        return value_heads * (key_size + value_size + 1)

    # The step

    @abstractmethod
    def prepare_metadata(self, layout: Layout) -> None:
        """Derives the rest of `layout` from its rows and sequences. It comes first in a step."""

    @abstractmethod
    def embed(self, table: Weight, ids: Tensor, live: Tensor, first: int | None = None) -> Tensor:
        """The table's rows for the first `live[0]` ids: float32 [ids, inputs].

        The table may also serve as the head. It has any format, and no `order`. With `first`, it is one rank's share,
        which begins at that id, and ids outside it give zeros.
        """

    @abstractmethod
    def gather_rows(self, stream: Tensor, index: Tensor, live: Tensor) -> Tensor:
        """The rows of a float32 matrix at the first `live[0]` indices: float32 [indices, width]."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        weight: Weight,
        live: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """The product of the first `live[0]` rows of `x` with the transposed weight, plus its bias.

        With `norm`, `x` is float32 and is normalised first. With `residual`, the product is added to that float32
        tensor, which is returned. `out_dtype` may ask for a float32 result.

        A weight of several matrices has no gate, bias or order, and takes no `norm`. Each multiplies its own equal part
        of a row, and their products lie side by side.
        """

    @abstractmethod
    def fused_moe(
        self,
        x: Tensor,
        mixture: MoEWeights,
        live: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        ids: Tensor | None = None,
    ) -> Tensor:
        """The weighted sum of each row's experts, in float32, with the other arguments as in `linear`.

        A row takes the `top` experts with the highest float32 scores; a tie goes to the lowest index, and even from NaN
        they are valid. Their weights are the softmax over all experts or the `softplus` scores, which `renormalize`
        divides by the sum of those taken (plus 1e-20). The shared expert's is the sigmoid of its gate, or else 1. A
        mixture with a table needs the rows' token `ids`. An expert that no live row takes is not read. Padding rows of
        the result are zeros, or as they were in `residual`.
        """

    @abstractmethod
    def rope_cos_sin(self, frequencies: Tensor, scale: float, layout: Layout) -> Tensor:
        """scale * cos and scale * sin of the float32 product position * frequency: float32 [tokens, 2, frequencies]."""

    @abstractmethod
    def rope_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: tuple[RMSNorm, RMSNorm] | None,
        rotary: Tensor,
        cache: KVCache,
        layout: Layout,
    ) -> Tensor:
        """Normalises and rotates q and k, stores k and v in each token's cell, and returns the new q.

        All are [tokens, heads, head size]. With F frequencies, dimension i < F turns with i + F and the rest stay.
        """

    @abstractmethod
    def paged_attention(
        self,
        q: Tensor,
        cache: KVCache,
        scale: float,
        layout: Layout,
        gate: Tensor | None = None,
        mask: AttentionMask = CAUSAL,
    ) -> Tensor:
        """Attention of each token over its slot's pages: [tokens, heads * head size].

        Query head h reads KV head h // (heads / KV heads). The result is multiplied by sigmoid(gate), shaped as q.
        """

    @abstractmethod
    def causal_conv1d(self, x: Tensor, taps: Tensor, state: Tensor, layout: Layout) -> Tensor:
        """SiLU of a causal convolution along each row, channel by channel: [tokens, channels].

        `taps` is float32 [4, channels], oldest first. `state` is [slots, 3 + most drafts, channels]. A row leaves there
        the three inputs before its drafts, then its drafts' inputs, so the next one starts from the three that begin
        at index `accepted`. A row at position 0 starts from zeros.
        """

    @abstractmethod
    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        z: Tensor,
        a: Tensor,
        b: Tensor,
        rule: GdnParams,
        state: Tensor,
        held: Tensor,
        layout: Layout,
    ) -> Tensor:
        """The gated delta rule along each row, normalised and gated: [tokens, value heads * value size].

        q and k are [tokens, key heads, key size], v and z [tokens, value heads, value size], a and b [tokens, value
        heads]. Value head j reads key head j // (value heads / key heads). `state` is [slots, value heads, key size,
        value size], with each head's numbers in the back end's own order; a row at position 0 starts from zeros. For
        each token, with q and k divided by sqrt(sum of squares + 1e-6), and q also by sqrt(key size):

            S *= exp(-decay_rate * softplus(a + decay_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            result = norm(q @ S) * silu(z)

        Generated rows take this recurrence. Prompt rows take a chunked scan whose chunks end at multiples of
        `gdn_chunk_size`: a prompt may be cut anywhere, but keeps its bits only when it is cut there. A product may
        round its operands, the state among them, to the activations' type.

        A row leaves `state` as it is before its drafts, or a generated one as at the last multiple of
        `state_write_interval`
        generated tokens up to there. What each later token adds to it is in `held`, which is float32 [slots,
        `state_write_interval` - 1 + most drafts, `buffered_update_width`]. Of the drafts, the next row counts those
        that were `accepted`.
        """

    @abstractmethod
    def apply_bias_and_bitmask(self, logits: Tensor, steering: BiasAndBitmask, live: Tensor) -> None:
        """Adds biases to the first `live[0]` rows of logits, and sets those of tokens that are not allowed to -inf."""

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor, samples: Tensor, layout: Layout) -> None:
        """Chooses the token that follows each output, and writes its `sampling.SAMPLE` record. May overwrite `logits`.

        Where the next position is still in the prompt, the prompt's token is the choice. Otherwise, with the slot's
        `sampling.SETTINGS` and its tokens up to and including the output's own:

        1. The score of a token that occurs anywhere is divided by `repetition_penalty` if positive, and multiplied if
           not. One that occurs n > 0 times after the prompt then loses frequency_penalty * n + presence_penalty.
           With a `penalty_window`, all three count that many latest tokens, whether in the prompt or after it.
        2. At temperature 0 the best score wins. Otherwise scores are divided by the temperature, and:
        3. `top_k` keeps scores no lower than the k-th best. Of those, `top_p` keeps each one whose strictly better
           scores hold less than top_p of the kept probability. `min_p` keeps those at least min_p times as likely as
           the best.
        4. The best kept score plus `sampling.gumbel_noise` at the next position wins.

        The choice after a row's last token is appended to the slot's tokens. Log-probabilities are those of the
        unchanged logits, the likeliest first. Every tie goes to the lowest id. A token at -inf is chosen only if all
        are. A record is `non_finite` if any logit is NaN or +inf, or the chosen token's is -inf. Even then the choice
        is a valid id.
        """

    # Ranks. `live[0]` rows count, and it is the same on all of them.

    def exchange(self, parts: Sequence[Tensor], peers: Communicator, live: Tensor) -> list[Tensor]:
        """Moves up to three tensors of one type, and gives for each [rows, sender, width], which may be flattened.

        Either all are [rows, width] and go to every rank, or all are [rows, receiver, width].
        """
        return peers.exchange(parts)

    @abstractmethod
    def sum_ranks(self, parts: Tensor, live: Tensor, residual: Tensor | None = None) -> Tensor:
        """Sums float32 [rows, ranks, width] in the order of the ranks. `residual` is as in `linear`."""

    @abstractmethod
    def partial_attention(
        self, q: Tensor, cache: KVCache, scale: float, layout: Layout, mask: AttentionMask = CAUSAL
    ) -> tuple[Tensor, Tensor]:
        """`attend` over this rank's keys, in float32: dense [tokens, heads, head size], and [tokens, heads].

        The second is the log of the sum of exp(score). For a token that sees no key here it is -inf, and the first is
        undefined.
        """

    @abstractmethod
    def merge_attention_states(self, parts: Tensor, lse: Tensor, live: Tensor, gate: Tensor | None = None) -> Tensor:
        """Merges `partial_attention`'s [tokens, ranks, heads, head size] and [tokens, ranks, heads]."""

    # Drafting. Here an input or `out` may be float32 or of the activations' type, and `live[0]` rows count.

    @abstractmethod
    def accept_drafts(self, samples: Tensor, layout: Layout) -> None:
        """Settles each row that has outputs and reaches the end of its prompt. It comes after `sample`.

        Drafts are accepted until one is not the token chosen for its position. The choice after the last accepted
        token is the *anchor*: it is written to the slot's tokens, and noted in `sequences.anchors`. Then
        `layout.next_token_ids` gets the slot's token after each live one, in every row.
        """

    @abstractmethod
    def prepare_draft_rows(
        self, rows: Tensor, layout: Layout, shift: int, length: int, outputs: int, fill: int = -1
    ) -> None:
        """Stages a layout on the device, with a row of `length` that starts `shift` after the anchor of each of `rows`.

        `rows` is dense and encoded like `layout.rows`, with at most as many rows. Only its slots and prompt lengths
        count. `layout.anchor_indices` gets the index noted with each anchor. Unless `fill` is -1, each row's tokens
        after
        its first are set to it.
        """

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: RMSNorm, live: Tensor, out: Tensor) -> None:
        """Writes the norm of each row of `x`."""

    @abstractmethod
    def elementwise(self, formula: ElementwiseOp, inputs: tuple[Tensor, ...], live: Tensor, out: Tensor) -> None:
        """Writes a formula of one to three matrices shaped as `out`."""

    @abstractmethod
    def dynamic_conv1d(self, x: Tensor, base: Tensor, dynamic: Tensor, layout: Layout, out: Tensor, add: bool) -> None:
        """Writes, or adds to `out`, a causal convolution that stays inside each row and whose taps vary by token.

        The token i places back has the weight base[i, channel] + dynamic[token, i, group of the channel]. `base` is
        dense float32 [taps, channels], and `dynamic` [tokens, taps * groups], in groups of consecutive channels.
        """

    @abstractmethod
    def scatter_logits(self, scores: Tensor, ids: Tensor, live: Tensor, width: int) -> Tensor:
        """Logits [rows, width] that hold the float32 `scores` at the distinct int32 `ids`, and -inf elsewhere."""

    def sample_from_subset(
        self, logits: Tensor, ids: Tensor | None, vocabulary: int, settings: Tensor, samples: Tensor, layout: Layout
    ) -> None:
        """`sample` after the prompt, from logits whose columns are the rising int32 `ids`, if there are any."""
        if ids is not None:
            logits = self.scatter_logits(logits, ids.expand_as(logits), layout.num_outputs, vocabulary)
        self.sample(logits, settings, samples, layout)
