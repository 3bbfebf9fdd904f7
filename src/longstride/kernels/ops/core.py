"""The core ops, which every back end implements.

A step consists only of ops and tensor views, so that any back end can capture it. These rules hold for the ops here and
in every optional op set:

- A kernel reads the step's geometry from the `Layout`'s buffers when it runs. Python sees only capacities. Likewise
  `num_tokens` and `num_rows` are int32 [1] tensors on the device: that many rows count, and the rest is padding.
- A token's result is the same, bit for bit, whatever the tier, the other rows, the length of its own row and the
  number of threads. Only whether it is a prefill or a decode token may choose the arithmetic.
- Padding changes no cache or state. The padding rows of a result are undefined, as are unwritten parts of the KV cache
  and the state of an unused slot. Any of them may hold NaN, which must not reach a real token's result.
- The residual stream, logits, norm weights and recurrent state are float32. Other activations have the type
  `Kernels.activation_dtype`. Their last dimension is contiguous, and the others may have any stride.
- `head_dim` is a multiple of 16, up to MAX_HEAD_DIM, or MAX_ATTENTION_HEAD_DIM in attention. Other sizes are free.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.kernels.communicator import Communicator
from longstride.kernels.layout import Layout
from longstride.kernels.ops.attention import CAUSAL, AttentionMask, KVCache, QueryScaling
from longstride.kernels.ops.branch import Branch, Result
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.weights import GROUP_SIZE, RMSNorm, Weight, WeightFormat, quantize
from longstride.platform.memory import Memory, host_memory

MAX_HEAD_DIM = 256

OpSet = TypeVar("OpSet", bound="Kernels")


class Kernels(ABC):
    """One back end on one device, for a model whose unquantized weights and KV cache have the type `dtype`."""

    name: str  # for the log, such as "cpu (avx2, 8 threads)"
    target = ""  # the instruction set or GPU model that the kernels are compiled for; it decides the bits
    device: torch.device
    dtype: torch.dtype
    activation_dtype: torch.dtype
    partial_dtype = torch.float32  # in which ranks exchange their partial results
    page_size: int
    gdn_chunk_size: int  # see `recurrent`
    state_write_interval = 1  # see `recurrent`
    default_max_batch_tokens: int  # the default size of the largest step
    max_decode_only_tokens = 0  # tiers up to this size should promise `Layout.is_decode_only`, as it saves launches
    num_threads = 0  # the host threads that a step keeps busy
    prefill_matches_decode = False  # whether prefill and decode give the same bits, in a model without recurrent state
    max_batches_in_flight = 1  # 2 if launches are asynchronous, so that the host prepares a step while another runs
    _last_lap_time = 0.0

    def require(self, op_set: Callable[..., OpSet]) -> OpSet:
        """Returns this back end typed as the optional op set, or raises if it does not implement that set.

        `op_set` is a class. It is annotated as a callable because mypy refuses an abstract class for `type[OpSet]`.
        """
        op_set_class = cast(type[OpSet], op_set)
        if not isinstance(self, op_set_class):
            raise LongstrideError(
                f"the {self.name} back end does not implement {op_set_class.__name__}, which this model or drafter "
                "needs; use another --device"
            )
        return self

    # Memory, transfers and capture

    def memory(self, ranks: int = 1) -> Memory:
        """Returns the device memory available to this rank, which is one of `ranks` on its host."""
        return host_memory(ranks)

    def release_memory(self) -> None:  # noqa: B027
        """Gives what a GPU's allocator holds and does not use back to the driver, for other processes."""

    def upload(self, target: Tensor, values: NDArray[np.generic]) -> None:
        """Copies `values` into a contiguous tensor, after the steps already launched but without waiting for them."""
        target.numpy()[...] = values

    def start_upload(self, target: Tensor, values: NDArray[np.generic]) -> Callable[[], None]:
        """Starts an `upload` whose host-side copy may run in the background. Call the result once to finish it.

        Until then, `values` must not change and `target` keeps its old contents.
        """
        return lambda: self.upload(target, values)

    def download(self, source: Tensor) -> Callable[[], NDArray[np.int32]]:
        """Starts to copy what the steps already launched leave in `source`. Call the result once to wait for it."""
        values = source.numpy().copy()
        return lambda: values

    def lap(self) -> Callable[[], float]:
        """Marks the end of the work launched so far. The result waits for it, and gives the seconds between marks."""
        start = self._last_lap_time
        end = time.perf_counter()
        self._last_lap_time = end
        return lambda: end - start

    @abstractmethod
    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Records the ops that `step` calls, and returns a function that replays them. It may run `step`.

        The caller keeps alive every tensor made outside `step`. Tensors made inside it are scratch memory, which all
        captures of this back end may share: the largest step is captured first, and no two run at once. One that the
        caller still holds may be read by the next capture, if nothing is ever replayed between the two.
        """

    def fork(self, max_tokens: int, run: Callable[[], Result]) -> Branch[Result]:
        """Calls `run`, whose ops follow all earlier ones, but may run beside later ones until the branch is joined.

        `max_tokens` is the step's tier. The step must join every branch, and keep it until then. A branch holds no
        collective and no host callback.
        """
        return Branch(run())

    def trace_range(self, name: str) -> AbstractContextManager[None]:
        """Labels the ops called inside it for a profiler. It is an NVTX range on CUDA, and does nothing by default."""
        return nullcontext()

    # Weights and the KV cache

    @abstractmethod
    def new_weight(
        self,
        out_features: int,
        in_features: int,
        format: WeightFormat,
        gated: bool = False,
        group_size: int = GROUP_SIZE,
        num_experts: int = 1,
    ) -> Weight:
        """Allocates a weight for `pack` to fill. The group size is in `weights.GROUP_SIZES`, or the format's own."""

    def weight_bytes(
        self, out_features: int, in_features: int, format: WeightFormat, group_size: int = GROUP_SIZE
    ) -> int:
        """Estimates the bytes that `new_weight` allocates for each expert."""
        return format.nbytes(out_features, in_features, group_size)

    def activation_bits(self, format: WeightFormat) -> int:
        """Returns the precision to which a GEMM rounds its input, if its weights have this format."""
        if format is WeightFormat.FP8_W8A8:
            return 8
        return torch.finfo(self.activation_dtype).bits

    def quantize(self, rows: Tensor, format: WeightFormat, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Computes `weights.quantize`, up to rounding, of float32, bfloat16 or float16 rows on this device."""
        return quantize(rows, format, importance)

    @abstractmethod
    def pack(
        self, weight: Weight, start_row: int, values: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None
    ) -> None:
        """Stores any number of rows from `start_row` on. Expert e's rows begin at e * out_features.

        The tensors are on this device, and have the format's `shapes` and types. Any sub-scales are passed as
        `zeros`.
        """

    def derived_tensors(self, weight: Weight) -> list[Tensor]:
        """Returns what the back end has computed from a packed weight and keeps. Captured steps read those too."""
        return []

    @abstractmethod
    def unpack(self, weight: Weight) -> Tensor:
        """Returns what `pack` stored, dequantized: float32 [num_experts * out_features, in_features]."""

    @abstractmethod
    def new_kv_cache(
        self, num_pages: int, num_kv_heads: int, head_dim: int, scales: tuple[float, float] | None = None
    ) -> KVCache:
        """Allocates unwritten pages. They hold `dtype`, or FP8 if `scales` are given."""

    # Metadata, embeddings and GEMMs

    @abstractmethod
    def prepare_metadata(self, layout: Layout) -> None:
        """Derives the rest of `layout` from its rows and sequences. It is the first op of a step."""

    @abstractmethod
    def embed(self, weight: Weight, token_ids: Tensor, num_tokens: Tensor, vocab_start: int | None = None) -> Tensor:
        """Looks up the weight's row for each token: float32 [tokens, in_features].

        The weight may also serve as the LM head. It has any format, and no input permutation. With `vocab_start` it is
        one rank's shard, which begins at that token id, and ids outside the shard give zeros.
        """

    @abstractmethod
    def gather_rows(self, x: Tensor, indices: Tensor, num_rows: Tensor) -> Tensor:
        """Returns the rows of a float32 matrix at `indices`: float32 [indices, width]."""

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: RMSNorm, num_tokens: Tensor, out: Tensor) -> None:
        """Writes the RMSNorm of each row of `x`. Each of `x` and `out` is float32 or of the activations' type."""

    @abstractmethod
    def add_rms_norm(
        self, x: Tensor, norm: RMSNorm, num_tokens: Tensor, residual: Tensor, scale: Tensor | None = None
    ) -> None:
        """Computes residual = (residual + RMSNorm(x)) * scale, in place. All are float32, and `scale` is one number."""

    @abstractmethod
    def soft_cap(self, logits: Tensor, cap: float, num_rows: Tensor) -> None:
        """Replaces each float32 logit by cap * tanh(logit / cap). One that is not finite becomes NaN."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        weight: Weight,
        num_tokens: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Computes x @ weight.T + bias, and then the weight's activation and output scale.

        With `norm`, `x` is float32 and is normalized first. With `residual`, the result is added in place to that
        float32 tensor, which is returned. `out_dtype` may ask for a float32 result.

        A weight of several matrices makes a grouped GEMM: each matrix multiplies its own equal part of a row, and the
        results are concatenated. Such a weight has no gate, bias or input permutation, and takes no `norm`.
        """

    def merged_linear(
        self,
        x: Tensor,
        weights: Sequence[Weight],
        num_tokens: Tensor,
        *,
        norm: RMSNorm | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> list[Tensor]:
        """Computes a `linear` of the same input for each weight. A back end may share the norm, and overlap them."""
        return [self.linear(x, weight, num_tokens, norm=norm, out_dtype=out_dtype) for weight in weights]

    def mlp(
        self,
        x: Tensor,
        gate_up: Weight,
        down: Weight,
        num_tokens: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Computes two `linear`s in turn, with a float32 result. A back end may fuse what lies between them."""
        hidden_states = self.linear(x, gate_up, num_tokens, norm=norm)
        return self.linear(hidden_states, down, num_tokens, residual=residual, out_dtype=torch.float32)

    @abstractmethod
    def fused_moe(
        self,
        x: Tensor,
        moe: MoEWeights,
        num_tokens: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        token_ids: Tensor | None = None,
        router_logits: Tensor | None = None,
    ) -> Tensor:
        """Computes the weighted sum of each token's experts, in float32. `norm` and `residual` are as in `linear`.

        `Router` says how experts are chosen and weighed; one with a `hash_table` needs the token ids. A router that
        does not read the experts' input has its float32 `router_logits` computed by the caller. The shared expert's
        weight is the sigmoid of its gate, or 1 if it has none.

        An expert to which no real token is routed is not read. The result's padding rows are zeros, or are left as they
        were in `residual`.
        """

    # Attention

    @abstractmethod
    def rope_cos_sin(self, inv_freq: Tensor, scale: float, layout: Layout) -> Tensor:
        """Returns scale * cos and scale * sin of the float32 position * inv_freq: float32 [tokens, 2, frequencies]."""

    @abstractmethod
    def rope(self, q: Tensor, norm: RMSNorm | None, cos_sin: Tensor, layout: Layout) -> Tensor:
        """Returns q as `rope_and_cache` does, for a layer that reads another layer's keys and values."""

    @abstractmethod
    def rope_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        qk_norms: tuple[RMSNorm, RMSNorm] | None,
        cos_sin: Tensor,
        kv_cache: KVCache,
        layout: Layout,
        v_norm: RMSNorm | None = None,
        query_scaling: QueryScaling | None = None,
    ) -> Tensor:
        """Applies RMSNorm and RoPE to q and k, and `v_norm` to v. Stores k and v in the cache, and returns the new q.

        All three are [tokens, heads, head_dim]. RoPE is NeoX-style: with F frequencies, dimension i < F rotates with
        i + F, and the dimensions from 2F on are unchanged. `query_scaling` applies to all of q, after RoPE.
        """

    @abstractmethod
    def paged_attention(
        self,
        q: Tensor,
        kv_cache: KVCache,
        scale: float,
        layout: Layout,
        gate: Tensor | None = None,
        mask: AttentionMask = CAUSAL,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Computes each token's attention over its slot's pages: [tokens, num_heads * head_dim].

        Query head h reads KV head h // (num_heads / num_kv_heads). The result is multiplied by sigmoid(gate), where
        `gate` is shaped like q. `sinks` is float32 [num_heads]: each head's softmax has one more key, with that score
        and a value of zero.
        """

    # Sampling

    @abstractmethod
    def apply_bias_and_bitmask(self, logits: Tensor, bias_and_bitmask: BiasAndBitmask, num_rows: Tensor) -> None:
        """Adds the logit biases in place, and sets the logits of tokens that the bitmask forbids to -inf."""

    @abstractmethod
    def sample(self, logits: Tensor, sampling_records: Tensor, samples: Tensor, layout: Layout) -> None:
        """Chooses the token that follows each output, and writes its SAMPLE_RECORD. It may overwrite `logits`.

        If the next position is still in the prompt, or below `forced_length`, the slot's token there is chosen.
        Otherwise the choice depends on the slot's SAMPLING_RECORD, and on its tokens up to and including the output's:

        1. The score of a token that has occurred is divided by `repetition_penalty` if positive, and multiplied by it
           if not. One that has occurred n > 0 times after the prompt then loses frequency_penalty * n +
           presence_penalty. With a `penalty_window`, all three penalties count that many latest tokens, whether in the
           prompt or after it.
        2. At temperature 0 the best score wins. Otherwise the scores are divided by the temperature.
        3. `top_k` keeps scores no lower than the k-th best. Of those, `top_p` keeps each one whose strictly better
           scores hold less than top_p of the kept probability. `min_p` keeps those at least min_p times as likely as
           the best.
        4. The best sum of a kept score and `sampling.gumbel_noise` at the next position wins.

        The token chosen after a row's last token is appended to the slot's tokens. Logprobs are those of the unchanged
        logits, the likeliest first. Every tie goes to the lowest id. A token at -inf is chosen only if all are. A
        record is `non_finite` if any logit is NaN or +inf, or if the chosen token's is -inf. Even then the choice is a
        valid id.

        With `processed_logprobs`, logprobs after the prompt are those of the scores that rule 3 keeps, and -inf for the
        others. At temperature 0 they are those of all the scores after rule 1.
        """

    # Tensor and context parallelism. `num_tokens` is the same on all ranks.

    def all_gather(self, tensors: Sequence[Tensor], group: Communicator, num_tokens: Tensor) -> list[Tensor]:
        """Sends up to three [tokens, width] tensors of one type to every rank, in one collective.

        Each comes back as [tokens, sender, width], whose last two dimensions may be flattened.
        """
        return group.exchange(tensors)

    def all_to_all(self, tensors: Sequence[Tensor], group: Communicator, num_tokens: Tensor) -> list[Tensor]:
        """Sends each rank its own part of up to three [tokens, receiver, width] tensors. Returns as `all_gather`."""
        return group.exchange(tensors)

    @abstractmethod
    def sum_ranks(
        self,
        partials: Tensor,
        num_tokens: Tensor,
        residual: Tensor | None = None,
        out_dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Sums [tokens, ranks, width] in float32 and in rank order, and rounds the sum to the type of `partials`.

        That type and `out_dtype` are each float32 or `partial_dtype`. `residual` is as in `linear`.
        """

    @abstractmethod
    def partial_attention(
        self,
        q: Tensor,
        kv_cache: KVCache,
        scale: float,
        layout: Layout,
        mask: AttentionMask = CAUSAL,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Computes `paged_attention` over this rank's keys only, and its log-sum-exp (LSE), both in float32.

        The output is contiguous [tokens, num_heads, head_dim], and the LSE is [tokens, num_heads]. For a token that
        sees no key on this rank, the LSE is -inf and the output is undefined. `sinks` count as keys of this rank.
        """

    @abstractmethod
    def merge_attention_states(
        self, partials: Tensor, lse: Tensor, num_tokens: Tensor, gate: Tensor | None = None
    ) -> Tensor:
        """Merges all ranks' `partial_attention` into what `paged_attention` returns.

        `partials` is [tokens, ranks, num_heads, head_dim], in float32 or `partial_dtype`. `lse` is float32 [tokens,
        ranks, num_heads].
        """
