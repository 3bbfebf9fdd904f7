"""A vision tower's attention on the decoder's paged attention kernel, which is several times as fast as torch's."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.attention import AttentionMask
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.vision_attention import VisionAttention

_HEAD_DIM_MULTIPLE = 16  # a head is padded to this with zeros
_NUM_IDLE_FREQS = 8
_WHOLE_ROW = AttentionMask(causal=False)


class PagedVisionAttention(VisionAttention):
    """Treats the image as one request, with a KV cache of its own. `own_kernels` gives the calling thread's."""

    def __init__(self, num_patches: int, num_heads: int, head_dim: int, own_kernels: Callable[[], Kernels]) -> None:
        kernels = own_kernels()
        self._own_kernels = own_kernels
        self._head_dim = head_dim
        padded_dim = math.ceil(head_dim / _HEAD_DIM_MULTIPLE) * _HEAD_DIM_MULTIPLE
        self._queries = torch.empty(num_patches, num_heads, padded_dim, dtype=torch.float32)

        self._sequences = Sequences(1, num_patches, kernels.page_size, kernels.device)
        num_pages = self._sequences.page_table.shape[1]
        self._sequences.page_table[0] = torch.arange(num_pages)
        self._kv_cache = kernels.new_kv_cache(num_pages, num_heads, padded_dim)
        self._layouts: dict[Row, Layout] = {}

    def store(self, block: slice, projected: Tensor, cos_sin: Tensor | None) -> None:
        length, num_heads, padded_dim = self._queries[block].shape
        heads = projected.float().view(length, 3, num_heads, self._head_dim)
        if padded_dim > self._head_dim:
            heads = functional.pad(heads, (0, padded_dim - self._head_dim))
        if cos_sin is None:  # angles of 0
            cos_sin = heads.new_zeros(length, 2, _NUM_IDLE_FREQS)
            cos_sin[:, 0] = 1

        q, k, v = heads.unbind(1)
        layout = self._layout(block.start, length)
        self._queries[block] = self._own_kernels().rope_and_cache(q, k, v, None, cos_sin, self._kv_cache, layout)

    def attend(self, block: slice) -> Tensor:
        """A row sees the keys up to its own end, so each block attends as if it were the image's last."""
        q = self._queries[block]
        layout = self._layout(len(self._queries) - len(q), len(q))
        attended = self._own_kernels().paged_attention(q, self._kv_cache, self._head_dim**-0.5, layout, mask=_WHOLE_ROW)
        return attended.view(q.shape)[:, :, : self._head_dim].flatten(1)

    def _layout(self, position: int, length: int) -> Layout:
        """Two threads may both build a layout, which does no harm."""
        row = Row(slot=0, position=position, length=length, prompt_length=len(self._queries), num_outputs=0)
        if row not in self._layouts:
            kernels = self._own_kernels()
            layout = Layout(max_tokens=length, max_outputs=1, sequences=self._sequences)
            kernels.upload(layout.rows, layout.encode([row]))
            kernels.prepare_metadata(layout)
            self._layouts[row] = layout
        return self._layouts[row]
