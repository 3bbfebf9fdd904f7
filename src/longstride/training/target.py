"""The target as training sees it: its embedding, its LM head, and its hidden states from the engine's own kernels."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from longstride.cache.storage import Cache
from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.weights import Weight
from longstride.models.decoder import Decoder
from longstride.models.layers.base import ForwardContext
from longstride.platform.gpus import GPU_PLATFORMS
from longstride.training.completions import Completion

PREFILL_SIZE_FACTOR = 6  # a prefill is this many times as large as the engine's, since no request waits behind it
CACHED_DTYPE = torch.bfloat16


def max_prefill_tokens(kernels: Kernels, batch_size: int, max_seq_len: int) -> int:
    """Returns the tokens in one forward pass of the target, which holds at least one whole sequence."""
    num_tokens = min(batch_size * max_seq_len, PREFILL_SIZE_FACTOR * kernels.default_max_batch_tokens)
    return max(max_seq_len, num_tokens)


def compute_dtype(device: torch.device) -> torch.dtype:
    has_bf16 = device.type in GPU_PLATFORMS and GPU_PLATFORMS[device.type].api.is_bf16_supported()
    return torch.bfloat16 if has_bf16 else torch.float32


class FrozenTarget:
    """Computes hidden states on demand. It caches them on the device up to `cache_bytes`, and recomputes the rest."""

    def __init__(
        self,
        kernels: Kernels,
        model: Decoder,
        layer_ids: Sequence[int],
        batch_size: int,
        max_seq_len: int,
        cache_bytes: int,
    ) -> None:
        self.kernels = kernels.require(DraftingOps)
        self.model = model
        self.device = kernels.device
        self.dtype = compute_dtype(kernels.device)
        self.embedding = _unpack(kernels, model.embedding).to(self.dtype)
        is_tied = model.lm_head is model.embedding
        self.lm_head = self.embedding if is_tied else _unpack(kernels, model.lm_head).to(self.dtype)

        self._layer_ids = list(layer_ids)
        self._cached: dict[int, Tensor] = {}  # by completion id
        self._free_cache_bytes = cache_bytes

        # Each slot owns its pages for good.
        sequences = Sequences(batch_size, max_seq_len, kernels.page_size, self.device)
        page_table = sequences.page_table
        page_table.copy_(torch.arange(page_table.numel()).view_as(page_table))
        self._kv_cache = Cache(model.cache_spec.without_windows(), kernels, page_table.numel(), batch_size)

        max_tokens = max_prefill_tokens(kernels, batch_size, max_seq_len)
        width = (len(layer_ids) + 1) * model.builder.hidden_size
        self._layout = Layout(max_tokens, batch_size, sequences)
        self._output = torch.empty(max_tokens, width, dtype=kernels.activation_dtype, device=self.device)
        kernels.upload(self._layout.rows, self._layout.encode([]))
        self._replay_forward = kernels.capture(self._forward)

    def hidden_states(self, completions: Sequence[Completion]) -> list[Tensor]:
        """Returns a [tokens - 1, (layers + 1) * hidden_size] tensor for each completion.

        Each token but the last has the outputs of the chosen layers, and then the input of the LM head.
        """
        missing = {completion.id: completion for completion in completions if completion.id not in self._cached}
        computed = {}
        for group in self._group_into_prefills(list(missing.values())):
            for completion, states in zip(group, self.prefill(group), strict=True):
                computed[completion.id] = states.to(CACHED_DTYPE)
                self._cache_if_it_fits(completion.id, computed[completion.id])
        return [computed[each.id] if each.id in computed else self._cached[each.id] for each in completions]

    def prefill(self, completions: Sequence[Completion]) -> Sequence[Tensor]:
        """Runs one step with a prefill row for each completion. The host does not wait for its hidden states."""
        layout = self._layout
        token_table = np.zeros(layout.sequences.tokens.shape, np.int32)
        rows = []
        for slot, completion in enumerate(completions):
            token_table[slot, : len(completion.token_ids)] = completion.token_ids
            length = len(completion.token_ids) - 1
            rows.append(Row(slot, position=0, length=length, prompt_length=length, num_outputs=0))

        self.kernels.upload(layout.sequences.tokens, token_table)
        self.kernels.upload(layout.rows, layout.encode(rows))
        self._replay_forward()
        lengths = [row.length for row in rows]
        return self._output[: sum(lengths)].clone().split_with_sizes(lengths)

    def _forward(self) -> None:
        num_tokens = self._layout.num_tokens
        *layer_outputs, final_output = self._output.chunk(len(self._layer_ids) + 1, dim=1)

        def copy_hidden_states(layer: int, get_hidden_states: Callable[[], Tensor], ctx: ForwardContext) -> None:
            if layer in self._layer_ids:
                out = layer_outputs[self._layer_ids.index(layer)]
                self.kernels.elementwise(ElementwiseOp.COPY, (get_hidden_states(),), num_tokens, out)
            if layer == self.model.num_layers:
                self.model.write_lm_head_input(self.kernels, get_hidden_states(), num_tokens, final_output)

        self.kernels.prepare_metadata(self._layout)
        self.model(self.kernels, self._layout, self._kv_cache, copy_hidden_states)

    def _cache_if_it_fits(self, completion_id: int, states: Tensor) -> None:
        if states.nbytes <= self._free_cache_bytes:
            self._cached[completion_id] = states
            self._free_cache_bytes -= states.nbytes

    def _group_into_prefills(self, completions: list[Completion]) -> Iterator[list[Completion]]:
        group: list[Completion] = []
        num_tokens = 0
        for completion in completions:
            length = len(completion.token_ids)
            if len(group) == self._layout.max_rows or num_tokens + length > self._layout.max_tokens:
                yield group
                group = []
                num_tokens = 0
            group.append(completion)
            num_tokens += length
        if group:
            yield group


def _unpack(kernels: Kernels, weight: Weight) -> Tensor:
    """Returns the plain float32 matrix that a packed weight stands for."""
    matrix = kernels.unpack(weight)
    if weight.output_scale != 1:
        matrix = matrix * weight.output_scale
    if weight.input_permutation is not None:
        matrix = matrix[:, weight.input_permutation[0].argsort()]
    return matrix
