"""What a drafter learns from: the target's embedding and head, and its states as the engine's kernels compute them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from longstride.cache.storage import Cache
from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.weights import Weight
from longstride.models.decoder import Decoder
from longstride.models.layers import ForwardContext
from longstride.platform.gpus import GPUS
from longstride.training.answers import Answer

STEPS = 6  # a pass is as large as this many of the engine's, since nobody waits behind it
STORED = torch.bfloat16


def pass_tokens(kernels: Kernels, slots: int, longest: int) -> int:
    return max(longest, min(slots * longest, STEPS * kernels.default_max_batch_tokens))


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type in GPUS and GPUS[device.type].api.is_bf16_supported() else torch.float32


class Target:
    """States are kept on the device up to `room` bytes, and any others are computed again each time."""

    def __init__(
        self, kernels: Kernels, model: Decoder, taps: Sequence[int], slots: int, longest: int, room: int
    ) -> None:
        self.device, self.dtype = kernels.device, compute_dtype(kernels.device)
        self.norm = model.norm
        self.embedding = _dense(kernels, model.embedding).to(self.dtype)
        self.head = (
            self.embedding if model.lm_head is model.embedding else _dense(kernels, model.lm_head).to(self.dtype)
        )
        self._kernels, self._model, self._taps, self._room = kernels, model, list(taps), room
        self._kept: dict[int, Tensor] = {}
        sequences = Sequences(slots, longest, kernels.page_size, self.device)
        pages = sequences.page_table
        pages.copy_(torch.arange(pages.numel()).view_as(pages))
        self._cache = Cache(model.cache_spec, kernels, pages.numel(), slots)
        self._layout = layout = Layout(pass_tokens(kernels, slots, longest), slots, sequences)
        shape = (layout.max_tokens, (len(taps) + 1) * model.build.hidden_size)
        self._tapped = torch.empty(shape, dtype=kernels.activation_dtype, device=self.device)
        kernels.upload(layout.rows, layout.encode([]))
        self._replay = kernels.capture(self._pass)

    def states(self, answers: Sequence[Answer]) -> list[Tensor]:
        """For each token but the last: the tapped layers' outputs, and then the final state that the head reads."""
        missing = {each.job: each for each in answers if each.job not in self._kept}
        fresh = {}
        for group in self._passes(list(missing.values())):
            for answer, states in zip(group, self.compute(group), strict=True):
                fresh[answer.job] = stored = states.to(STORED)
                if stored.nbytes <= self._room:
                    self._kept[answer.job], self._room = stored, self._room - stored.nbytes
        return [fresh[each.job] if each.job in fresh else self._kept[each.job] for each in answers]

    def compute(self, answers: Sequence[Answer]) -> Sequence[Tensor]:
        """One step, in which each answer is a prompt row without outputs. The host does not wait for it."""
        kernels, layout = self._kernels, self._layout
        lengths, tokens = [len(each.tokens) - 1 for each in answers], np.zeros(layout.sequences.tokens.shape, np.int32)
        for slot, answer in enumerate(answers):
            tokens[slot, : len(answer.tokens)] = answer.tokens
        kernels.upload(layout.sequences.tokens, tokens)
        kernels.upload(layout.rows, layout.encode([Row(slot, 0, n, n, 0) for slot, n in enumerate(lengths)]))
        self._replay()
        return self._tapped[: sum(lengths)].clone().split_with_sizes(lengths)

    def _pass(self) -> None:
        kernels, layout, model = self._kernels, self._layout, self._model
        parts = self._tapped.chunk(len(self._taps) + 1, dim=1)

        def tap(layer: int, stream: Callable[[], Tensor], _: ForwardContext) -> None:
            if layer in self._taps:
                kernels.elementwise(ElementwiseOp.COPY, (stream(),), layout.num_tokens, parts[self._taps.index(layer)])
            if layer == model.num_layers:
                kernels.rms_norm(stream(), self.norm, layout.num_tokens, parts[-1])

        kernels.prepare_metadata(layout)
        model(kernels, layout, self._cache, tap)

    def _passes(self, answers: list[Answer]) -> Iterator[list[Answer]]:
        layout = self._layout
        group: list[Answer] = []
        for answer in answers:
            if len(group) == layout.max_rows or sum(len(each.tokens) for each in (*group, answer)) > layout.max_tokens:
                yield group
                group = []
            group.append(answer)
        if group:
            yield group


def _dense(kernels: Kernels, weight: Weight) -> Tensor:
    matrix = kernels.unpack(weight) if weight.output_scale == 1 else kernels.unpack(weight) * weight.output_scale
    return matrix if weight.input_permutation is None else matrix[:, weight.input_permutation[0].argsort()]
