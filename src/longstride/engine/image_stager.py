"""Writes what a step needs to know of its images: their tokens' embeddings, and the positions of M-RoPE."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from longstride.engine.capacity import Capacity
from longstride.engine.image_encoder import ImageEncoder, images_of_row
from longstride.engine.input_broadcast import InputBroadcast
from longstride.engine.protocol import ImageInput
from longstride.engine.request import Request
from longstride.kernels.layout import NUM_ROPE_AXES, ImageBuffers, Row, Sequences
from longstride.models.decoder import Decoder


class ImageStager:
    """Owns the `ImageBuffers` that all tiers share. Every rank has one, and rank 0, which has the encoder, fills it."""

    def __init__(
        self,
        encoder: ImageEncoder | None,
        model: Decoder,
        broadcast: InputBroadcast,
        sequences: Sequences,
        capacity: Capacity,
    ) -> None:
        self._encoder = encoder
        self._broadcast = broadcast
        self._has_mrope = model.rope.axes is not None
        self._max_tokens = capacity.max_batch_tokens
        self._is_blank = True  # whether the buffers describe a step with no image

        device = sequences.tokens.device
        num_overlay_rows = self._max_tokens + capacity.num_slots  # each row may also read the token after it
        self.buffers = ImageBuffers(
            overlay=torch.empty(num_overlay_rows, model.builder.hidden_size, dtype=torch.float32, device=device),
            indices=torch.full((self._max_tokens,), -1, dtype=torch.int32, device=device),
            next_indices=torch.full((self._max_tokens,), -1, dtype=torch.int32, device=device),
            rope_offsets=torch.zeros(self._max_tokens, NUM_ROPE_AXES, dtype=torch.int32, device=device),
        )
        self._overlay_table = broadcast.register(self.buffers.overlay)
        self._indices_table = broadcast.register(self.buffers.indices)
        self._next_indices_table = broadcast.register(self.buffers.next_indices)
        self._token_offsets_table = broadcast.register(self.buffers.rope_offsets)
        self._slot_offsets_table = broadcast.register(sequences.rope_offsets)

    def admit(self, slot: int, images: Sequence[ImageInput]) -> None:
        if self._has_mrope:
            offset = np.array([self._offset_after(images)], np.int32)
            self._broadcast.upload_row(self._slot_offsets_table, 0, offset, slot)

    def stage(self, rows: Mapping[Request, Row]) -> None:
        """Uploads a step's images. It uploads nothing if neither this step nor the one before has any."""
        has_images = any(request.images and row.position < row.prompt_length for request, row in rows.items())
        if self._is_blank and not has_images:
            return
        self._is_blank = False

        indices = np.full(self._max_tokens, -1, np.int32)
        next_indices = indices.copy()
        rope_offsets = np.zeros((self._max_tokens, NUM_ROPE_AXES), np.int32)
        num_overlay_rows = 0
        tokens = slice(0, 0)
        for request, row in rows.items():
            tokens = slice(tokens.stop, tokens.stop + row.length)
            if not request.images or row.position >= row.prompt_length:
                continue
            overlay_rows = self._upload_embeddings(request, row, num_overlay_rows)
            num_overlay_rows += int((overlay_rows >= 0).sum())
            indices[tokens] = overlay_rows[:-1]
            next_indices[tokens] = overlay_rows[1:]
            if self._has_mrope:
                rope_offsets[tokens] = self._token_offsets(request.images, row)

        self._broadcast.upload(self._indices_table, indices)
        self._broadcast.upload(self._next_indices_table, next_indices)
        self._broadcast.upload(self._token_offsets_table, rope_offsets)
        self._is_blank = not has_images

    def _upload_embeddings(self, request: Request, row: Row, overlay_row: int) -> NDArray[np.int32]:
        """Fills the overlay from that row on. Returns the index in it of each token, and of the one after the last."""
        assert self._encoder
        start = row.position
        end = start + row.length
        indices = np.full(row.length + 1, -1, np.int32)
        for image in images_of_row(request.images, start, end):
            first = max(start, image.start)
            stop = min(end + 1, image.end)
            embeddings = self._encoder.embeddings(request, image)[first - image.start : stop - image.start]
            self._broadcast.copy_rows(self._overlay_table, overlay_row, embeddings)
            indices[first - start : stop - start] = np.arange(overlay_row, overlay_row + len(embeddings))
            overlay_row += len(embeddings)
        return indices

    # M-RoPE. All tokens of an image have the time at which it begins, and add their row and their column to that for
    # the other two axes. The text after it goes on from the highest of those positions.

    def _offset_after(self, images: Sequence[ImageInput]) -> int:
        """Returns what these images add to the positions of all later tokens."""
        offset = 0
        for image in images:
            num_columns = self._num_columns(image)
            num_rows = image.num_tokens // num_columns
            offset += max(num_rows, num_columns) - image.num_tokens
        return offset

    def _token_offsets(self, images: Sequence[ImageInput], row: Row) -> NDArray[np.int32]:
        """Returns what a prefill row's tokens add to their positions, beyond their slot's offset: [tokens, axes]."""
        positions = np.arange(row.position, row.position + row.length)
        offsets = np.zeros((row.length, NUM_ROPE_AXES), np.int32)
        for image in images:
            if image.end <= row.position:
                continue
            offsets[positions < image.end] -= self._offset_after([image])  # the slot's offset counts it too early

            is_inside = (positions >= image.start) & (positions < image.end)
            index = positions[is_inside] - image.start
            grid_rows, grid_columns = np.divmod(index, self._num_columns(image))
            offsets[is_inside] += np.stack([-index, grid_rows - index, grid_columns - index], axis=1)
        return offsets

    def _num_columns(self, image: ImageInput) -> int:
        assert self._encoder
        return image.width // self._encoder.info.token_size
